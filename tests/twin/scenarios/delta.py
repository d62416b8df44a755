"""Gated DeltaNet."""

from dataclasses import replace

from tests.twin.scenario import Adapter, Layer, Model, Scenario, Sequence, decode, lora, on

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


def delta_net(model: Model, sequences: list[Sequence], dtype: str = "bf16") -> Scenario:
    return Scenario(model, sequences, DELTA_ADAPTERS, dtype, page_tokens=4, kernels=("delta", "o"))


SCENARIOS = {
    "small-delta-net": delta_net(NARROW, SPANS),
    "small-delta-net-decode-f16": delta_net(AMONG_OTHERS, decode(5, TERMS), "f16"),
    "qwen35-delta-net-decode-32": delta_net(QWEN35_9B_DELTA, decode(32, TERMS)),
    "qwen35-delta-net-mixed": delta_net(QWEN35_9B_DELTA, [*SPANS, Sequence(64, 700, cuts=(448,))]),
}

CPU_SCENARIOS = {
    "delta-net-odd-widths": delta_net(
        Model(70, 8, 3, 3, 10, key_dim=21, conv_width=2), SPANS, "f32"
    ),
}
