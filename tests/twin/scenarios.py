"""The shapes, batches and adapters that the kernels are tried on.

A name with "small" in it is quick enough for CI and for compute-sanitizer.
"""

import itertools
from dataclasses import dataclass, field, replace

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
NORMS = ("attention_norm", "mlp_norm", "q_norm", "k_norm", "final_norm")
FORWARD = ("embed", "attend", "qkv", "o", "swiglu", "down", "logits")
WITH_EXPERTS = ("attend", "qkv", "o", "mixture")


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int = 1003
    biases: tuple[str, ...] = ()
    qk_norm: bool = False
    window: int = 0
    rope_scale: float = 1.0
    experts: int = 0
    active_experts: int = 0
    quant: str = ""  # the kind of a quantized model
    group: int = 0
    permuted: bool = False
    fp8_activations: bool = False
    fp8_kv: bool = False
    gated: bool = False  # attention
    rope_pairs: int = 0  # of a partial RoPE
    shared: int = 0  # the width of a shared expert
    # With these the layer is a DeltaNet, whose value heads, key heads and value_dim are the heads,
    # kv_heads and head_dim.
    key_dim: int = 0
    conv_width: int = 0


@dataclass(frozen=True)
class Adapter:
    """In a mixture, "gate" and the like stand for every expert's, and "3.gate" for one's."""

    ranks: dict[str, int]
    gains: tuple[str, ...] = ()
    biases: tuple[str, ...] = ()
    replaced_tokens: tuple[int, ...] = ()
    added_tokens: int = 0


@dataclass(frozen=True)
class Sequence:
    position: int
    rows: int = 1
    terms: tuple[tuple[int, float], ...] = ()  # (index into the adapters, weight)
    outputs: int = 1  # how many of its last rows want logits
    cuts: tuple[int, ...] = ()  # a recurrent state is kept after each of these numbers of rows
    in_place: bool = True  # its first span overwrites the state that it starts from


@dataclass(frozen=True)
class Scenario:
    model: Model
    sequences: list[Sequence]
    adapters: list[Adapter] = field(default_factory=list)
    dtype: str = "bf16"
    weight_dtype: str = ""  # when it differs
    page_tokens: int = 16
    pool_offset_bytes: int = 0
    kernels: tuple[str, ...] = FORWARD
    runs: int = 1
    filtered_logprobs: bool = False
    graph_rows: int = 0  # records graphs of its one kernel, for up to this many rows


LLAMA_8B = Model(4096, 14336, 32, 8, 128, vocab=4099)
QWEN25_7B = Model(3584, 18944, 28, 4, 128, biases=("qkv",))
QWEN3 = Model(1024, 3072, 16, 8, 128, qk_norm=True, rope_scale=1.1386)
SMOLLM2 = Model(576, 1536, 9, 3, 64, vocab=49152)
MISTRAL = Model(4096, 14336, 32, 8, 128, window=4096)
MHA = Model(1024, 2816, 8, 8, 128)
GROUP_16 = Model(1024, 2048, 32, 2, 128)
ODD_WIDTHS = Model(776, 2056, 8, 4, 32)
TINY = Model(72, 200, 4, 2, 32, vocab=301)
TINY_FULL = replace(TINY, biases=("qkv", "o", "gate_up", "down"), qk_norm=True, rope_scale=1.25)


def lora(rank: int, modules: tuple[str, ...] = PROJECTIONS) -> Adapter:
    return Adapter(dict.fromkeys(modules, rank))


def on(adapter: int) -> tuple[tuple[int, float], ...]:
    return ((adapter, 1.0),)


RANKS = [lora(1), lora(5), lora(8, ("q", "v")), lora(16), lora(17), lora(64), lora(256)]
RANKS.append(Adapter({"q": 33, "k": 3, "up": 20, "down": 16}))
MIX = ((1, 0.75), (4, -0.5), (2, 1.25))
RANK_TERMS = [on(0), (), on(1), on(2), on(3), on(4), (), on(5), on(6), on(7), MIX]

