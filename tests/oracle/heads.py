"""Adapters that classify and embed, which PEFT and sentence-transformers save."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.oracle.tiny import Tiny
from tests.oracle.tokenizer import END

SAVED_HEADS = Path(__file__).parent / "saved/heads"
FAMILY = "llama-sharded"
LABELS = ["bug", "billing", "other"]

# The last is longer than two steps of 32 rows, and ends within a page of 16 tokens.
TEXTS = [
    "a",
    "Où est le café? ☕",
    "the cat sat on the mat, and then it went to the other one. " * 3,
]
IDS = [5, END, 77, 200, END, END]
MESSAGES = [{"role": "user", "content": "is it so?"}, {"role": "assistant", "content": "it is"}]
QUERY = "where is the cat?"


@dataclass(frozen=True)
class Head:
    """`config` is for a classifier's config.json, and `library` for sentence-transformers."""

    lora: dict[str, Any]
    outputs: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    library: dict[str, Any] | None = None
    tokenizer: str = ""  # "padded" with the end token; "framed" too, with no chat template
    added_tokens: int = 0


_CLASSIFY = {"task_type": "SEQ_CLS"}
_EMBED = {"task_type": "FEATURE_EXTRACTION"}

# fmt: off
HEADS = {
    "tickets": Head(_CLASSIFY, 3, {"id2label": dict(enumerate(LABELS)), "pad_token_id": END}),
    "unnamed": Head(_CLASSIFY | {"use_dora": True}, 20, tokenizer="padded"),
    "topics": Head(_CLASSIFY | {"modules_to_save": ["norm"]}, 2,
        {"problem_type": "multi_label_classification"}),
    "reward": Head(_CLASSIFY | {"trainable_token_indices": [320]}, 1,
        {"problem_type": "regression"}, added_tokens=1),
    "reranker": Head(_CLASSIFY | {"modules_to_save": ["score"]}, 1, library={}, tokenizer="framed"),
    "last": Head({"target_modules": r"layers\.\d\.mlp\.up_proj"}),
    "mean": Head({}, tokenizer="framed", library={
        "pooling": "mean", "prompts": {"query": "query: "}, "default_prompt_name": "query"}),
    "chatty": Head(_EMBED, tokenizer="padded", library={"pooling": "lasttoken"}),
}
# fmt: on

HEAD_ADAPTERS = {name: SAVED_HEADS / name for name in HEADS}


def head_inputs(tiny: Tiny) -> list[Path]:
    return [tiny.model(FAMILY), *HEAD_ADAPTERS.values()]
