"""config.json files whose reading is compared with transformers': published ones, and corners.

The published ones are other people's, so they lie outside the repository and may be absent.
"""

from pathlib import Path
from typing import Any

from tests.oracle.tensors import write_json
from tests.support.real_data import REAL_DATA

REAL_MODEL_CONFIGS = REAL_DATA / "model-configs"
NEWER_MODELS = REAL_DATA / "newer-models"

_SIZES = {
    "vocab_size": 100,
    "hidden_size": 2048,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}
_LLAMA, _MISTRAL, _QWEN2, _QWEN3 = (
    _SIZES | {"model_type": family} for family in ("llama", "mistral", "qwen2", "qwen3")
)
_MINISTRAL = _SIZES | {"model_type": "ministral", "head_dim": 64}
_MIXTRAL = _SIZES | {"model_type": "mixtral"}
_QWEN3_MOE = _SIZES | {"model_type": "qwen3_moe", "norm_topk_prob": True}
_MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}


def _yarn(**parameters: Any) -> dict[str, Any]:
    usual = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    return _QWEN3 | {"rope_parameters": usual | {"rope_theta": 1e6} | parameters}


CORNERS = {
    "llama-defaults": _LLAMA | {"sliding_window": 9},
    "mistral-defaults": _MISTRAL | {"attention_bias": True},
    "qwen2-defaults": _QWEN2 | {"mlp_bias": True},
    "qwen3-defaults": _QWEN3 | {"attention_bias": True},
    "nulls": _MISTRAL | {"head_dim": None, "sliding_window": None},
    "null-kv-heads": _QWEN3 | {"num_attention_heads": 16, "num_key_value_heads": None},
    "mistral-layer-types": _MISTRAL | _MIXED_LAYERS | {"sliding_window": 9, "head_dim": 64},
    "ministral-defaults": _MINISTRAL,
    "ministral-layer-types": _MINISTRAL | _MIXED_LAYERS | {"sliding_window": 9},
    "ministral3-defaults": _SIZES | {"model_type": "ministral3"},
    "mixtral-layer-types": _MIXTRAL | _MIXED_LAYERS | {"sliding_window": 9},
    "mixtral-num-experts": _MIXTRAL | {"num_experts": 3, "num_local_experts": 5},
    "qwen3-moe-defaults": _QWEN3_MOE | {"sliding_window": 9},
    "qwen3-moe-windows": _QWEN3_MOE | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3-moe-layer-types": _QWEN3_MOE | _MIXED_LAYERS | {"use_sliding_window": True},
    "qwen3-moe-num-experts": _QWEN3_MOE | {"num_experts": 9, "num_local_experts": 11},
    "qwen-late-windows": _QWEN2 | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen-layer-types": _QWEN3 | _MIXED_LAYERS | {"use_sliding_window": True},
    "inner-theta-wins": _LLAMA | {"rope_theta": 5e3, "rope_parameters": {"rope_theta": 7e4}},
    "linear": _LLAMA | {"head_dim": 80, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "yarn": _yarn(),
    "yarn-betas": _yarn(beta_fast=16, beta_slow=2, truncate=False),
    "yarn-mscale": _yarn(mscale=0.7, mscale_all_dim=1.3),
    "yarn-attention-factor": _yarn(attention_factor=0.9, factor=2.5),
    "yarn-implied-factor": _yarn(factor=None),
    "yarn-implied-context": _QWEN2 | {"rope_scaling": {"type": "yarn", "factor": 2.0}},
}


def write_corners(folder: Path) -> dict[str, Path]:
    for name, config in CORNERS.items():
        write_json(folder / f"{name}.json", config)
    return {name: folder / f"{name}.json" for name in CORNERS}


def real_model_configs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(REAL_MODEL_CONFIGS.glob("*.json"))}


def newer_model_configs() -> dict[str, Path]:
    """Those of that folder's models whose families lorad serves."""
    return {file.stem: file for file in sorted(NEWER_MODELS.glob("qwen3-30b-a3b*.json"))}
