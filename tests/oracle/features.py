"""One adapter for each feature of PEFT's LoRA. PEFT itself saves them, into `adapters/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.oracle.tiny import Tiny

SAVED = Path(__file__).parent / "saved/adapters"
PLAIN = "r5"

# The narrowest bases, to keep the saved embedding matrices small.
UNTIED, TIED, BIASED = "qwen2-window", "llama3.2", "llama-biased"

ADDED_TOKENS = ["<|ask|>", "<|answer|>", "<|done|>", "<sql>", "</sql>"]
ADDED_END = "<|done|>"
ADDED_TEMPLATE = (
    "{% for message in messages %}<|ask|>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|answer|>{% endif %}"
)
CHAT_MESSAGE = "Is <sql>the query</sql> right?"


@dataclass(frozen=True)
class Feature:
    family: str
    config: dict[str, Any]
    vocabulary: int | None = None  # The embeddings are resized to this before training.
    adds_tokens: bool = False
    pickled: bool = False
    dtype: str = "float32"
    saves_embeddings: bool | str = "auto"

    @property
    def lora_config(self) -> dict[str, Any]:
        usual = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"]}
        return usual | self.config


_EMBEDDING = ["embed_tokens", "o_proj"]
_EMBEDDING_AND_HEAD = ["embed_tokens", "lm_head", "o_proj"]
_TOKENS = [(token * 37 + 11) % 320 for token in range(32)]  # Not in order, as PEFT allows.

# fmt: off
FEATURES = {
    "rank-pattern": Feature(UNTIED, {
        "rank_pattern": {"layers.1.self_attn.q_proj": 17, "q_proj": 1, r"[02]\.mlp\..*": 5}}),
    "alpha-pattern": Feature(UNTIED, {
        "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 1.5, "v_proj": 12, "proj": 99}}),
    "patterns-rslora": Feature(UNTIED, {
        "use_rslora": True, "rank_pattern": {"v_proj": 8}, "alpha_pattern": {"down_proj": 3}}),
    "layers": Feature(UNTIED, {"layers_to_transform": [0, 2], "layers_pattern": "layers"}),
    "one-layer": Feature(UNTIED, {"layers_to_transform": 0}),
    "regex": Feature(UNTIED, {"target_modules": r".*\.[01]\.(self_attn\.[ko]|mlp\.gate)_proj"}),
    "all-linear": Feature(TIED, {"target_modules": "all-linear", "r": 2}),
    "exclude": Feature(UNTIED, {"exclude_modules": ["layers.1.self_attn.v_proj", "q_proj"]}),
    "lora-bias": Feature(BIASED, {
        "lora_bias": True, "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"]}),
    "lora-bias-unbiased-base": Feature(TIED, {
        "lora_bias": True, "target_modules": ["v_proj", "gate_proj", "lm_head"]},
        saves_embeddings=False),
    "bias-all": Feature(BIASED, {"bias": "all"}),
    "bias-lora-only": Feature(BIASED, {"bias": "lora_only"}),
    "dora": Feature(TIED, {"use_dora": True, "target_modules": "all-linear", "r": 2}),
    "dora-base-biases": Feature(BIASED, {"use_dora": True, "target_modules": "all-linear", "r": 2}),
    "dora-trained-biases": Feature(BIASED, {"use_dora": True, "bias": "all", "use_rslora": True}),
    "dora-embeddings": Feature(UNTIED, {"use_dora": True, "target_modules": _EMBEDDING_AND_HEAD},
        saves_embeddings=False),
    "embeddings": Feature(UNTIED, {"target_modules": _EMBEDDING_AND_HEAD}),
    "embeddings-tied": Feature(TIED, {"target_modules": _EMBEDDING}),
    "head-tied": Feature(TIED, {"target_modules": ["lm_head"], "r": 17, "lora_alpha": 70},
        saves_embeddings=False),
    "embeddings-kept-tied": Feature(TIED, {
        "target_modules": _EMBEDDING, "ensure_weight_tying": True}, saves_embeddings=False),
    "saved-embeddings": Feature(UNTIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved-embeddings-tied": Feature(TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved-head-tied": Feature(TIED, {"modules_to_save": ["lm_head"]}),
    "saved-embeddings-kept-tied": Feature(TIED, {
        "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-norms": Feature(UNTIED, {"modules_to_save": ["norm"]}),
    "saved-head-norms": Feature("qwen3", {
        "modules_to_save": ["q_norm", "k_norm"], "target_modules": ["k_proj"]}),
    "trainable-tokens": Feature(UNTIED, {"trainable_token_indices": _TOKENS}),
    "trainable-tokens-tied": Feature(TIED, {"trainable_token_indices": _TOKENS}),
    "trainable-tokens-map": Feature(UNTIED, {
        "trainable_token_indices": {"embed_tokens": _TOKENS[:20], "lm_head": _TOKENS[12:]}}),
    "added-tokens": Feature(BIASED, {"modules_to_save": ["embed_tokens", "lm_head"]},
        vocabulary=325, adds_tokens=True),
    "added-tokens-tied": Feature(TIED, {"trainable_token_indices": list(range(320, 325))},
        vocabulary=325, adds_tokens=True),
    # Resizing to fit the tokenizer shrinks a padded vocabulary, even with tokens added.
    "shrunk-vocabulary": Feature(UNTIED, {}, vocabulary=325, adds_tokens=True),
    "pickled": Feature(UNTIED, {}, pickled=True),
    "pickled-bf16": Feature(TIED, {"use_dora": True}, pickled=True, dtype="bfloat16"),
    "f16": Feature(UNTIED, {}, dtype="float16"),
    "bf16": Feature(UNTIED, {}, dtype="bfloat16"),
}
# fmt: on

# Requests' names for weighted sums, all on the untied base. PEFT gives a sum the
# layers_to_transform of its first part, so that part must have none.
MIXES = (
    f"{PLAIN}:0.7+rank-pattern:0.3",
    f"{PLAIN}:0.5+one-layer:1.25+patterns-rslora:0.6",
    f"{PLAIN}:0.6+embeddings:0.8",
    "alpha-pattern:0.5",
)

BASES = {name: feature.family for name, feature in FEATURES.items()} | dict.fromkeys(MIXES, UNTIED)


def feature_adapters(family: str) -> dict[str, Path]:
    return {name: SAVED / name for name, feature in FEATURES.items() if feature.family == family}


def feature_inputs(tiny: Tiny, family: str) -> list[Path]:
    return [tiny.model(family), *feature_adapters(family).values()]
