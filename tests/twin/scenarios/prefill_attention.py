"""Attention for sequences of many rows, beside some of one."""

from dataclasses import replace

from tests.twin.scenario import (
    FP8_KV,
    LLAMA_8B,
    NARROW_ATTENTION,
    PUBLISHED,
    Sequence,
    attending,
    few,
    mixed,
)

CHUNKS = [Sequence(0, 300), Sequence(4030, 130), Sequence(1100), Sequence(1001, 40)]

SCENARIOS = {
    f"small-attend-{name}": attending(model, few([()]), tokens=8)
    for name, model in NARROW_ATTENTION.items()
}
SCENARIOS |= {
    f"prefill-{name}": attending(model, mixed([()], 140), "f16")
    for name, model in NARROW_ATTENTION.items()
}
SCENARIOS |= {f"prefill-{name}": attending(model, CHUNKS) for name, model in PUBLISHED.items()}
SCENARIOS |= {
    f"prefill-fp8-kv-{name}": attending(model, mixed([()], 140), tokens=tokens)
    for name, (model, tokens) in FP8_KV.items()
}
SCENARIOS["prefill-fp8-kv-llama"] = attending(replace(LLAMA_8B, fp8_kv=True), CHUNKS, "f16", 31)
