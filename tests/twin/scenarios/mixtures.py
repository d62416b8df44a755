"""Routing, shared experts, and adapters on experts."""

from dataclasses import replace

from tests.twin.scenario import (
    EXPERT_RANKS,
    EXPERT_TERMS,
    FORMATS,
    GEMMA,
    GEMMA4_WINDOW,
    GPT_OSS,
    NORMS,
    ODD_WIDTHS,
    PROJECTIONS,
    QWEN3,
    TINY,
    WITH_EXPERTS,
    Adapter,
    Model,
    Scenario,
    Sequence,
    decode,
    few,
    lora,
    mixed,
    on,
)

TINY_MIXTURE = replace(TINY, experts=5, active_experts=2)
SHARED_EXPERT = replace(TINY_MIXTURE, intermediate=24, shared=136)
SHARED_RANKS = [lora(17, (*PROJECTIONS, "router", "shared_gate")), *EXPERT_RANKS[1:]]
BIASED = replace(TINY_MIXTURE, biases=("router", "experts"), glu="clamped")
NORMED = replace(SHARED_EXPERT, normed_experts=True, layer_scale=0.75, **GEMMA)
QWEN3_30B = Model(2048, 768, 32, 4, 128, experts=128, active_experts=8)
QWEN35_35B = Model(2048, 512, 16, 2, 256, experts=256, active_experts=8, shared=512)
GEMMA4_26B = replace(GEMMA4_WINDOW, intermediate=704, shared=2112, normed_experts=True)

MLP = ("gate", "up", "down")
EVERY_PART = [
    lora(5, (*MLP, "router", "shared_gate")),
    Adapter(
        {"router": 3, "up": 2}, (*NORMS, "router", "*.up", "down"), ("*.down", "gate", "router")
    ),
]


def mixture(model: Model, sequences: list[Sequence], dtype: str = "bf16", **changes) -> Scenario:
    model = replace(model, **changes)
    return Scenario(model, sequences, EXPERT_RANKS, dtype, kernels=WITH_EXPERTS, runs=2)


def alone(model: Model, sequences: list[Sequence], dtype: str = "bf16", **changes) -> Scenario:
    return Scenario(replace(model, **changes), sequences, EVERY_PART, dtype, kernels=("mixture",))


PARTS = [on(0), (), on(1)]

SCENARIOS = {
    "small-experts-decode": mixture(TINY_MIXTURE, decode(5, EXPERT_TERMS)),
    "small-experts-mixed-f16": mixture(TINY_MIXTURE, mixed(EXPERT_TERMS, 97), "f16"),
    "small-experts-int4": mixture(
        TINY_MIXTURE, decode(20, EXPERT_TERMS), active_experts=3, **FORMATS["int4"]
    ),
    "experts-70-nf4-mixed": mixture(
        TINY, mixed(EXPERT_TERMS, 500), experts=70, active_experts=4, **FORMATS["nf4"]
    ),
    "experts-decode-1": mixture(ODD_WIDTHS, [Sequence(9)], experts=8, active_experts=2),
    "experts-int8-decode-64": mixture(
        QWEN3, decode(64, EXPERT_TERMS), experts=8, active_experts=2, quant="int8"
    ),
    "small-shared-expert": alone(SHARED_EXPERT, few(PARTS)),
    "small-biased-experts": alone(BIASED, decode(5, PARTS), residual_factor=0.375),
    "small-normed-experts": alone(NORMED, decode(5, PARTS), "f16"),
    "biased-experts-mixed": alone(BIASED, mixed(PARTS, 40), "f16"),
    "normed-experts-mixed": alone(NORMED, mixed(PARTS, 40)),
    "normed-experts-long-step": alone(NORMED, mixed(PARTS, 400), hidden=520, intermediate=32),
    "wide-shared-expert-mixed": alone(SHARED_EXPERT, mixed(PARTS, 20), shared=1056),  # split-K
    "experts-512-decode": alone(SHARED_EXPERT, decode(3, PARTS), experts=512, active_experts=10),
    "qwen3-30b-decode-1": alone(QWEN3_30B, decode(1, PARTS)),
    "qwen3-30b-decode-32": alone(QWEN3_30B, decode(32, PARTS)),
    "qwen35-35b-decode-32": alone(
        QWEN35_35B, decode(32, PARTS), experts=64, **FORMATS["block-fp8"]
    ),
    "gemma4-26b-mixed": alone(GEMMA4_26B, mixed(PARTS, 100), experts=32, active_experts=8),
    "gpt-oss-decode-32": alone(GPT_OSS, decode(32, PARTS), experts=8, active_experts=4),
}

# A lone row is not sorted, and a graph has rows and tiles to spare. Up starts inside a chunk here.
SCENARIOS |= {
    "experts-lone-shared": alone(SHARED_EXPERT, decode(1, [on(0)]), experts=300, active_experts=40),
    "experts-lone-biased": alone(BIASED, decode(1, [on(1)]), **FORMATS["int8"]),
    "experts-lone-normed": alone(NORMED, decode(1, [on(1)]), "f16", **FORMATS["int4"]),
    "experts-in-a-graph": replace(alone(NORMED, decode(11, PARTS)), graph_rows=16, runs=2),
    "experts-512-mixed": alone(SHARED_EXPERT, mixed(PARTS, 40), experts=512, active_experts=10),
    "experts-mxfp4-beside-plain": alone(
        SHARED_EXPERT, few(PARTS), only_experts_quantized=True, **FORMATS["mxfp4"]
    ),
    "experts-block-fp8": alone(
        SHARED_EXPERT, decode(30, PARTS), "f16", hidden=264, **FORMATS["block-fp8"]
    ),
    "long-shared-expert": alone(SHARED_EXPERT, mixed(PARTS, 400), biases=("router",)),
    "very-wide-shared-expert": alone(SHARED_EXPERT, decode(3, PARTS), hidden=6408),
    "very-wide-normed-experts": alone(NORMED, decode(3, PARTS), hidden=6408),
    "experts-many-bands": Scenario(
        SHARED_EXPERT,
        decode(18, [on(0), on(1), ((0, 0.5), (1, -1.25))] * 3),
        [lora(100, (*MLP, "router", "shared_gate")), lora(33, ("up", "down"))],
        kernels=("mixture",),
    ),
    "qwen35-35b-decode-1": alone(QWEN35_35B, decode(1, PARTS), experts=16, **FORMATS["block-fp8"]),
}

CPU_SCENARIOS = {
    "experts-512": Scenario(
        replace(SHARED_EXPERT, hidden=16, intermediate=8, experts=512, active_experts=10),
        decode(5, [on(0), ()]),
        [lora(2, ("router", "511.up", "300.down", "shared_gate"))],
        "f32",
        kernels=("mixture",),
    ),
}

MEMCHECKED = [name for name in SCENARIOS if name.startswith("experts")]
RACECHECKED = ["small-experts-int4", "experts-lone-biased", "experts-many-bands"]
