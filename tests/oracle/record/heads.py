"""Saves the adapters of heads.py, loads them again, and records what they give.

For each adapter the record holds:
  raw     a row of scores or a vector for each of TEXTS, then for IDS, then for MESSAGES
  final   the same after the activation, for TEXTS only
  pairs   with one output or a vector: the score of QUERY with each of TEXTS
  errors  by precision: the root mean square error of `raw` in that precision against f32
"""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TextClassificationPipeline,
    logging,
)

from tests.oracle.heads import HEADS, IDS, MESSAGES, QUERY, SAVED_HEADS, TEXTS, Head
from tests.oracle.record.reference import HALF_PRECISIONS
from tests.oracle.record.saving import sort_sets, trained
from tests.oracle.tokenizer import SPECIAL_TOKENS


def _tokenizer(head: Head, base: Path) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(base)
    if head.tokenizer:
        tokenizer.pad_token = "<|end|>"
    if head.tokenizer == "framed":
        tokenizer.chat_template = None
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<|begin|> $A <|end|>", "<|begin|> $A <|start|> $B <|end|>", [*SPECIAL_TOKENS.items()]
        )
    return tokenizer


def _base_model(head: Head, base: str | Path, dtype: Any) -> Any:
    config = AutoConfig.from_pretrained(base, **head.config, num_labels=head.outputs or 2)
    if head.tokenizer:
        config.pad_token_id = SPECIAL_TOKENS["<|end|>"]
    torch.manual_seed(0)
    kind: Any = AutoModelForSequenceClassification if head.outputs else AutoModel
    model = kind.from_pretrained(base, config=config, dtype=dtype)
    if head.added_tokens:
        model.resize_token_embeddings(config.vocab_size + head.added_tokens, mean_resizing=False)
    return model


def _train(model: Any, seed: str) -> None:
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data.copy_(trained(seed, name, weight.data))
    sort_sets(model.peft_config["default"])


def _library_model(head: Head, base: str) -> Any:
    assert head.library is not None
    if head.outputs:
        words = Transformer(
            base,
            transformer_task="sequence-classification",
            config_kwargs={"num_labels": 1, "pad_token_id": SPECIAL_TOKENS["<|end|>"]},
            model_kwargs={"dtype": "float32"},
        )
        return CrossEncoder(modules=[words])
    options = dict(head.library)
    words = Transformer(base, model_kwargs={"dtype": "float32"})
    pooling = Pooling(words.get_embedding_dimension(), options.pop("pooling"))
    return SentenceTransformer(modules=[words, pooling, Normalize()], **options)


def save_head(head: Head, base: Path, folder: Path) -> None:
    usual = {"r": 2, "lora_alpha": 4, "target_modules": ["v_proj", "down_proj"]}
    lora = LoraConfig(**usual | head.lora)
    # PEFT records the base's path, so load it by a relative one.
    with TemporaryDirectory() as root, chdir(root):
        shutil.copytree(base, base.name)
        _tokenizer(head, base).save_pretrained(base.name)
        if head.library is None:
            model = get_peft_model(_base_model(head, base.name, torch.float32), lora)
            _train(model, folder.name)
            model.save_pretrained(folder, save_embedding_layers=False)
            if head.config:
                model.config.save_pretrained(folder)
            if head.tokenizer:
                _tokenizer(head, base).save_pretrained(folder)
        else:
            torch.manual_seed(0)
            model = _library_model(head, base.name)
            model.add_adapter(lora)
            _train(model[0].model, folder.name)
            model.save_pretrained(str(folder), create_model_card=False)
    (folder / "README.md").unlink(missing_ok=True)


def _raw(head: Head, base: Path, folder: Path, dtype: Any, inputs: list[list[int]]) -> torch.Tensor:
    model = PeftModel.from_pretrained(_base_model(head, base, dtype), folder).eval()
    outputs = [model(input_ids=torch.tensor([ids])) for ids in inputs]
    if head.outputs:
        return torch.cat([output.logits for output in outputs]).float()
    is_mean = (head.library or {}).get("pooling") == "mean"
    rows = [output.last_hidden_state[0].float() for output in outputs]
    return torch.stack([row.mean(0) if is_mean else row[-1] for row in rows])


def _by_library(head: Head, base: Path, folder: Path) -> tuple[list[list[int]], dict[str, Any]]:
    """The tokens that sentence-transformers makes of TEXTS, and what it gives."""
    with chdir(base.parent):
        options: Any = {"model_kwargs": {"dtype": "float32"}}
        if head.outputs:
            pad = {"pad_token_id": SPECIAL_TOKENS["<|end|>"]}
            model = CrossEncoder(str(folder), num_labels=1, config_kwargs=pad, **options)
            pairs = model.predict([(QUERY, text) for text in TEXTS], batch_size=1)
            return [model.tokenizer(text)["input_ids"] for text in TEXTS], {"pairs": pairs}
        model = SentenceTransformer(str(folder), **options)
    prompt = model.prompts.get(model.default_prompt_name)
    inputs = [model.preprocess([text], prompt=prompt)["input_ids"][0].tolist() for text in TEXTS]
    final = model.encode(TEXTS, batch_size=1)
    return inputs, {"final": final, "pairs": model.similarity(model.encode([QUERY]), final)[0]}


def _by_transformers(head: Head, base: Path, folder: Path) -> dict[str, Any]:
    tokenizer = _tokenizer(head, base)
    if not head.outputs:
        inputs = [tokenizer(text)["input_ids"] for text in (QUERY, *TEXTS)]
        vectors = torch.nn.functional.normalize(_raw(head, base, folder, torch.float32, inputs))
        return {"final": vectors[1:], "pairs": vectors[1:] @ vectors[0]}
    model = PeftModel.from_pretrained(_base_model(head, base, torch.float32), folder).eval()
    pipeline: Any = TextClassificationPipeline(model=model.base_model.model, tokenizer=tokenizer)
    results = [{row["label"]: row["score"] for row in rows} for rows in pipeline(TEXTS, top_k=None)]
    labels = list(model.config.id2label.values())
    return {
        "final": [[result[label] for label in labels] for result in results],
        "labels": [next(iter(result)) for result in results],
    }


@torch.no_grad()
def record_head(head: Head, base: Path, folder: Path) -> dict[str, Any]:
    tokenizer = _tokenizer(head, base)
    if head.library is None:
        inputs = [tokenizer(text)["input_ids"] for text in TEXTS]
        record = _by_transformers(head, base, folder)
    else:
        inputs, record = _by_library(head, base, folder)
    template = AutoTokenizer.from_pretrained(base).chat_template
    inputs += [IDS, tokenizer.apply_chat_template(MESSAGES, chat_template=template)["input_ids"]]
    raw = record["raw"] = _raw(head, base, folder, torch.float32, inputs)
    record = {
        key: value
        if key == "labels"
        else torch.as_tensor(value).double().round(decimals=5).tolist()
        for key, value in record.items()
    }
    record["tokens"] = [len(ids) for ids in inputs]
    record["errors"] = {
        name: round(
            (_raw(head, base, folder, dtype, inputs) - raw).square().mean().item() ** 0.5, 5
        )
        for name, dtype in HALF_PRECISIONS.items()
    }
    return record


def record_heads(base: Path) -> dict[str, Any]:
    logging.set_verbosity_error()  # It reports each head that it drops or adds.
    shutil.rmtree(SAVED_HEADS, ignore_errors=True)
    for name, head in HEADS.items():
        save_head(head, base, SAVED_HEADS / name)
    return {name: record_head(head, base, SAVED_HEADS / name) for name, head in HEADS.items()}
