"""The tiny checkpoints' configurations: every family and spelling, at awkward sizes.

The GPU runs these too, so all widths are multiples of 8.
"""

from dataclasses import dataclass
from typing import Any

from tests.oracle.tokenizer import BEGIN, END, TOKEN_COUNT


@dataclass(frozen=True)
class Family:
    config: dict[str, Any]
    shards: int = 1

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def head_dim(self) -> int:
        implied = self.config["hidden_size"] // self.config["num_attention_heads"]
        return self.config.get("head_dim", implied)

    @property
    def dtype(self) -> str:
        name = self.config.get("dtype") or self.config["torch_dtype"]
        return {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}[name]

    @property
    def inner(self) -> int:
        """The width of the MLP, or of an expert."""
        return self.config.get("moe_intermediate_size", self.config["intermediate_size"])

    @property
    def experts(self) -> int:
        return self.config.get("num_experts") or self.config.get("num_local_experts", 0)

    @property
    def expert_block(self) -> str:
        return "block_sparse_moe" if self.config["model_type"] == "mixtral" else "mlp"

    @property
    def expert_projections(self) -> tuple[str, ...]:
        """The names of gate, up and down."""
        is_mixtral = self.config["model_type"] == "mixtral"
        return ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """Each projection's path within a layer, with its outputs and inputs."""
        hidden, inner = self.config["hidden_size"], self.inner
        queries = self.config["num_attention_heads"] * self.head_dim
        keys = self.config["num_key_value_heads"] * self.head_dim
        attention = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
        }
        mlp = [(inner, hidden), (inner, hidden), (hidden, inner)]
        if not self.experts:
            names = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
            return attention | dict(zip(names, mlp, strict=True))
        mixture = {
            f"{self.expert_block}.experts.{expert}.{name}": shape
            for expert in range(self.experts)
            for name, shape in zip(self.expert_projections, mlp, strict=True)
        }
        return attention | {f"{self.expert_block}.gate": (self.experts, hidden)} | mixture

    def has_bias(self, projection: str) -> bool:
        if self.config["model_type"] == "qwen2":
            return projection.endswith(("q_proj", "k_proj", "v_proj"))
        key = "mlp_bias" if projection.startswith("mlp") else "attention_bias"
        return self.config.get(key, False)


def _family(
    kind: str, hidden: int, inner: int, heads: tuple[int, int], shards: int = 1, **settings: Any
) -> Family:
    config = {
        "architectures": [f"{kind.title().replace('_', '')}ForCausalLM"],
        "model_type": kind,
        "vocab_size": TOKEN_COUNT,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 2048,
        "bos_token_id": BEGIN,
        "eos_token_id": END,
    }
    return Family(config | settings, shards)


# The original context is short, so that all three bands of frequencies count in a test's prompt.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128}

# `torch_dtype`, `rope_theta` and `rope_scaling` are the spellings of transformers 4;
# `dtype`, `rope_parameters` and `layer_types` are those of transformers 5.
# fmt: off
FAMILIES = {
    "llama2": _family(
        "llama", 128, 344, (4, 4), torch_dtype="float16", rms_norm_eps=1e-5, rope_scaling=None),
    "llama3": _family(
        "llama", 128, 256, (4, 2), shards=3, torch_dtype="bfloat16", num_hidden_layers=3,
        rope_theta=500000.0),
    "llama3.1": _family(
        "llama", 192, 200, (3, 1), torch_dtype="bfloat16", rope_theta=500000.0,
        rope_scaling=_LLAMA3_ROPE),
    "llama3.2": _family(
        "llama", 72, 136, (2, 1), dtype="bfloat16", head_dim=64, tie_word_embeddings=True,
        rope_parameters=_LLAMA3_ROPE | {"rope_theta": 50000.0, "factor": 32.0}),
    "llama-linear": _family(
        "llama", 96, 168, (3, 3), torch_dtype="float32", vocab_size=323, rms_norm_eps=1e-2,
        rope_scaling={"type": "linear", "factor": 4.0}),
    "llama-biased": _family(
        "llama", 80, 152, (2, 1), dtype="bfloat16", head_dim=32, attention_bias=True,
        mlp_bias=True, rope_parameters={"rope_type": "default", "rope_theta": 10000.0}),
    "mistral": _family(
        "mistral", 104, 184, (8, 2), torch_dtype="bfloat16", head_dim=32, sliding_window=21),
    "qwen2": _family(
        "qwen2", 224, 120, (7, 1), torch_dtype="bfloat16", vocab_size=384, rope_theta=1e6,
        tie_word_embeddings=True, sliding_window=8, use_sliding_window=False, max_window_layers=0),
    "qwen2-window": _family(
        "qwen2", 64, 136, (2, 1), torch_dtype="bfloat16", num_hidden_layers=3, sliding_window=32,
        use_sliding_window=True, max_window_layers=1, vocab_size=352),
    "qwen2-yarn": _family(
        "qwen2", 128, 136, (2, 1), torch_dtype="bfloat16", max_position_embeddings=512,
        rope_scaling=_YARN | {"type": "yarn"}),
    "qwen3": _family(
        "qwen3", 88, 168, (4, 2), dtype="bfloat16", head_dim=128, vocab_size=333,
        layer_types=["full_attention"] * 2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6}),
    "ministral": _family(
        "ministral", 72, 104, (2, 1), dtype="bfloat16", head_dim=32, sliding_window=21,
        layer_types=["full_attention", "sliding_attention"]),
}
# fmt: on

# fmt: off
CHECKPOINTS = FAMILIES | {
    # For adapters that name a real model's last layer. Too slow to be one of FAMILIES.
    "llama-deep": _family("llama", 32, 40, (1, 1), torch_dtype="bfloat16", num_hidden_layers=32),
    "llama-sharded": _family(
        "llama", 72, 192, (8, 2), torch_dtype="bfloat16", head_dim=32, attention_bias=True,
        mlp_bias=True),
    "mixtral": _family(
        "mixtral", 72, 104, (2, 1), torch_dtype="bfloat16", head_dim=32, num_local_experts=5),
    "qwen3-moe": _family(
        "qwen3_moe", 88, 136, (4, 2), dtype="bfloat16", head_dim=32, moe_intermediate_size=48,
        num_local_experts=7, num_experts_per_tok=3, norm_topk_prob=True, attention_bias=True,
        use_sliding_window=True, sliding_window=40),
    # As many experts as Qwen3-30B-A3B has, and as many for a token.
    "qwen3-moe-128": _family(
        "qwen3_moe", 64, 136, (2, 1), torch_dtype="bfloat16", num_hidden_layers=1, head_dim=128,
        moe_intermediate_size=32, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
        rope_theta=1e6),
    # Small, since their packed weights are kept, but with two blocks of NF4's nested scales.
    "qwen2-quantized": _family(
        "qwen2", 64, 320, (2, 1), torch_dtype="bfloat16", num_hidden_layers=1),
    "mixtral-quantized": _family(
        "mixtral", 64, 64, (2, 1), torch_dtype="bfloat16", num_hidden_layers=1,
        num_local_experts=4, num_experts_per_tok=3),
    "qwen3-moe-quantized": _family(
        "qwen3_moe", 64, 136, (2, 1), torch_dtype="bfloat16", num_hidden_layers=1,
        moe_intermediate_size=128, num_experts=3, num_experts_per_tok=2, norm_topk_prob=True),
}
# fmt: on
