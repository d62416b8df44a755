"""What a scenario is, and the models, adapters and batches that scenarios share."""

from dataclasses import dataclass, field, replace

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
NORMS = (
    *("attention_norm", "mlp_norm", "q_norm", "k_norm", "final_norm", "delta_norm"),
    *("attention_output_norm", "mlp_output_norm", "inputs_norm", "input_output_norm"),
    *("router_norm", "experts_norm", "experts_output_norm", "shared_output_norm"),
)
GLUS = ("silu", "gelu", "clamped")  # as in enum glu
FORWARD = ("embed", "attend", "qkv", "o", "swiglu", "down", "logits")
WITH_EXPERTS = ("attend", "qkv", "o", "mixture")
GEMMS = ("qkv", "o", "swiglu", "down")


@dataclass(frozen=True)
class Layer:
    """What a layer keeps in the cache. Without heads it is a DeltaNet like the one tried."""

    kv_heads: int
    head_dim: int
    window: int = 0


@dataclass(frozen=True)
class Model:
    """The layer that is tried, which is its model's last."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int = 1003
    biases: tuple[str, ...] = ()  # of matrices, such as "qkv" and "router", or of all "experts"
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

    # The layers before it, whose heads may be larger. Windows then form a cache group of their own.
    # With none given there is one like it, and all KV is kept.
    earlier: tuple[Layer, ...] = ()
    lender: int = -1  # the earlier layer whose KV it borrows
    score_scale: float = 0.0  # where it is not 1 / sqrt(head_dim)
    sinks: bool = False
    rope: int = 0  # which table, or -1 for none
    short_context: int = 0  # longrope's
    growth_beta: float = 0.0
    growth_span: int = 0
    keys_as_values: bool = False
    norms_values: bool = False

    glu: str = "silu"
    other_intermediate: int = 0  # of a wider MLP in another layer
    normed_experts: bool = False  # Gemma 4's mixture
    only_experts_quantized: bool = False

    output_norms: bool = False
    residual_factor: float = 1.0
    layer_scale: float = 1.0  # of every block's end
    input_width: int = 0  # of per-layer inputs; the MLP's end then has no next norm
    embedding_factor: float = 1.0
    logit_factor: float = 1.0
    logit_cap: float = 0.0


@dataclass(frozen=True)
class Adapter:
    """In a mixture, "gate" and the like stand for every expert's, and "3.gate" for one's.
    Among gains and biases, every expert's is "*.gate"."""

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
    gives_scores: bool = False  # its one output is a classifier's
    unread: int = 0  # tokens of its prompt that later steps bring, which longrope counts


@dataclass(frozen=True)
class Scenario:
    model: Model
    sequences: list[Sequence]
    adapters: list[Adapter] = field(default_factory=list)
    dtype: str = "bf16"
    weight_dtype: str = ""  # when it differs
    page_tokens: int = 16
    page_layers: int = 2  # a page has room for the KV of this many of the largest layers
    pool_offset_bytes: int = 0
    kernels: tuple[str, ...] = FORWARD
    runs: int = 1
    filtered_logprobs: bool = False
    first_variation: int = 0  # of the sampling settings, which the outputs take in turn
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


