"""Quantized matrices, and the experts' GEMMs at many rows."""

import itertools
from dataclasses import replace

from tests.twin.scenario import (
    CROWD,
    CROWD_RANKS,
    EXPERT_RANKS,
    EXPERT_TERMS,
    FEATURE_TERMS,
    FEATURES,
    FORMATS,
    GEMMS,
    GPT_OSS,
    LLAMA_8B,
    ODD_WIDTHS,
    QWEN3,
    QWEN25_7B,
    RANK_TERMS,
    RANKS,
    SMOLLM2,
    TINY,
    TINY_FULL,
    Model,
    Scenario,
    Sequence,
    decode,
    mixed,
    on,
)


def quantized(model: Model, kind: str, sequences: list[Sequence], dtype: str) -> Scenario:
    return Scenario(replace(model, **FORMATS[kind]), sequences, RANKS, dtype, kernels=GEMMS)


def in_fp8(model: Model, sequences: list[Sequence], adapters=RANKS, dtype="bf16") -> Scenario:
    model = replace(model, quant="fp8", fp8_activations=True)
    return Scenario(model, sequences, adapters, dtype, kernels=GEMMS, runs=2)


SCENARIOS = {
    "small-in-fp8-decode": in_fp8(TINY, decode(23, RANK_TERMS)),
    "small-in-fp8-mixed": in_fp8(TINY_FULL, mixed(FEATURE_TERMS, 97), FEATURES),
    "llama-in-fp8-decode-40": in_fp8(LLAMA_8B, decode(40, RANK_TERMS)),
    "llama-in-fp8-decode-128": in_fp8(LLAMA_8B, decode(128, [on(3), (), on(4)])),
    "qwen25-in-fp8-mixed": in_fp8(QWEN25_7B, mixed(FEATURE_TERMS, 300), FEATURES),
    "qwen3-in-fp8-crowd-f16": in_fp8(QWEN3, CROWD, CROWD_RANKS, "f16"),
    "odd-widths-in-fp8-mixed": in_fp8(ODD_WIDTHS, mixed(RANK_TERMS, 400)),
}

SCENARIOS |= {
    f"graph-in-fp8-{rows}-{kernel}": replace(
        in_fp8(QWEN3, decode(rows, [on(0), (), on(3)])), kernels=(kernel,), graph_rows=320
    )
    for rows in (70, 261)
    for kernel in ("qkv", "swiglu", "down")
}

# A GPU has one way for up to 8 rows, one for up to 128, and one for more.
for kind, dtypes in zip(
    ("int8", "nf4", "fp8", "int4"), itertools.cycle([("bf16", "f16"), ("f16", "bf16")])
):
    SCENARIOS |= {
        f"small-{kind}-decode": quantized(TINY, kind, decode(7, RANK_TERMS), dtypes[0]),
        f"small-{kind}-mixed": quantized(TINY_FULL, kind, mixed(RANK_TERMS, 20), dtypes[1]),
        f"llama-{kind}-decode-3": quantized(LLAMA_8B, kind, decode(3, [on(3), ()]), dtypes[1]),
        f"qwen3-{kind}-decode-23": quantized(QWEN3, kind, decode(23, RANK_TERMS), dtypes[0]),
        f"odd-widths-{kind}-mixed": quantized(ODD_WIDTHS, kind, mixed(RANK_TERMS, 400), "bf16"),
        f"qwen3-{kind}-decode-100": quantized(QWEN3, kind, decode(100, RANK_TERMS), dtypes[1]),
        f"smollm2-{kind}-mixed": quantized(SMOLLM2, kind, mixed(RANK_TERMS, 700), dtypes[0]),
    }


def experts(model: Model, kind: str, sequences: list[Sequence]) -> Scenario:
    model = replace(model, only_experts_quantized=True, **FORMATS.get(kind, {}))
    return Scenario(model, sequences, EXPERT_RANKS, kernels=("mixture",), runs=2)


NARROW_EXPERTS = Model(288, 160, 2, 1, 64, experts=4, active_experts=2)
QWEN3_EXPERTS = Model(2048, 768, 2, 1, 64, experts=16, active_experts=8)
GPT_OSS_EXPERTS = replace(GPT_OSS, experts=8, active_experts=4)

SCENARIOS |= {
    "small-block-fp8-decode": quantized(
        Model(288, 160, 2, 1, 64), "block-fp8", decode(3, [on(3), ()]), "bf16"
    ),
    "qwen3-block-fp8-decode-23": quantized(QWEN3, "block-fp8", decode(23, RANK_TERMS), "f16"),
    "qwen3-block-fp8-mixed": quantized(QWEN3, "block-fp8", mixed(RANK_TERMS, 400), "bf16"),
    "small-experts-mxfp4": experts(
        replace(TINY, experts=5, active_experts=2), "mxfp4", decode(5, EXPERT_TERMS)
    ),
}
for kind, real in {
    "bf16": QWEN3_EXPERTS,
    "block-fp8": QWEN3_EXPERTS,
    "mxfp4": GPT_OSS_EXPERTS,
}.items():
    SCENARIOS |= {
        f"narrow-experts-{kind}-mixed": experts(NARROW_EXPERTS, kind, mixed(EXPERT_TERMS, 200)),
        f"wide-experts-{kind}-decode-9": experts(real, kind, decode(9, EXPERT_TERMS)),
        f"wide-experts-{kind}-mixed": experts(real, kind, mixed(EXPERT_TERMS, 400)),
    }

RACECHECKED = ["small-nf4-decode", "small-in-fp8-decode", "small-in-fp8-mixed"]
