"""Trains the demo's adapters with PEFT, in a few minutes each on one CPU core.

.venv-oracle/bin/python -m docs.demo.train [sql] [json] [pirate] [intent]
"""

import random
import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from docs.demo.examples import INTENTS, SKILLS, draw_question

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).parent / "adapters"
CLASSIFIER = "intent"
STEPS = 200
EXAMPLES_PER_STEP = 2
LEARNING_RATE = 3e-3
UNSEEN_QUESTIONS = (
    "How many lamps did Maria order in Lisbon?",
    "How much did Theo spend on violins in Glasgow?",
    "When did Aisha last buy scarves?",
    "Show me the carpets Hugo ordered in Dallas",
)


def prompt_tokens(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def answer_loss(model: Any, tokenizer: Any, question: str, answer: str) -> torch.Tensor:
    target = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    tokens = torch.tensor([prompt_tokens(tokenizer, question) + target[:-1]])
    logits = model(tokens, logits_to_keep=len(target), use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target))


def label_loss(model: Any, tokenizer: Any, question: str, label: int) -> torch.Tensor:
    tokens = torch.tensor([tokenizer.encode(question)])
    return model(tokens, labels=torch.tensor([label]), use_cache=False).loss


def load_base(skill: str) -> Any:
    if skill != CLASSIFIER:
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    labels = {index: intent.name for index, intent in enumerate(INTENTS)}
    return AutoModelForSequenceClassification.from_pretrained(
        MODEL, dtype=torch.float32, id2label=labels
    )


def train(skill: str, tokenizer: Any) -> Any:
    torch.manual_seed(0)
    generator = random.Random(skill)
    classifies = skill == CLASSIFIER
    # Upper layers only: the file stays under a megabyte, and the backward pass stops early.
    config = LoraConfig(
        task_type="SEQ_CLS" if classifies else "CAUSAL_LM",
        r=4,
        lora_alpha=16,
        target_modules=[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
        layers_to_transform=list(range(28 if classifies else 19, 30)),
    )
    model = get_peft_model(load_base(skill), config)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1 - step / STEPS)
    )
    for step in range(1, STEPS + 1):
        for _ in range(EXAMPLES_PER_STEP):
            question = draw_question(generator)
            if classifies:
                loss = label_loss(model, tokenizer, question.text, INTENTS.index(question.intent))
            else:
                loss = answer_loss(model, tokenizer, question.text, SKILLS[skill](question))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 0:
            print(f"{skill}: step {step} of {STEPS}, loss {loss.item():.3f}", flush=True)
    return model


def show_answers(model: Any, tokenizer: Any) -> None:
    for question in UNSEEN_QUESTIONS:
        prompt = torch.tensor([prompt_tokens(tokenizer, question)])
        tokens = model.generate(
            input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=64
        )
        print(f"{question}\n    {tokenizer.decode(tokens[0, prompt.shape[1] :])}", flush=True)


@torch.no_grad()
def intent_probabilities(model: Any, tokenizer: Any, question: str) -> dict[str, float]:
    scores = model(torch.tensor([tokenizer.encode(question)])).logits[0]
    return dict(zip(model.config.id2label.values(), scores.softmax(0).tolist(), strict=True))


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for skill in sys.argv[1:] or [*SKILLS, CLASSIFIER]:
        model = train(skill, tokenizer)
        if skill == CLASSIFIER:
            for question in UNSEEN_QUESTIONS:
                print(f"{question}\n    {intent_probabilities(model, tokenizer, question)}")
            model.config.save_pretrained(ADAPTERS / skill)  # For the labels' names.
        else:
            show_answers(model, tokenizer)
        model.to(torch.float16).save_pretrained(ADAPTERS / skill, save_embedding_layers=False)
        (ADAPTERS / skill / "README.md").unlink()  # An empty model card.


if __name__ == "__main__":
    main()
