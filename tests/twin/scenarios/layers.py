"""Whole layers of Llama's kind, in batches of every size."""

from dataclasses import replace

from tests.twin.scenario import (
    CROWD,
    CROWD_RANKS,
    FEATURE_TERMS,
    FEATURES,
    GROUP_16,
    LLAMA_8B,
    LONG,
    MHA,
    MISTRAL,
    MIX,
    ODD,
    ODD_WIDTHS,
    PROJECTIONS,
    QWEN3,
    QWEN25_7B,
    RANK_TERMS,
    RANKS,
    SMOLLM2,
    TINY,
    TINY_FULL,
    WITH_EXPERTS,
    Model,
    Scenario,
    Sequence,
    decode,
    lora,
    mixed,
    on,
)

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
    "qwen3-decode-1": Scenario(QWEN3, [Sequence(1087, 1, on(0))], [lora(16)], runs=3),
    "qwen3-decode-2": Scenario(QWEN3, decode(2, [on(0), on(1)]), [lora(32), lora(5)], "f16"),
    "pairs-decode-70": Scenario(Model(192, 320, 2, 1, 64), decode(70, RANK_TERMS[:6]), RANKS[:5]),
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
    f"graph-bf16-{rows}-{kernel}": Scenario(
        QWEN3, decode(rows, RANK_TERMS), RANKS, kernels=(kernel,), graph_rows=320
    )
    for rows in (70, 261)
    for kernel in ("qkv", "swiglu", "down")
}

# A rank's part of Mistral-7B and Mixtral-8x7B on 8 shards, at the ends of long prompts.
SLICE_OF_8 = Model(4096, 1792, 4, 1, 128)
LONG_PROMPTS = (4096, 8192, 16384, 32768, 65536)
LAST_CHUNKS = [Sequence(length - 130, 130, on(0)) for length in LONG_PROMPTS]
SCENARIOS |= {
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

CPU_SCENARIOS = {
    "odd-widths-f32": Scenario(ODD, mixed(FEATURE_TERMS, 100), FEATURES, "f32", page_tokens=2),
    "odd-widths-two-dtypes": Scenario(ODD, mixed(RANK_TERMS, 20), RANKS, "f16", "bf16"),
    "odd-widths-bf16": Scenario(replace(ODD, intermediate=421), mixed([()], 100)),
    "exact-with-bf16-weights": Scenario(TINY, mixed([on(0), ()], 40), [lora(16)], "f32", "bf16"),
}

MEMCHECKED = ["llama-decode-1", "qwen3-decode-1", "pairs-decode-70", "llama-decode-32-on-32"]
MEMCHECKED += [name for name in SCENARIOS if name.startswith("slice")]
RACECHECKED = [
    "pairs-decode-70",
    "small-features-mixed",
    "small-group-16",
    "small-few-deep-rows",
    "small-fused-head-128",
]