EVERYWHERE = (*PROJECTIONS, "embedding", "head")
FEATURES = [
    replace(lora(8), gains=PROJECTIONS),
    replace(lora(5, EVERYWHERE), biases=EVERYWHERE),
    Adapter({}, gains=NORMS),
    lora(17, ("embedding", "head")),
    Adapter({"v": 4}, replaced_tokens=(0, 7, *range(50, 130), 300), added_tokens=5),
    Adapter({}, gains=("k", "up"), biases=("v", "gate", "down")),
    Adapter(dict.fromkeys(EVERYWHERE, 19), EVERYWHERE + NORMS, EVERYWHERE, (3, 64), 70),
]
FEATURE_TERMS = [on(0), on(1), (), on(2), on(3), on(4), on(5), on(6), ((1, 0.5), (3, -1.25))]

# Positions whose lengths lie either side of the edges of pages and of attention's chunks.
EDGES = [0, 1, 14, 15, 16, 30, 31, 32, 62, 63, 64, 126, 127, 128, 254, 255, 256, 511, 512]


def decode(count: int, terms: list, positions: list[int] = EDGES) -> list[Sequence]:
    """One row each. The terms are shared out in runs, and the positions in turn."""
    return [
        Sequence(positions[i % len(positions)], 1, terms[i * len(terms) // count])
        for i in range(count)
    ]


def mixed(terms: list, longest: int) -> list[Sequence]:
    """Decodes, whole prompts and chunks that start inside a page, with and without outputs."""
    shapes = [(0, longest, 1), (37, 1, 1), (5, 17, 17), (250, 33, 0), (16, 2, 2), (0, 16, 1)]
    shapes += [(127, 1, 1), (3, 15, 3), (63, 9, 9), (0, 1, 1), (11, 65, 1), (300, 1, 1)]
    return [
        Sequence(position, rows, terms[i * len(terms) // len(shapes)], outputs)
        for i, (position, rows, outputs) in enumerate(shapes)
    ]


def sampling(vocab: int, outputs: int, runs: int = 1) -> Scenario:
    sequences = [Sequence(0, outputs, outputs=outputs)]
    return Scenario(replace(TINY, vocab=vocab), sequences, kernels=("sample",), runs=runs)


LONG = [8999, 1023, 1024, 4095, 4096, 2, 4097]

SCENARIOS = {
    "small-base-decode-1": Scenario(TINY, [Sequence(40)]),
    "small-ranks-decode": Scenario(TINY, decode(23, RANK_TERMS), RANKS, page_tokens=4),
    "small-ranks-mixed-f16": Scenario(TINY, mixed(RANK_TERMS, 130), RANKS, "f16", page_tokens=1),
    "small-features-decode-f16": Scenario(TINY_FULL, decode(32, FEATURE_TERMS), FEATURES, "f16"),
    "small-features-mixed": Scenario(TINY_FULL, mixed(FEATURE_TERMS, 97), FEATURES),
    "small-few-deep-rows": Scenario(
        TINY_FULL, decode(5, [on(0), on(1), (), on(1), on(2)]), [lora(512), RANKS[7], RANKS[4]]
    ),
    "small-window-head-64": Scenario(
        Model(136, 72, 7, 1, 64, window=21), mixed([on(0), ()], 70), [lora(16)], page_tokens=8
    ),
    "small-group-16": Scenario(
        Model(64, 64, 16, 1, 64), [Sequence(700), Sequence(250, 19, on(0))], [lora(512)]
    ),
    "small-mha-head-128-beyond-4gib": Scenario(
        Model(128, 128, 2, 2, 128),
        [Sequence(1300, 1, on(0)), Sequence(9, 20)],
        [lora(17)],
        pool_offset_bytes=4 << 30,
    ),
    "small-repeat": Scenario(
        TINY, [Sequence(600, 1, MIX), Sequence(3, 9, on(3))], RANKS[:5], runs=100
    ),
    "small-sampling": sampling(301, 480, runs=2),
    "small-sampling-few-tokens": sampling(13, 240),
    "small-sampling-filtered": replace(sampling(301, 480, runs=2), filtered_logprobs=True),
    "small-sampling-filtered-few-tokens": replace(sampling(13, 240), filtered_logprobs=True),
    "llama-decode-1": Scenario(LLAMA_8B, [Sequence(8999, 1, on(0))], [lora(16)], page_tokens=256),
    "llama-decode-7-whole-vocabulary": Scenario(
        replace(LLAMA_8B, vocab=128256), decode(7, [on(0), (), on(1)], LONG), RANKS[3:5]
    ),
    "llama-decode-32-on-32": Scenario(
        LLAMA_8B,
        decode(32, [on(i) for i in range(32)], [1023, 1024, 1022, 300]),
        [lora(16)] * 32,
        runs=3,
    ),
    "llama-decode-32-ranks-beyond-4gib": Scenario(
        LLAMA_8B, decode(32, RANK_TERMS), RANKS, page_tokens=256, pool_offset_bytes=4 << 30
    ),
    "llama-decode-40-few-deep-rows": Scenario(
        LLAMA_8B, decode(40, [on(0), on(1)] * 19 + [on(6), MIX]), RANKS
    ),
    "llama-kept-rows": Scenario(LLAMA_8B, mixed(FEATURE_TERMS, 600), FEATURES, kernels=("kept",)),
    **{
        f"hidden-{hidden}-decode": Scenario(
            Model(hidden, 256, 4, 2, 64), decode(6, [on(3), on(4), ()]), RANKS[:5]
        )
        for hidden in (2048, 3072, 5120, 8192, 8200)
    },
    "llama-decode-256-f16": Scenario(LLAMA_8B, decode(256, RANK_TERMS), RANKS, "f16"),
    "llama-mixed-1100": Scenario(LLAMA_8B, mixed(RANK_TERMS, 939), RANKS, page_tokens=256),
    "llama-features-decode": Scenario(LLAMA_8B, decode(9, FEATURE_TERMS), FEATURES),
    "qwen25-decode-7": Scenario(QWEN25_7B, decode(7, RANK_TERMS[:6], LONG), RANKS[:5]),
    "qwen25-mixed-f16": Scenario(QWEN25_7B, mixed(FEATURE_TERMS, 129), FEATURES, "f16"),
    "qwen3-decode-32": Scenario(QWEN3, decode(32, FEATURE_TERMS), FEATURES, page_tokens=2),
    "qwen3-mixed": Scenario(QWEN3, mixed(FEATURE_TERMS, 513), FEATURES, runs=3),
    "smollm2-decode-256": Scenario(SMOLLM2, decode(256, RANK_TERMS), RANKS, page_tokens=64),
    "smollm2-prefill-1100-f16": Scenario(SMOLLM2, [Sequence(0, 1100, on(0))], [lora(16)], "f16"),
    "smollm2-base-late-chunk": Scenario(SMOLLM2, [Sequence(8741, 259)], page_tokens=64),
    "mistral-window": Scenario(
        MISTRAL,
        [*decode(7, [on(0)], LONG), Sequence(4030, 130), Sequence(6001, 40)],
        [lora(8)],
        page_tokens=32,
    ),
    "mha-mixed": Scenario(MHA, [*decode(7, [()], LONG), *mixed(RANK_TERMS, 257)], RANKS),
    "group-16-decode-f16": Scenario(GROUP_16, decode(7, [on(0), ()], LONG), [lora(5)], "f16"),
    "group-16-mixed": Scenario(GROUP_16, mixed(RANK_TERMS, 300), RANKS),
    "odd-widths-mixed": Scenario(
        ODD_WIDTHS, [*decode(7, [()], LONG), *mixed(RANK_TERMS, 255)], RANKS
    ),
    "sampling-128256": sampling(128256, 120, runs=2),
    "sampling-filtered-128256": replace(sampling(128256, 92, runs=2), filtered_logprobs=True),
}

FORMATS = {
    "int8": {"quant": "int8"},
    "nf4": {"quant": "nf4", "group": 64},
    "fp8": {"quant": "fp8", "group": 48},
    "int4": {"quant": "int4", "group": 16, "permuted": True},
}
GEMMS = ("qkv", "o", "swiglu", "down")
EXPERT_RANKS = [
    lora(17, (*PROJECTIONS, "router")),
    lora(8, ("q", "v")),
    lora(3, ("3.up", "1.down")),
]
EXPERT_TERMS = [on(0), (), on(1), on(2), ((0, 0.5), (2, -1.25))]
TINY_MIXTURE = replace(TINY, experts=5, active_experts=2)

# A rank's part of Mistral-7B and Mixtral-8x7B on 8 shards, at the ends of long prompts.
SLICE_OF_8 = Model(4096, 1792, 4, 1, 128)
LONG_PROMPTS = (4096, 8192, 16384, 32768, 65536)
LAST_CHUNKS = [Sequence(length - 130, 130, on(0)) for length in LONG_PROMPTS]


def quantized(model: Model, kind: str, sequences: list[Sequence], dtype: str) -> Scenario:
    return Scenario(replace(model, **FORMATS[kind]), sequences, RANKS, dtype, kernels=GEMMS)


def mixture(model: Model, sequences: list[Sequence], dtype: str = "bf16", **changes) -> Scenario:
    model = replace(model, **changes)
    return Scenario(model, sequences, EXPERT_RANKS, dtype, kernels=WITH_EXPERTS, runs=2)


# A GPU has one way for up to 8 rows, one for up to 128, and one for more.
for kind, dtypes in zip(FORMATS, itertools.cycle([("bf16", "f16"), ("f16", "bf16")])):
    SCENARIOS |= {
        f"small-{kind}-decode": quantized(TINY, kind, decode(7, RANK_TERMS), dtypes[0]),
        f"small-{kind}-mixed": quantized(TINY_FULL, kind, mixed(RANK_TERMS, 20), dtypes[1]),
        f"llama-{kind}-decode-3": quantized(LLAMA_8B, kind, decode(3, [on(3), ()]), dtypes[1]),
        f"qwen3-{kind}-decode-23": quantized(QWEN3, kind, decode(23, RANK_TERMS), dtypes[0]),
        f"odd-widths-{kind}-mixed": quantized(ODD_WIDTHS, kind, mixed(RANK_TERMS, 400), "bf16"),
        f"qwen3-{kind}-decode-100": quantized(QWEN3, kind, decode(100, RANK_TERMS), dtypes[1]),
        f"smollm2-{kind}-mixed": quantized(SMOLLM2, kind, mixed(RANK_TERMS, 700), dtypes[0]),
    }


def in_fp8(model: Model, sequences: list[Sequence], adapters=RANKS, dtype="bf16") -> Scenario:
    model = replace(model, quant="fp8", fp8_activations=True)
    return Scenario(model, sequences, adapters, dtype, kernels=GEMMS, runs=2)


# As under real traffic: many rows with an adapter each, and a prompt among them.
CROWD = [Sequence(30, 1, on(i)) for i in range(70)]
CROWD.insert(41, Sequence(3, 500, on(70)))
CROWD_RANKS = [lora(16)] * 68 + [lora(5), RANKS[7], lora(24)]

SCENARIOS |= {
    "small-in-fp8-decode": in_fp8(TINY, decode(23, RANK_TERMS)),
    "small-in-fp8-mixed": in_fp8(TINY_FULL, mixed(FEATURE_TERMS, 97), FEATURES),
    "llama-in-fp8-decode-40": in_fp8(LLAMA_8B, decode(40, RANK_TERMS)),
    "llama-in-fp8-decode-128": in_fp8(LLAMA_8B, decode(128, [on(3), (), on(4)])),
    "qwen25-in-fp8-mixed": in_fp8(QWEN25_7B, mixed(FEATURE_TERMS, 300), FEATURES),
    "qwen3-in-fp8-crowd-f16": in_fp8(QWEN3, CROWD, CROWD_RANKS, "f16"),
    "odd-widths-in-fp8-mixed": in_fp8(ODD_WIDTHS, mixed(RANK_TERMS, 400)),
    "qwen3-crowd": Scenario(QWEN3, CROWD, CROWD_RANKS, runs=3),
    "qwen3-decode-70-on-70": Scenario(QWEN3, CROWD[:41] + CROWD[42:], CROWD_RANKS, runs=3),
    "qwen3-decode-120-few-deep-rows": Scenario(
        QWEN3, decode(120, [on(0), on(1)] * 59 + [on(6), MIX]), RANKS
    ),
    "llama-decode-100": Scenario(LLAMA_8B, decode(100, FEATURE_TERMS), FEATURES),
    "smollm2-prefill-5000": Scenario(SMOLLM2, [Sequence(0, 5000, on(0))], [lora(16)]),
    "small-fused-head-128": Scenario(
        Model(128, 96, 2, 1, 128, qk_norm=True, window=150), mixed(FEATURE_TERMS, 140), FEATURES
    ),
}

SCENARIOS |= {
    f"graph-{name}-{rows}-{kernel}": replace(scenario, kernels=(kernel,), graph_rows=320)
    for rows in (70, 261)
    for name, scenario in {
        "bf16": Scenario(QWEN3, decode(rows, RANK_TERMS), RANKS),
        "in-fp8": in_fp8(QWEN3, decode(rows, [on(0), (), on(3)])),
    }.items()
    for kernel in ("qkv", "swiglu", "down")
}

SCENARIOS |= {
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
    "slice-mistral": Scenario(SLICE_OF_8, LAST_CHUNKS, [lora(16)], page_tokens=64),
    "slice-mixtral-int8": Scenario(
        replace(SLICE_OF_8, experts=8, active_experts=2, quant="int8"),
        LAST_CHUNKS,
        [lora(16, (*PROJECTIONS, "router"))],
        page_tokens=64,
        kernels=WITH_EXPERTS,
    ),
}

# A whole long prompt in one step, through an o_proj with the input width of 8 or 4 shards.
SCENARIOS |= {
    f"slice-{heads * 128}-wide-{rows}-rows": Scenario(
        Model(64, 64, heads, 1, 128), [Sequence(0, rows, on(0))], [lora(16)], kernels=("o",)
    )
    for heads in (4, 8)
    for rows in LONG_PROMPTS
}

# What only the CPU back end takes: f32, two dtypes at once, and widths that fit no vector.
ODD = Model(70, 101, 3, 1, 10, 301, TINY_FULL.biases, qk_norm=True, window=280)
CPU_SCENARIOS = {
    "odd-widths-f32": Scenario(ODD, mixed(FEATURE_TERMS, 100), FEATURES, "f32", page_tokens=2),
    "odd-widths-two-dtypes": Scenario(ODD, mixed(RANK_TERMS, 20), RANKS, "f16", "bf16"),
    "odd-widths-bf16": Scenario(replace(ODD, intermediate=421), mixed([()], 100)),
    "exact-with-bf16-weights": Scenario(TINY, mixed([on(0), ()], 40), [lora(16)], "f32", "bf16"),
    "experts-mxfp4": mixture(TINY_MIXTURE, decode(5, EXPERT_TERMS), quant="mxfp4", group=32),
}

# Qwen3.5's parts, which have no CUDA kernels yet.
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
SHARED_EXPERT = replace(TINY_MIXTURE, intermediate=24, shared=136)
SHARED_RANKS = [lora(17, (*PROJECTIONS, "router", "shared_gate")), *EXPERT_RANKS[1:]]


def delta_net(model: Model, dtype: str) -> Scenario:
    return Scenario(model, SPANS, DELTA_ADAPTERS, dtype, page_tokens=4, kernels=("delta", "o"))


CPU_SCENARIOS |= {
    "delta-net": delta_net(Model(72, 8, 6, 2, 128, key_dim=128, conv_width=4), "bf16"),
    "delta-net-odd-widths": delta_net(Model(70, 8, 3, 3, 10, key_dim=21, conv_width=2), "f32"),
    "gated-attention": Scenario(
        Model(72, 8, 3, 1, 256, qk_norm=True, gated=True, rope_pairs=32, biases=("qkv",)),
        mixed(FEATURE_TERMS, 20),
        FEATURES,
        kernels=("attend", "qkv"),
    ),
    "shared-expert": Scenario(
        SHARED_EXPERT, mixed(EXPERT_TERMS, 20), SHARED_RANKS, "f32", kernels=("mixture",)
    ),
    "experts-512": Scenario(
        replace(SHARED_EXPERT, hidden=16, intermediate=8, experts=512, active_experts=10),
        decode(5, [on(0), ()]),
        [lora(2, ("router", "511.up", "300.down", "shared_gate"))],
        "f32",
        kernels=("mixture",),
    ),
}


def with_fp8_kv(model: Model, longest: int, page_tokens: int, dtype: str) -> Scenario:
    sequences, kernels = mixed(FEATURE_TERMS, longest), ("attend", "qkv")
    model = replace(model, fp8_kv=True)
    return Scenario(model, sequences, FEATURES, dtype, page_tokens=page_tokens, kernels=kernels)


# KV in FP8, which has no CUDA kernels yet. The blocks are those of Llama-3-8B and SmolLM2.
CPU_SCENARIOS |= {
    "fp8-kv-head-128": with_fp8_kv(Model(72, 8, 4, 2, 128, qk_norm=True), 40, 31, "bf16"),
    "fp8-kv-window": with_fp8_kv(Model(72, 8, 3, 1, 64, window=150), 20, 124, "f16"),
    "fp8-kv-odd-widths": with_fp8_kv(ODD, 20, 7, "f32"),
}
