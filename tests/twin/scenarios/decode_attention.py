"""Attention for sequences of one row."""

from dataclasses import replace

from tests.twin.scenario import (
    FP8_KV,
    LLAMA_8B,
    LONG,
    NARROW_ATTENTION,
    PUBLISHED,
    attending,
    decode,
)

SHORT, FAR = decode(7, [()], [0, 20, 21, 36, 37, 255, 300]), decode(7, [()], LONG)

SCENARIOS = {
    f"decode-{name}": attending(model, SHORT, tokens=8) for name, model in NARROW_ATTENTION.items()
}
SCENARIOS |= {f"decode-{name}": attending(model, FAR) for name, model in PUBLISHED.items()}
SCENARIOS |= {
    f"decode-fp8-kv-{name}": attending(model, SHORT, tokens=tokens)
    for name, (model, tokens) in FP8_KV.items()
}
SCENARIOS["decode-fp8-kv-llama"] = attending(replace(LLAMA_8B, fp8_kv=True), FAR, "f16", 31)
