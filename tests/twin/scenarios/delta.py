"""Gated DeltaNet."""

from dataclasses import replace

from tests.twin.scenario import FORMATS, Adapter, Layer, Model, Scenario, Sequence, decode, lora, on

DELTA_PROJECTIONS = ("q", "k", "v", "z", "b", "a")
DELTA_ADAPTERS = [
    lora(17, DELTA_PROJECTIONS),
    Adapter({"k": 3, "a": 5}, gains=("delta_norm", "v", "b"), biases=("z", "a")),
    lora(4, ("b", "z")),
]
SPANS = [
    Sequence(0, 70, on(0), cuts=(1, 3, 64, 69)),
    Sequence(9, 1, on(0)),
    Sequence(0, 1),
    Sequence(2, 2, in_place=False),
    Sequence(300, 4, on(1), cuts=(1, 2, 3), in_place=False),
    Sequence(5, 19, ((0, 0.5), (2, -1.25)), cuts=(11,)),
]
NARROW = Model(72, 8, 6, 2, 128, key_dim=128, conv_width=4)
QWEN35_9B_DELTA = Model(4096, 8, 32, 16, 128, key_dim=128, conv_width=4)
AMONG_OTHERS = replace(NARROW, heads=2, kv_heads=1, earlier=(Layer(0, 0), Layer(1, 256)))
TERMS = [on(0), (), on(1), on(2)]
# A first token's result is q . k times its value, and among many some q . k is nearly 0.
LATER = [1, 9, 300]
PADDED = Model(72, 8, 3, 1, 24, key_dim=40, conv_width=3)
SLICE_OF_8 = replace(QWEN35_9B_DELTA, hidden=5120, heads=6, kv_heads=2)  # of Qwen3.5-27B
DRAFTS = [Sequence(7 * i, 4, terms, 4, cuts=(1,)) for i, terms in enumerate(TERMS)]
# A cut before the convolution's history is full, and others either side of a chunk's end.
PROMPTS = [
    Sequence(0, 200, on(0), cuts=(64, 127)),
    Sequence(9, 1),
    Sequence(50, 131, on(1), cuts=(1, 2, 67)),
    Sequence(1, 18, on(2), in_place=False),
]
REPEATABLE = [replace(sequence, in_place=False) for sequence in PROMPTS + DRAFTS]
# More spans than there is room for chunks, so some of these go row by row.
CROWD = [Sequence(i, 18 + i, on(0), cuts=(2, 5, 9, 17)) for i in range(6)]


def delta_net(model: Model, sequences: list[Sequence], dtype: str = "bf16") -> Scenario:
    return Scenario(model, sequences, DELTA_ADAPTERS, dtype, page_tokens=4, kernels=("delta", "o"))


SCENARIOS = {
    "small-delta-net": delta_net(NARROW, SPANS),
    "small-delta-net-decode-f16": delta_net(AMONG_OTHERS, decode(5, TERMS), "f16"),
    "qwen35-delta-net-decode-32": delta_net(QWEN35_9B_DELTA, decode(32, TERMS, LATER)),
    "qwen35-delta-net-mixed": delta_net(QWEN35_9B_DELTA, [*SPANS, Sequence(64, 700, cuts=(448,))]),
}
SCENARIOS |= {
    "delta-net-padded": delta_net(PADDED, SPANS),
    "delta-net-prompts-f16": delta_net(NARROW, PROMPTS, "f16"),
    "delta-net-crowd": delta_net(replace(PADDED, conv_width=2), CROWD),
    "delta-net-decode-100": delta_net(AMONG_OTHERS, decode(100, TERMS * 10, LATER)),
    "delta-net-graph": replace(delta_net(NARROW, DRAFTS[:3]), kernels=("delta",), graph_rows=16),
    "qwen35-delta-net-8000-rows": delta_net(
        replace(AMONG_OTHERS, hidden=256), [Sequence(0, 8000, on(0))]
    ),
    "qwen35-delta-net-slice-f16": replace(delta_net(SLICE_OF_8, REPEATABLE, "f16"), runs=3),
    "qwen35-delta-net-slice-256": delta_net(SLICE_OF_8, decode(256, TERMS * 9, LATER)),
}
SCENARIOS |= {
    f"delta-net-{kind}": delta_net(replace(AMONG_OTHERS, hidden=256, **FORMATS[kind]), sequences)
    for kind, sequences in {"block-fp8": decode(3, TERMS), "nf4": DRAFTS, "int4": PROMPTS}.items()
}
MEMCHECKED = ["delta-net-padded", "delta-net-int4", "delta-net-graph"]
RACECHECKED = ["small-delta-net"]

CPU_SCENARIOS = {
    "delta-net-odd-widths": delta_net(
        Model(70, 8, 3, 3, 10, key_dim=21, conv_width=2), SPANS, "f32"
    ),
}
