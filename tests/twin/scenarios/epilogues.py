"""What follows a GEMM: queries and KV, the gated activations, and a block's end."""

from dataclasses import replace

from tests.twin.scenario import (
    FP8_KV,
    GEMMA,
    GEMMS,
    NARROW_ATTENTION,
    NORMS,
    ODD,
    PUBLISHED,
    TINY,
    TINY_FULL,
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

ADAPTERS = [lora(5), Adapter({"k": 3, "down": 17}, (*NORMS, "q", "o"), ("k", "v", "up"))]
TERMS = [on(0), (), on(1)]
FEW = [*few(TERMS), Sequence(3, 2, unread=100)]
ENDS = {
    "gelu-and-output-norms": replace(TINY, other_intermediate=264, layer_scale=0.75, **GEMMA),
    "clamped-with-a-factor": replace(TINY_FULL, glu="clamped", residual_factor=0.375),
    "no-next-norm": replace(TINY, output_norms=True, input_width=16),
}
SMALL_HEADS = {
    "head-16": Model(72, 8, 70, 2, 16, rope_pairs=6, qk_norm=True, gated=True),
    "head-24": Model(72, 8, 3, 3, 24, biases=("qkv",), norms_values=True),
}
MLP = ("o", "swiglu", "down")


def run(
    model: Model, sequences: list[Sequence], kernels=GEMMS, dtype="bf16", tokens=16
) -> Scenario:
    return Scenario(model, sequences, ADAPTERS, dtype, page_tokens=tokens, kernels=kernels)


# A GPU has one way for few rows, one for many, and one inside the GEMM.
SCENARIOS = {}
for name, model in NARROW_ATTENTION.items():
    SCENARIOS[f"small-qkv-{name}"] = run(model, FEW, ("qkv",))
    SCENARIOS[f"qkv-{name}-decode"] = run(model, decode(5, TERMS, [0, 70, 37]), ("qkv",), "f16")
    SCENARIOS[f"qkv-{name}-mixed"] = run(model, mixed(TERMS, 140), ("qkv",))
for name, model in ENDS.items():
    SCENARIOS[f"small-{name}"] = run(model, decode(5, TERMS), MLP)
    SCENARIOS[f"{name}-mixed"] = run(model, mixed(TERMS, 140), MLP, "f16")
    SCENARIOS[f"{name}-base"] = run(model, few([()]), MLP)
for name, model in SMALL_HEADS.items():
    SCENARIOS[f"qkv-{name}-decode"] = run(model, decode(5, TERMS, [0, 70, 37]), ("qkv",))
    SCENARIOS[f"qkv-{name}-tall"] = run(model, mixed(TERMS, 400), ("qkv",), "f16")
for name, (model, tokens) in FP8_KV.items():
    SCENARIOS[f"fp8-kv-{name}"] = run(model, FEW, ("attend", "qkv"), tokens=tokens)
    SCENARIOS[f"qkv-fp8-kv-{name}-mixed"] = run(model, mixed(TERMS, 140), ("qkv",), "f16", tokens)
    SCENARIOS[f"qkv-fp8-kv-{name}-decode"] = run(model, decode(5, TERMS), ("qkv",), "f16", tokens)
SCENARIOS["qkv-fp8-kv-head-512"] = run(
    replace(NARROW_ATTENTION["head-512"], fp8_kv=True), decode(5, TERMS), ("qkv",), tokens=15
)

# Rows too wide for a block's registers.
WIDE = replace(ENDS["gelu-and-output-norms"], hidden=8200, intermediate=64, other_intermediate=0)
SCENARIOS["wide-epilogues-decode"] = run(WIDE, decode(5, TERMS), ("o",))
SCENARIOS["wide-epilogues-tall"] = run(WIDE, mixed(TERMS, 400), ("o",))

for name, model in PUBLISHED.items():
    model = replace(model, intermediate=min(model.intermediate, 2880))
    SCENARIOS[f"{name}-epilogues-decode"] = run(model, decode(7, TERMS, [4100, 2, 300]))
    SCENARIOS[f"{name}-epilogues-mixed"] = run(model, mixed(TERMS, 140))

MEMCHECKED = ["qkv-head-24-tall", "qkv-fp8-kv-head-128-mixed", "gelu-and-output-norms-mixed"]
RACECHECKED = ["qkv-fp8-kv-head-512", "qkv-head-16-decode", "small-gelu-and-output-norms"]

CPU_SCENARIOS = {name: SCENARIOS[name] for name in ("fp8-kv-head-128", "fp8-kv-groups")}
CPU_SCENARIOS["fp8-kv-odd-widths"] = run(
    replace(ODD, fp8_kv=True), FEW, ("attend", "qkv"), "f32", 7
)