def few(terms: list) -> list[Sequence]:
    """Like mixed(), in 32 rows."""
    shapes = [(0, 19, 1), (37, 1, 1), (70, 9, 2), (0, 1, 1), (130, 1, 1), (15, 1, 0)]
    return [
        Sequence(position, rows, terms[i * len(terms) // len(shapes)], outputs)
        for i, (position, rows, outputs) in enumerate(shapes)
    ]


LONG = [8999, 1023, 1024, 4095, 4096, 2, 4097]

# As under real traffic: many rows with an adapter each, and a prompt among them.
CROWD = [Sequence(30, 1, on(i)) for i in range(70)]
CROWD.insert(41, Sequence(3, 500, on(70)))
CROWD_RANKS = [lora(16)] * 68 + [lora(5), RANKS[7], lora(24)]

FORMATS = {
    "int8": {"quant": "int8"},
    "nf4": {"quant": "nf4", "group": 64},
    "fp8": {"quant": "fp8", "group": 48},
    "int4": {"quant": "int4", "group": 16, "permuted": True},
    "gptq": {"quant": "int4", "group": 128},
    "mxfp4": {"quant": "mxfp4", "group": 32},
    "block-fp8": {"quant": "fp8", "group": 128},
}

EXPERT_RANKS = [
    lora(17, (*PROJECTIONS, "router")),
    lora(8, ("q", "v")),
    lora(3, ("3.up", "1.down")),
]
EXPERT_TERMS = [on(0), (), on(1), on(2), ((0, 0.5), (2, -1.25))]

# Widths that fit no vector, which only the CPU back end takes.
ODD = Model(70, 101, 3, 1, 10, 301, TINY_FULL.biases, qk_norm=True, window=280)

# Narrow layers that together have all that attention can: see kernels/params.h.
GROUPS = (Layer(1, 64, 21), Layer(2, 32), Layer(2, 32, 21), Layer(1, 64, 21), Layer(2, 32))
NARROW_ATTENTION = {
    "sinks-in-a-window": Model(72, 8, 6, 2, 32, window=21, earlier=GROUPS, sinks=True, rope=1),
    "full-beside-windows": Model(72, 8, 4, 1, 64, earlier=GROUPS, score_scale=0.3, rope=-1),
    "borrowed": Model(72, 8, 4, 2, 32, window=21, earlier=GROUPS, lender=2, qk_norm=True),
    "head-96": Model(
        72, 8, 2, 2, 96, rope_pairs=24, short_context=60, growth_beta=0.3, growth_span=16
    ),
    "head-256-gated": Model(
        72, 8, 3, 1, 256, biases=("qkv",), qk_norm=True, gated=True, rope_pairs=32
    ),
    "head-512": Model(
        72, 8, 2, 1, 512, qk_norm=True, score_scale=1.0, keys_as_values=True, norms_values=True
    ),
}

# The layers of published models.
QWEN35_9B = Model(4096, 12288, 16, 4, 256, qk_norm=True, gated=True, rope_pairs=32)
GEMMA = {"qk_norm": True, "glu": "gelu", "output_norms": True}
GEMMA3_27B = Model(5376, 21504, 32, 16, 128, window=1024, score_scale=168**-0.5, **GEMMA)
GEMMA3_27B = replace(GEMMA3_27B, earlier=(Layer(16, 128, 1024),) * 2 + (Layer(16, 128),), rope=1)
GEMMA4 = GEMMA | {"score_scale": 1.0, "norms_values": True, "layer_scale": 0.75}
GEMMA4_LAYERS = (Layer(8, 256, 1024), Layer(2, 512), Layer(8, 256, 1024))
GEMMA4_WINDOW = Model(2816, 2112, 16, 8, 256, window=1024, earlier=GEMMA4_LAYERS, **GEMMA4)
GEMMA4_FULL = replace(
    GEMMA4_WINDOW, kv_heads=2, head_dim=512, window=0, rope=1, keys_as_values=True
)
GEMMA4_E2B = Model(1536, 12288, 8, 1, 256, window=512, input_width=256, lender=0, **GEMMA4)
GEMMA4_E2B = replace(GEMMA4_E2B, earlier=(Layer(1, 256, 512), Layer(1, 512)))
GPT_OSS = Model(2880, 2880, 64, 8, 64, biases=("qkv", "o", "router", "experts"), glu="clamped")
GPT_OSS = replace(GPT_OSS, sinks=True, window=128, earlier=(Layer(8, 64, 128), Layer(8, 64)))
PHI3 = Model(3072, 8192, 32, 32, 96, short_context=4096, rope_scale=1.19)
PHI4_MINI = Model(3072, 8192, 24, 8, 128, rope_pairs=48, short_context=4096)
GRANITE = Model(2560, 8192, 40, 8, 64, score_scale=1 / 64, residual_factor=0.22)
GRANITE = replace(GRANITE, embedding_factor=12, logit_factor=0.1)
PUBLISHED = {
    "qwen35": QWEN35_9B,
    "gemma3": GEMMA3_27B,
    "gemma4-window": GEMMA4_WINDOW,
    "gemma4-full": GEMMA4_FULL,
    "gemma4-e2b": GEMMA4_E2B,
    "gpt-oss": GPT_OSS,
    "phi3": PHI3,
    "phi4-mini": PHI4_MINI,
    "granite": GRANITE,
}

# KV in FP8, each with the tokens of a block. The first two are Llama-3-8B's and SmolLM2's.
FP8_KV = {
    "head-128": (Model(72, 8, 4, 2, 128, qk_norm=True, fp8_kv=True), 31),
    "window": (Model(72, 8, 3, 1, 64, window=150, fp8_kv=True), 124),
    "groups": (replace(NARROW_ATTENTION["sinks-in-a-window"], fp8_kv=True), 15),
    "head-256": (replace(NARROW_ATTENTION["head-256-gated"], fp8_kv=True), 31),
}


def attending(model: Model, sequences: list[Sequence], dtype="bf16", tokens=16) -> Scenario:
    """Attention alone, so without the weights of real widths."""
    model = replace(model, hidden=64, intermediate=8)
    return Scenario(model, sequences, [], dtype, page_tokens=tokens, kernels=("attend",), runs=2)
