"""Tiny checkpoints and adapters whose tensors are named by transformers and PEFT themselves.

A family here needs only a config. `make oracle` builds the model, saves it and each adapter, and
records the names and shapes. The files are then written again from that, with seeded values.
Most configs leave out the keys that have defaults, so that the defaults are compared too.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tests.oracle.cases import BASE, read_expected, read_unchecked
from tests.oracle.model_configs import NEWER_MODELS
from tests.oracle.tensors import seeded, write_json, write_tensors
from tests.oracle.tokenizer import BEGIN, END, TOKEN_COUNT, write_tokenizer

Shapes = dict[str, list[int]]

# Arguments of LoraConfig. On a wrapped model the first two reach the vision tower too.
ADAPTERS: dict[str, dict[str, Any]] = {
    "linear": {"r": 5, "target_modules": "all-linear"},
    "dora": {
        "r": 3,
        "use_dora": True,
        "target_modules": r".*(layers|blocks)\.0\..*(_proj|_linear|qkv)",
        "alpha_pattern": {r"^model\.(language_model\.)layers\.0\.self_attn\.o_proj": 2},
        "rank_pattern": {"down_proj": 17, "qkv_proj": 1},
        "modules_to_save": ["input_layernorm", "k_norm", "post_feedforward_layernorm"],
    },
    "vocabulary": {"r": 3, "target_modules": ["embed_tokens", "lm_head"]},
    "vocabulary-dora": {"r": 3, "use_dora": True, "target_modules": ["embed_tokens", "lm_head"]},
    "tokens": {
        "r": 2,
        "lora_bias": True,
        "target_modules": ["o_proj", "qkv_proj", "input_linear"],
        "trainable_token_indices": list(range(3, TOKEN_COUNT, 7)),
    },
}
_COMMON = tuple(ADAPTERS)
ADAPTERS["delta-dora"] = {
    "r": 3,
    "use_dora": True,
    "target_modules": r".*layers\.[03]\..*(_proj|_qkv|_z|_a|_b|shared_expert_gate)",
    "rank_pattern": {"in_proj_qkv": 17, "in_proj_a": 1},
    "modules_to_save": ["input_layernorm", "q_norm", "linear_attn.norm"],
}
ADAPTERS["experts"] = {
    "r": 2,
    "target_modules": ["in_proj_z", "gate_proj", "up_proj", "down_proj"],
    "target_parameters": ["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}


ADAPTERS["gpt-oss-experts"] = {
    "r": 3,
    "target_modules": "all-linear",
    "target_parameters": ["mlp.router.weight", "experts.gate_up_proj", "1.mlp.experts.down_proj"],
    "rank_pattern": {"down_proj": 17},
}
ADAPTERS["gemma4-dora"] = {
    "r": 3,
    "use_dora": True,
    "target_modules": r"model\.(language_model\.)?(layers\.[13]\..*(proj|_gate|ion)|per_.*ion)",
    "rank_pattern": {"k_proj": 17, "per_layer_input_gate": 1},
    "modules_to_save": [
        "k_norm",
        "per_layer_projection_norm",
        "post_per_layer_input_norm",
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",
        "post_feedforward_layernorm_2",
    ],
}
ADAPTERS["gemma4-experts"] = {
    "r": 2,
    "target_modules": ["k_proj", "v_proj", "up_proj", "proj", "per_layer_model_projection"],
    "layers_to_transform": [0, 1],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
ADAPTERS["biases"] = {"r": 2, "target_modules": ["v_proj"], "bias": "all"}


@dataclass(frozen=True)
class Architecture:
    """With `published`, the config only shrinks that file, which may be absent."""

    changes: dict[str, Any]
    adapters: tuple[str, ...] = ("linear",)
    published: str | None = None
    ternary: bool = False  # Its projections have values that every quantization stores exactly.

    @property
    def is_available(self) -> bool:
        return not self.published or (NEWER_MODELS / self.published).exists()

    @property
    def config(self) -> dict[str, Any]:
        if not self.published:
            return self.changes
        config = json.loads((NEWER_MODELS / self.published).read_text())
        for key, value in self.changes.items():
            config[key] = config[key] | value if isinstance(value, dict) else value
        return config


def _text(hidden: int, heads: tuple[int, int], **settings: Any) -> dict[str, Any]:
    return {
        "vocab_size": TOKEN_COUNT,
        "hidden_size": hidden,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "pad_token_id": None,
    } | settings


def _model(kind: str, **settings: Any) -> dict[str, Any]:
    return {"model_type": kind, "dtype": "bfloat16"} | settings


_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
_QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [], "num_position_embeddings": 4}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "patch_size": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 32}
_MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.11}
_MULTIPLIERS |= {"residual_multiplier": 0.6, "logits_scaling": 1.3}
_GROWING = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.3}
_GROWING |= {"original_max_position_embeddings": 24, "mscale": 1.0, "mscale_all_dim": 1.0}

# Of the usual cases, some stay within it and some start past it. None crosses it.
SHORT_CONTEXT = 100
_LONGROPE = {
    "type": "su",
    "short_factor": [1 + pair / 8 for pair in range(6)],
    "long_factor": [1.5 + 3 * pair for pair in range(6)],
}

QWEN3_5_KEYS, QWEN3_5_EXPERTS = 64, 7
_FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
_DELTA = {"head_dim": 32, "linear_num_key_heads": 2, "linear_key_head_dim": QWEN3_5_KEYS // 2}
_DELTA |= {"linear_num_value_heads": 8, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": QWEN3_5_EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_EXPERTS |= {"shared_expert_intermediate_size": 128}

_OSS = {"num_local_experts": 5, "intermediate_size": 160, "sliding_window": 21}

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_GEMMA4 = {"head_dim": 16, "sliding_window": 21, "vocab_size_per_layer_input": TOKEN_COUNT}
_GEMMA4_EXPERTS = {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}

# fmt: off
ARCHITECTURES = {
    "qwen3-vl": Architecture(_model(
        "qwen3_vl", vision_config=_QWEN3_TOWER, text_config=_text(64, (4, 2), rope_scaling={
            "rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]})),
        ("linear", "dora", "vocabulary")),
    "qwen2.5-vl": Architecture(_model(
        "qwen2_5_vl", vision_config=_QWEN_TOWER, tie_word_embeddings=True,
        rope_scaling={"type": "mrope", "mrope_section": [4, 6, 6]}, **_text(64, (2, 2)))),
    "published-qwen3-vl": Architecture(
        {"vision_config": _QWEN3_TOWER, "text_config": _text(64, (4, 2))},
        published="qwen3-vl-8b.json"),
    "phi3": Architecture(_model(
        "phi3", max_position_embeddings=2048, original_max_position_embeddings=SHORT_CONTEXT,
        partial_rotary_factor=0.75, rope_scaling=_LONGROPE, **_text(64, (4, 2))),
        ("linear", "dora", "tokens")),
    "phi4": Architecture(_model("phi3", sliding_window=21, **_text(64, (2, 1)))),
    "phi4-ternary": Architecture(_model(
        "phi3", partial_rotary_factor=0.75, **_text(128, (2, 2), num_hidden_layers=1)),
        ternary=True),
    "published-phi3": Architecture(_text(192, (2, 2)), published="phi-3.json"),
    "granite": Architecture(_model(
        "granite", attention_bias=True, mlp_bias=True, **_MULTIPLIERS, **_text(64, (2, 2)))),
    "granite4": Architecture(_model(
        "granitemoehybrid", layer_types=["attention"] * 2, num_local_experts=0,
        shared_intermediate_size=64, position_embedding_type="rope", tie_word_embeddings=True,
        **_MULTIPLIERS, **_text(64, (2, 1))), _COMMON),
    "ministral3": Architecture(_model(
        "mistral3", vision_config=_TOWER | {"model_type": "pixtral"}, text_config=_text(
            64, (2, 1), model_type="ministral3", head_dim=32, rope_parameters=_GROWING))),
    "mistral3": Architecture(_model(
        "mistral3", vision_config=_TOWER | {"model_type": "pixtral"}, tie_word_embeddings=False,
        text_config=_text(64, (2, 1), model_type="mistral", sliding_window=None))),
    "smollm3": Architecture(_model(
        "smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=21,
        **_text(64, (2, 1), num_hidden_layers=3))),
    "gemma3": Architecture(_model(
        "gemma3", vision_config=_TOWER, text_config=_text(
            64, (2, 1), head_dim=32, query_pre_attn_scalar=20, sliding_window=21,
            sliding_window_pattern=2, rope_scaling={"rope_type": "linear", "factor": 8.0})),
        _COMMON),
    "gemma3-text": Architecture(_model(
        "gemma3_text", sliding_window=12, layer_types=["full_attention", "sliding_attention"],
        rope_parameters={"full_attention": {"rope_type": "default", "rope_theta": 500.0},
                         "sliding_attention": {"rope_type": "default", "rope_theta": 9e4}},
        **_text(32, (2, 1)))),
    "gemma3-ternary": Architecture(_model(
        "gemma3_text", head_dim=64, sliding_window=21, sliding_window_pattern=2,
        **_text(64, (2, 2))), ternary=True),
    "published-gemma3": Architecture(
        {"vision_config": _TOWER,
         "text_config": _text(32, (2, 1), num_hidden_layers=6, sliding_window=40)},
        published="gemma-3.json"),
    "qwen3.5": Architecture(_model(
        "qwen3_5", vision_config=_QWEN3_TOWER,
        text_config=_text(64, (4, 2), num_hidden_layers=4, **_DELTA)),
        ("linear", "delta-dora", "vocabulary")),
    "qwen3.5-text": Architecture(_model(
        "qwen3_5_text", layer_types=["full_attention", "linear_attention"], attention_bias=True,
        tie_word_embeddings=True, linear_conv_kernel_dim=3, **_FEW_HEADS, **_text(40, (2, 1)))),
    "qwen3.5-moe": Architecture(_model(
        "qwen3_5_moe", vision_config=_QWEN3_TOWER,
        text_config=_text(64, (4, 1), full_attention_interval=2, **_DELTA, **_EXPERTS)),
        ("linear", "experts")),
    "qwen3.5-ternary": Architecture(_model(
        "qwen3_5_moe_text", full_attention_interval=2, **_text(64, (2, 2), **_DELTA),
        **_EXPERTS | {"num_experts": 4}), ("delta-dora",), ternary=True),
    "published-qwen3.5": Architecture(
        {"vision_config": _QWEN3_TOWER, "text_config": _text(
            64, (2, 1), layer_types=["linear_attention", "full_attention"], **_FEW_HEADS)},
        published="qwen3.5-27b.json"),
    "published-qwen3.5-moe": Architecture(
        {"vision_config": _QWEN3_TOWER, "text_config": _text(
            64, (2, 1), layer_types=["linear_attention", "full_attention"], **_FEW_HEADS,
            num_experts=12, moe_intermediate_size=8, shared_expert_intermediate_size=24)},
        published="qwen3.5-35b-a3b.json"),
    "gpt-oss": Architecture(_model(
        "gpt_oss", **_text(64, (4, 2), **_OSS | {"num_local_experts": 6, "intermediate_size": 64})),
        ("gpt-oss-experts", "dora", "biases", "tokens"), ternary=True),
    "gpt-oss-mxfp4": Architecture(_model(
        "gpt_oss", quantization_config={"quant_method": "mxfp4"}, attention_bias=False,
        layer_types=["full_attention", "sliding_attention"], swiglu_limit=4.0, swiglu_alpha=1.1,
        rope_parameters={"rope_type": "default"}, num_experts_per_tok=2,
        **_text(96, (2, 1), head_dim=24, **_OSS)),
        ("linear", "gpt-oss-experts")),
    "published-gpt-oss": Architecture(
        _text(96, (2, 1), layer_types=["sliding_attention", "full_attention"], num_local_experts=6,
              intermediate_size=32, eos_token_id=None), published="gpt-oss-20b.json"),
    "gemma4": Architecture(_model(
        "gemma4", vision_config=_GEMMA4_TOWER, text_config=_text(
            64, (4, 1), **_GEMMA4, global_head_dim=32, num_global_key_value_heads=2,
            num_hidden_layers=5, layer_types=[_SLIDING, _SLIDING, _FULL, _SLIDING, _SLIDING],
            num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=24,
            final_logit_softcapping=5.0, pad_token_id=0)),
        ("linear", "gemma4-dora", "vocabulary")),
    "gemma4-moe": Architecture(_model(
        "gemma4_text", enable_moe_block=True, attention_k_eq_v=True, attention_bias=True,
        per_layer_config={"1": {"head_dim": 32, "num_key_value_heads": 1}},
        hidden_size_per_layer_input=64, **_text(64, (4, 2), **_GEMMA4, **_GEMMA4_EXPERTS)),
        ("gemma4-experts", "gemma4-dora", "tokens"), ternary=True),
    "gemma4-unified": Architecture(_model(
        "gemma4_unified", vision_config={"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2},
        text_config=_text(
            32, (2, 2), num_hidden_layers=7, intermediate_size=16, attention_k_eq_v=True,
            num_global_key_value_heads=1, pad_token_id=0))),
    "published-gemma4": Architecture(
        {"vision_config": _GEMMA4_TOWER, "text_config": _text(
            32, (2, 2), layer_types=[_SLIDING, _FULL], sliding_window=40, num_experts=10,
            moe_intermediate_size=8, pad_token_id=0)}, published="gemma-4-26b-a4b.json"),
}
# fmt: on


def seeded_weight(
    seed: str, name: str, shape: tuple[int, ...], config: dict[str, Any], seeded: Any = seeded
) -> Any:
    """Scaled as in tiny.py, so that every part of the model counts. `seeded` draws the values."""
    if name.endswith(("A_log", "dt_bias")):  # Heads keep from one token to hundreds.
        return seeded(seed, shape, 1.5, -1.5)
    if name.endswith("layer_scalar"):
        return seeded(seed, shape, 0.2, 0.7)
    if name.endswith("q_norm.weight") and config["model_type"].startswith("gemma4"):
        return seeded(seed, shape, 0.25, 1) * 1.25 / shape[0] ** 0.5  # Scores have no other scale.
    if name.endswith("router.proj.weight"):
        return seeded(seed, shape, 1.5)
    if name.endswith("sinks"):
        return seeded(seed, shape, 1.5, 2)
    if config["model_type"] == "gpt_oss" and len(shape) == 3:  # Many outputs meet the clamp.
        return seeded(seed, shape, (5 if "gate_up" in name else 0.04) / shape[1] ** 0.5)
    if config["model_type"] == "gpt_oss" and "experts.lora_B" in name:
        return seeded(seed, shape, 0.02)
    if name.endswith("bias"):
        return seeded(seed, shape, 0.1)
    if "lora_magnitude_vector" in name:
        return seeded(seed, shape, 0.2, 1)
    if len(shape) == 1:
        values = seeded(seed, shape, 0.25, 1)
        # With all signs alike a tied head favours its own input, and repeats one token for ever.
        values[::2] *= -1 if name.endswith("model.norm.weight") else 1
        adds_one = config["model_type"].startswith(("gemma3", "qwen3_5"))
        return values - 1 if adds_one and "linear_attn" not in name else values
    if "lora_embedding_A" in name:
        return seeded(seed, shape, 0.25)
    gains = {"lora_A": 1, "lora_": 0.3, "embed_tokens": 2, "lm_head": 2, "q_proj": 1.25}
    gains |= {"k_proj": 1.25, "qkv_proj": 1.25, "conv1d": 1.5, "mlp.gate.weight": 2}
    gain = next((gain for word, gain in gains.items() if word in name), 0.7)
    return seeded(seed, shape, gain / shape[-1] ** 0.5)


def is_ternary(name: str) -> bool:
    return name.endswith(
        (
            "_proj.weight",
            "in_proj_qkv.weight",
            "in_proj_z.weight",
            "_proj",
            "_projection.weight",
            "_input_gate.weight",
        )
    )


def _ternary(values: np.ndarray) -> np.ndarray:
    """Rows take turns at two sizes."""
    turns = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1)) % 2
    size = 2.0 ** (np.round(np.log2(values.std())) + turns - 1)
    return np.sign(values) * (abs(values) > values.std() / 2) * size


def _as_mxfp4(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """Any codes, and scales that keep about the size of the values."""
    experts, inputs, outputs = values.shape
    shape = experts, outputs, inputs // 32
    middle = 127 + np.round(np.log2(values.std() / 4))
    return {
        f"{name}_blocks": seeded(name, (*shape, 16), 73.9, 128).astype(np.uint8),
        f"{name}_scales": np.round(seeded(name, shape, 0.8, middle)).astype(np.uint8),
    }


def _write_seeded(file: Path, name: str, shapes: Shapes, dtype: str) -> None:
    config = ARCHITECTURES[name].config
    tensors = {
        key: seeded_weight(f"{name}/{file.parent.name}/{key}", key, tuple(shape), config)
        for key, shape in shapes.items()
    }
    if ARCHITECTURES[name].ternary:
        tensors |= {key: _ternary(tensors[key]) for key in filter(is_ternary, tensors)}
    if "quantization_config" in config:
        for key in [key for key, values in tensors.items() if values.ndim == 3]:
            tensors |= _as_mxfp4(key, tensors.pop(key))
    write_tensors(file, tensors, dtype)


def write_model(root: Path, name: str, shapes: Shapes) -> Path:
    folder = root / name / BASE
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", ARCHITECTURES[name].config)
    write_json(folder / "generation_config.json", {"bos_token_id": BEGIN, "eos_token_id": END})
    write_tokenizer(folder)
    _write_seeded(folder / "model.safetensors", name, shapes, "BF16")
    return folder


def write_adapter(root: Path, name: str, adapter: str, saved: dict[str, Any]) -> Path:
    """`saved` has the `config` and the `shapes` that PEFT saved."""
    folder = root / name / adapter
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "adapter_config.json", saved["config"])
    _write_seeded(folder / "adapter_model.safetensors", name, saved["shapes"], "F32")
    return folder


@dataclass(frozen=True)
class Replayed:
    model: Path
    adapters: dict[str, Path]
    expected: dict[str, Any]


def record_of(name: str) -> str:
    return "architectures/" + name.replace("published-", "published/")


def replay(root: Path, name: str) -> Replayed:
    """Writes the files that were recorded."""
    record = record_of(name)
    saved = read_unchecked(record)["models"]
    model = write_model(root, name, saved.pop(BASE)["shapes"])
    adapters = {key: write_adapter(root, name, key, value) for key, value in saved.items()}
    return Replayed(model, adapters, read_expected(record, [model, *adapters.values()]))


# ---- One family on its real weights

GRANITE = "ibm-granite/granite-4.0-350m"
WEATHER_QUESTION = "What is the weather like in Lisbon right now?"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name"}},
            "required": ["city"],
        },
    },
}
_GRANITE_LAYER = {
    "self_attn.q_proj": (1024, 1024),
    "self_attn.k_proj": (256, 1024),
    "self_attn.v_proj": (256, 1024),
    "self_attn.o_proj": (1024, 1024),
    "shared_mlp.input_linear": (4096, 1024),
    "shared_mlp.output_linear": (1024, 2048),
}


def write_granite_adapter(folder: Path) -> Path:
    """Seeded, on every linear layer."""
    tensors, rank = {}, 8
    for layer in range(28):
        for projection, (outputs, inputs) in _GRANITE_LAYER.items():
            path = f"base_model.model.model.layers.{layer}.{projection}"
            tensors[f"{path}.lora_A.weight"] = seeded(f"{path}/A", (rank, inputs), inputs**-0.5)
            tensors[f"{path}.lora_B.weight"] = seeded(f"{path}/B", (outputs, rank), 0.03)
    targets = [projection.partition(".")[2] for projection in _GRANITE_LAYER]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    write_json(folder / "adapter_config.json", config)
    write_tensors(folder / "adapter_model.safetensors", tensors, "F32")
    return folder
