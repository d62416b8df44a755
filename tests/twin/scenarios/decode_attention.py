"""Attention for sequences of one row."""

from dataclasses import replace

from tests.twin.scenario import (
    FP8_KV,
    LLAMA_8B,
    LONG,
    NARROW_ATTENTION,
    PUBLISHED,
    Model,
    Sequence,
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

# More rows than a warp has lanes, so that a worker takes several rows and a long row many workers.
RAGGED = decode(41, [()], [0, 3, 700, 15, 16, 17, 64])
DRAFTS = [Sequence(position, rows, outputs=rows) for position, rows in ((30, 5), (0, 3), (200, 17))]
IN_FP8 = {name: replace(model, fp8_kv=True) for name, model in NARROW_ATTENTION.items()}
WINDOWED = NARROW_ATTENTION["sinks-in-a-window"]
SCENARIOS |= {
    "decode-ragged": attending(Model(72, 8, 4, 2, 128), RAGGED),
    "decode-ragged-window-f16": attending(WINDOWED, RAGGED, "f16", 4),
    "decode-ragged-fp8-kv": attending(FP8_KV["head-128"][0], RAGGED, "f16", 31),
    "decode-drafts-in-a-narrower-window": attending(replace(WINDOWED, window=3), DRAFTS, tokens=2),
    "decode-head-24-group-11": attending(Model(72, 8, 33, 3, 24, sinks=True), SHORT),
    "decode-fp8-kv-head-96": attending(IN_FP8["head-96"], DRAFTS, tokens=7),
    "decode-fp8-kv-blocks-of-3": attending(FP8_KV["groups"][0], RAGGED, tokens=3),
    "decode-fp8-kv-blocks-of-20": attending(FP8_KV["window"][0], DRAFTS, tokens=20),
    "decode-fp8-kv-head-512": attending(IN_FP8["head-512"], SHORT, tokens=63),
}
MEMCHECKED = ["decode-head-24-group-11", "decode-fp8-kv-groups"]
RACECHECKED = ["decode-ragged-fp8-kv"]
