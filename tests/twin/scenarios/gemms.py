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
    Adapter,
    Model,
    Scenario,
    Sequence,
    decode,
    lora,
    mixed,
    on,
)


def quantized(model: Model, kind: str, sequences: list[Sequence], dtype: str) -> Scenario:
    return Scenario(replace(model, **FORMATS[kind]), sequences, RANKS, dtype, kernels=GEMMS)


def in_fp8(
    model: Model, sequences: list[Sequence], adapters=RANKS, dtype="bf16", group=0
) -> Scenario:
    model = replace(model, quant="fp8", group=group, fp8_activations=True)
    return Scenario(model, sequences, adapters, dtype, kernels=GEMMS, runs=2)


NARROW = Model(288, 416, 3, 1, 64)

SCENARIOS = {
    "small-in-fp8-decode": in_fp8(TINY, decode(23, RANK_TERMS)),
    "small-in-fp8-mixed": in_fp8(TINY_FULL, mixed(FEATURE_TERMS, 97), FEATURES),
    "llama-in-fp8-decode-40": in_fp8(LLAMA_8B, decode(40, RANK_TERMS)),
    "llama-in-fp8-decode-128": in_fp8(LLAMA_8B, decode(128, [on(3), (), on(4)])),
    "qwen25-in-fp8-mixed": in_fp8(QWEN25_7B, mixed(FEATURE_TERMS, 300), FEATURES),
    "qwen3-in-fp8-crowd-f16": in_fp8(QWEN3, CROWD, CROWD_RANKS, "f16"),
    "odd-widths-in-fp8-mixed": in_fp8(ODD_WIDTHS, mixed(RANK_TERMS, 400)),
    "narrow-in-fp8-decode-f16": in_fp8(NARROW, decode(70, RANK_TERMS), dtype="f16"),
    "narrow-in-fp8-long-mixed": in_fp8(NARROW, mixed(RANK_TERMS, 300)),
    "narrow-blocks-in-fp8-decode": in_fp8(NARROW, decode(23, RANK_TERMS), group=128),
    "narrow-blocks-in-fp8-mixed": in_fp8(NARROW, mixed(RANK_TERMS, 97), group=128),
    "narrow-long-blocks-in-fp8-decode": in_fp8(NARROW, decode(40, RANK_TERMS), group=384),
    "qwen3-blocks-in-fp8-decode-100-f16": in_fp8(
        QWEN3, decode(100, RANK_TERMS), dtype="f16", group=128
    ),
    "qwen3-blocks-in-fp8-mixed": in_fp8(QWEN3, mixed(RANK_TERMS, 1880), group=128),
    "llama-in-fp8-decode-40-f16": in_fp8(LLAMA_8B, decode(40, RANK_TERMS), dtype="f16"),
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

# Groups of whole slabs have loops of their own, unless they straddle stages, as 192 columns do.
SCENARIOS |= {
    "qwen3-gptq-decode-23": quantized(QWEN3, "gptq", decode(23, RANK_TERMS), "bf16"),
    "qwen3-gptq-decode-100": quantized(QWEN3, "gptq", decode(100, RANK_TERMS), "f16"),
    "smollm2-gptq-mixed": quantized(SMOLLM2, "gptq", mixed(RANK_TERMS, 700), "bf16"),
    "smollm2-int4-groups-of-192": Scenario(
        replace(SMOLLM2, quant="int4", group=192), decode(23, RANK_TERMS), RANKS, kernels=GEMMS
    ),
}

# Wide enough for the shrink to run beside the fused GEMM. Some parts of x are empty.
THIN = Model(3584, 160, 2, 1, 64)
SCENARIOS |= {
    "thin-crowd": Scenario(THIN, CROWD, CROWD_RANKS, kernels=GEMMS, runs=2),
    "thin-prompt-f16": Scenario(THIN, [Sequence(0, 530, on(3))], RANKS, "f16", kernels=GEMMS),
    "thin-graph": Scenario(
        THIN, decode(133, RANK_TERMS), RANKS, kernels=("swiglu",), graph_rows=160, runs=2
    ),
    "thin-nf4-mixed": quantized(THIN, "nf4", mixed(RANK_TERMS, 520), "bf16"),
    "thin-in-fp8-mixed": in_fp8(THIN, mixed(FEATURE_TERMS, 520), FEATURES),
    "thin-blocks-in-fp8-mixed": in_fp8(THIN, mixed(RANK_TERMS, 520), group=128),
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

# Tiles with more than 32 bands, experts without a slot, and an expert with several swaths.
BIASED_EXPERTS = replace(NARROW_EXPERTS, biases=("experts",), glu="clamped")
EXPERT_VECTORS = Adapter({"up": 2}, gains=("*.up", "2.down"), biases=("*.down", "1.gate"))
SCENARIOS |= {
    "narrow-experts-crowd": Scenario(
        NARROW_EXPERTS, CROWD, CROWD_RANKS, kernels=("mixture",), runs=2
    ),
    "narrow-experts-vectors-f16": Scenario(
        replace(BIASED_EXPERTS, only_experts_quantized=True, **FORMATS["mxfp4"]),
        mixed([on(0), (), on(1)], 30),
        [lora(5), EXPERT_VECTORS],
        "f16",
        kernels=("mixture",),
    ),
    "narrow-experts-int4-decode-70": experts(NARROW_EXPERTS, "int4", decode(70, EXPERT_TERMS)),
    "narrow-experts-gptq-mixed": experts(NARROW_EXPERTS, "gptq", mixed(EXPERT_TERMS, 200)),
    "narrow-experts-nf4-base": experts(NARROW_EXPERTS, "nf4", [Sequence(0, 150)]),
    "narrow-experts-graph": replace(
        experts(NARROW_EXPERTS, "int8", decode(67, EXPERT_TERMS)), graph_rows=80
    ),
    "narrow-experts-prompt-4300": Scenario(  # pieces enough for a whole H100
        NARROW_EXPERTS, mixed(EXPERT_TERMS, 4300), EXPERT_RANKS, kernels=("mixture",)
    ),
    "tiny-experts-300": experts(
        Model(32, 32, 2, 1, 64, experts=300, active_experts=10), "bf16", mixed(EXPERT_TERMS, 220)
    ),
    "tiny-experts-prompt-5000": experts(
        Model(32, 96, 2, 1, 64, experts=3, active_experts=2), "bf16", [Sequence(0, 5000, on(0))]
    ),
}

MEMCHECKED = ["narrow-experts-mxfp4-mixed", "narrow-experts-graph", "narrow-blocks-in-fp8-mixed"]
MEMCHECKED += ["thin-prompt-f16", "narrow-in-fp8-long-mixed"]
RACECHECKED = ["small-nf4-decode", "small-in-fp8-decode", "small-in-fp8-mixed"]
RACECHECKED += ["narrow-experts-bf16-mixed"]
