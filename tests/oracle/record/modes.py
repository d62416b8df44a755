"""Records what each --logprobs-mode reports, with transformers' own logits processors.

The record holds a prompt, and:
  prompt_logits   the logit of each of its tokens but the first
  raw_logits      those of the next token, by id
  cases           `sampling` parameters, and the `processed_logits` of the tokens that they leave
"""

from typing import Any

import torch
import transformers

from tests.oracle.record.reference import Subject

PROMPT = [72, 168, 15, 59, 50, 3]
SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0.6, "top_k": 6},
    {"temperature": 1.5, "repetition_penalty": 1.7, "min_p": 0.3, "top_k": 30, "top_p": 0.8},
    {"temperature": 0, "repetition_penalty": 0.4},
]
PROCESSORS: dict[str, Any] = {  # in vLLM's order
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
}


def by_id(scores: torch.Tensor) -> dict[int, float]:
    return {id: round(score, 5) for id, score in enumerate(scores.tolist()) if score > -torch.inf}


@torch.no_grad()
def record_modes(subject: Subject) -> dict[str, Any]:
    tokens = torch.tensor([PROMPT])
    logits = subject.load(torch.float32)(input_ids=tokens).logits[0]
    cases = []
    for sampling in SAMPLING:
        scores = logits[-1:].clone()
        for name, processor in PROCESSORS.items():
            if sampling.get(name):
                scores = processor(sampling[name])(tokens, scores)
        cases.append({"sampling": sampling, "processed_logits": by_id(scores[0])})
    return {
        "prompt": PROMPT,
        "prompt_logits": [round(logits[i, id].item(), 5) for i, id in enumerate(PROMPT[1:])],
        "raw_logits": by_id(logits[-1]),
        "cases": cases,
    }
