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
for name, (model, tokens) in FP8_KV.items():
    SCENARIOS[f"fp8-kv-{name}"] = run(model, FEW, ("attend", "qkv"), tokens=tokens)
    SCENARIOS[f"qkv-fp8-kv-{name}-mixed"] = run(model, mixed(TERMS, 140), ("qkv",), "f16", tokens)
for name, model in PUBLISHED.items():
    model = replace(model, intermediate=min(model.intermediate, 2880))
    SCENARIOS[f"{name}-epilogues-decode"] = run(model, decode(7, TERMS, [4100, 2, 300]))
    SCENARIOS[f"{name}-epilogues-mixed"] = run(model, mixed(TERMS, 140))

CPU_SCENARIOS = {name: SCENARIOS[name] for name in ("fp8-kv-head-128", "fp8-kv-groups")}
CPU_SCENARIOS["fp8-kv-odd-widths"] = run(
    replace(ODD, fp8_kv=True), FEW, ("attend", "qkv"), "f32", 7
)
