"""Attention for sequences of many rows, beside some of one."""

from dataclasses import replace

from tests.twin.scenario import (
    FP8_KV,
    LLAMA_8B,
    NARROW_ATTENTION,
    PUBLISHED,
    Layer,
    Model,
    Sequence,
    attending,
    decode,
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

# Pages too small for TMA take the kernel of other cards. So do heads that its widths only hold.
for name in ("full-beside-windows", "head-256-gated", "head-512"):
    SCENARIOS[f"prefill-mma-{name}"] = attending(NARROW_ATTENTION[name], mixed([()], 140), tokens=4)
SCENARIOS["prefill-head-336"] = attending(
    Model(72, 8, 3, 1, 336, window=40, gated=True, sinks=True), mixed([()], 70)
)

# Groups of 3 beside groups of 2, in pages that hold several tiles.
SCENARIOS["prefill-uneven-groups"] = attending(
    Model(72, 8, 6, 2, 512, window=70, earlier=(Layer(3, 64),), gated=True, sinks=True),
    mixed([()], 140),
    tokens=64,
)

# Widened KV that takes several rounds, and a sequence that alone takes more than the workspace.
SCENARIOS["prefill-fp8-kv-rounds"] = attending(
    FP8_KV["head-128"][0], [Sequence(300 + 70 * i, 20 + i) for i in range(5)], tokens=31
)
SCENARIOS["prefill-fp8-kv-by-heads"] = attending(
    Model(72, 8, 3, 3, 512, fp8_kv=True), [Sequence(9, 30), Sequence(22000, 18)], tokens=31
)

MEMCHECKED = ["prefill-mma-head-512", "prefill-head-336", "prefill-uneven-groups"]
MEMCHECKED += ["prefill-fp8-kv-rounds", "prefill-fp8-kv-groups"]

# A few long items beside many decodes, so that the two kinds of attention divide the card.
CROWDED = [*decode(32, [()], [700, 1023, 1500]), Sequence(4000, 40)]
SCENARIOS["prefill-beside-decode"] = attending(LLAMA_8B, CROWDED)
SCENARIOS["prefill-beside-decode-fp8-kv"] = attending(
    replace(LLAMA_8B, fp8_kv=True), CROWDED, tokens=31
)
