"""Turns a scenario into seeded arrays, and writes the folder that tests/drivers/kernels reads.

Inputs, KV and adapters have eight significant bits, so f16 and bf16 both hold them exactly and
every back end starts from the same numbers. Scales keep each base GEMM and each adapter's
delta near 1, so that no part of a sum can hide under another.
"""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.twin import quant, sampling
from tests.twin.scenarios import NORMS, PROJECTIONS, Adapter, Model, Scenario

DTYPES = ("f32", "f16", "bf16")
LAYERS, LAYER = 2, 1  # the other layer's KV is NaN, and no adapter touches it
NORM_EPSILON = 2.0**-7  # large enough to show
LARGEST_WRITTEN_TABLE = 1 << 25  # a larger one is seeded on the device, like the projections

# Rounding a router's logits moves them by less than this, so all back ends choose the same experts.
ROUTER_MARGIN = 1 / 16

# As in kernels/layout.h.
SITES = (*PROJECTIONS, "attention_norm", "mlp_norm", "q_norm", "k_norm")
MODULES = {"embedding": 0, "final_norm": 1, "head": 2}
MODULES |= {site: 3 + LAYER * len(SITES) + i for i, site in enumerate(SITES)}
MLP = ("gate", "up", "down")
EXTRA_SITES = ("z", "b", "a", "delta_norm", "shared_gate")  # As the driver's model.c has them.
TILE_ROWS, TILE_COLUMNS = 16, 64
NO_STATE, MAX_SPANS, CONV_CHANNELS = 2**32 - 1, 5, 128
TERM = np.dtype(
    [("adapter", "u4"), ("rank", "u4"), ("features", "u4"), ("vocab", "u4"), ("weight", "f4")]
)


def divide_up(value: int, unit: int) -> int:
    return -(-value // unit)


def module_numbers(model: Model) -> dict[str, int]:
    experts = [f"{expert}.{site}" for expert in range(model.experts) for site in MLP]
    mixture = ["router", *experts] if experts else []
    first = 3 + LAYERS * len(SITES) + LAYER * len(mixture)
    numbers = {n: i for n, i in MODULES.items() if n not in MLP or model.shared or not experts}
    numbers |= {name: first + i for i, name in enumerate(mixture)}
    first = 3 + LAYERS * (len(SITES) + len(mixture)) + LAYER * len(EXTRA_SITES)
    for i, name in enumerate(EXTRA_SITES):
        if model.shared if name == "shared_gate" else model.key_dim:
            numbers[name] = first + i
    return numbers


@dataclass
class Module:
    """What one adapter does to one module, as in struct packed_module."""

    rank: int = 0
    scale: float = 0.0
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


class Case:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.model = scenario, scenario.model
        self.weight_dtype = scenario.weight_dtype or scenario.dtype
        self.random = np.random.default_rng(1)
        self.modules = module_numbers(self.model)
        self.vocabs = [self.model.vocab + adapter.added_tokens for adapter in scenario.adapters]
        self.vocab_limit = divide_up(max([self.model.vocab, *self.vocabs]), 64) * 64
        self.first_rows = np.cumsum([0] + [s.rows for s in scenario.sequences]).tolist()
        self.first_tokens = np.cumsum([0] + [s.position + s.rows for s in scenario.sequences])
        self.rows = self.first_rows[-1]
        self.arrays: dict[str, np.ndarray] = {}
        self._make_base()
        self.adapters = [self._make_adapter(adapter) for adapter in scenario.adapters]
        self._make_step()
        self._make_inputs()

    def _values(self, shape: tuple[int, ...], deviation: float) -> np.ndarray:
        """Uniform, with a standard deviation within a factor of 1.42 of the one asked for."""
        scale = 2.0 ** round(np.log2(deviation * 3**0.5))
        levels = (np.arange(-255, 256, 2) / 256 * scale).astype(np.float16)
        picks = np.frombuffer(self.random.bytes(int(np.prod(shape))), np.uint8)
        return levels[picks].reshape(shape)

    def _gains(self, count: int) -> np.ndarray:
        return (self.random.integers(64, 192, count) / 128).astype(np.float16)

    def sizes(self, module: str, vocab: int) -> tuple[int, int]:
        """A module's outputs and inputs."""
        m, (expert, _, module) = self.model, module.rpartition(".")
        query, key = m.heads * m.head_dim, m.kv_heads * m.head_dim
        inner = m.shared if m.shared and not expert else m.intermediate
        outputs = {"q": query * (1 + m.gated), "k": key, "v": key, "gate": inner, "up": inner}
        outputs |= {"head": vocab, "q_norm": m.head_dim, "k_norm": m.head_dim, "router": m.experts}
        outputs |= {"z": query, "b": m.heads, "a": m.heads, "delta_norm": m.head_dim}
        outputs["shared_gate"] = 1
        if m.key_dim:
            outputs |= {"q": m.kv_heads * m.key_dim, "k": m.kv_heads * m.key_dim, "v": query}
        inputs = {"o": query, "down": inner, "embedding": vocab}
        return outputs.get(module, m.hidden), inputs.get(module, m.hidden)

    def _has(self, module: str) -> bool:
        return self.model.qk_norm or module not in ("q_norm", "k_norm")

    def _make_base(self) -> None:
        m = self.model
        stacks = {"table": ["head"], "qkv": ["q", "k", "v"]}
        for mlp in [f"{expert}." for expert in range(m.experts)] or [""]:
            stacks |= {f"{mlp}gate_up": [f"{mlp}gate", f"{mlp}up"], "o": ["o"]}
            stacks[f"{mlp}down"] = [f"{mlp}down"]
        if m.shared:
            stacks |= {"gate_up": ["gate", "up"], "down": ["down"], "shared_gate": ["shared_gate"]}
        if m.key_dim:
            stacks |= {"z": ["z"], "ba": ["b", "a"]}
        if m.experts:
            stacks["router"] = ["router"]
            self.arrays["router"] = self._values((m.experts, m.hidden), m.hidden**-0.5)
        self.matrices: dict[str, dict] = {}
        for seed, (name, modules) in enumerate(stacks.items()):
            rows = sum(self.sizes(module, m.vocab)[0] for module in modules)
            columns = self.sizes(modules[0], m.vocab)[1]
            scale = float(np.float32((3 / columns) ** 0.5))
            self.matrices[name] = {"rows": rows, "columns": columns, "seed": seed, "scale": scale}
            if m.quant and name not in ("table", "router", "shared_gate", "ba"):
                quantized = {"kind": quant.KINDS.index(m.quant), "group": m.group}
                self.matrices[name] |= quantized | {"scale": quant.unit_scale(m.quant, columns)}
                if m.permuted:
                    self.arrays[f"{name}.order"] = self.random.permutation(columns).astype("u4")
            if name in m.biases:
                self.arrays[f"{name}.bias"] = self._values((rows,), 0.5)
        if m.vocab * m.hidden <= LARGEST_WRITTEN_TABLE:
            self.arrays["table"] = self._values((m.vocab, m.hidden), m.hidden**-0.5)
        for norm in filter(self._has, NORMS):
            self.arrays[norm] = self._gains(self.sizes(norm, 0)[0])
        turned = 2 * m.rope_pairs or m.head_dim
        exponents = np.arange(0, turned, 2) / turned
        self.arrays["rope_frequencies"] = (10000.0**-exponents).astype(np.float32)

    def _make_adapter(self, adapter: Adapter) -> dict[str, Module]:
        hidden, vocab = self.model.hidden, self.model.vocab + adapter.added_tokens
        tokens = [*adapter.replaced_tokens, *range(self.model.vocab, vocab)]
        modules = {}
        for name in filter(self._has, self.modules):
            outputs, inputs = self.sizes(name, vocab)
            size = hidden**-0.5 if name == "embedding" else 1.0  # of the base's output
            module = Module(
                adapter.ranks.get(name) or adapter.ranks.get(name.rpartition(".")[2], 0)
            )
            if module.rank:
                module.scale = int(self.random.integers(10, 15)) / 8
                a_size = 1 if name == "embedding" else inputs**-0.5
                module.arrays["a"] = self._values((module.rank, inputs), a_size)
                module.arrays["b"] = self._values(
                    (module.rank, outputs), 0.5 * size * module.rank**-0.5
                )
            if name in adapter.gains:
                module.arrays["gain"] = self._gains(outputs).astype(np.float32)
            if name in adapter.biases:
                module.arrays["bias"] = self._values((outputs,), size / 2).astype(np.float32)
            if tokens and name in ("embedding", "head"):
                module.arrays["row_tokens"] = np.array(tokens, np.uint32)
                module.arrays["rows"] = self._values((len(tokens), hidden), hidden**-0.5)
            if module.arrays:
                modules[name] = module
        return modules

    def _term(self, adapter: int, weight: float) -> tuple:
        modules = self.adapters[adapter]
        vectors = any(
            {"gain", "bias"} & set(modules[p].arrays) for p in PROJECTIONS if p in modules
        )
        norms = any(norm in modules for norm in NORMS)
        features = vectors | norms << 1 | ("embedding" in modules) << 2 | ("head" in modules) << 3
        rank = max(module.rank for module in modules.values())
        return adapter, rank, features, self.vocabs[adapter], weight

    def _make_step(self) -> None:
        self.row_terms = [s.terms for s in self.scenario.sequences for _ in range(s.rows)]
        segments, self.bands, first_row = [], 0, 0
        terms: list[tuple] = []
        for mix, group in itertools.groupby(self.row_terms):
            rows = len(list(group))
            if mix:
                segments.append((first_row, rows, len(terms), len(mix)))
            for term in itertools.starmap(self._term, mix):
                terms.append(term)
                self.bands += divide_up(rows, TILE_ROWS) * divide_up(term[1], TILE_ROWS)
            first_row += rows

        sequences = []
        output_rows: list[int] = []
        for first, s in zip(self.first_rows, self.scenario.sequences, strict=False):
            sequences.append((first, s.rows, s.position, 0))
            output_rows += range(first + s.rows - s.outputs, first + s.rows)

        # Every other row has a token that an adapter may replace or add.
        vocabs = np.array([self.vocabs[t[0][0]] if t else self.model.vocab for t in self.row_terms])
        tokens = self.random.integers(0, vocabs)
        tokens[::4] = vocabs[::4] - 1
        tokens[2::4] = 64 % self.model.vocab
        self.arrays |= {
            "tokens": tokens.astype(np.uint32),
            "sequences": np.array(sequences, np.uint32),
            "segments": np.array(segments, np.uint32),
            "terms": np.array(terms, TERM),
            "outputs": sampling.greedy_outputs(output_rows, vocabs[output_rows]),
        }

    def history(self, sequence: int) -> np.ndarray:
        """[position][side][kv_head][head_dim], up to the sequence's last row."""
        return self.arrays["history"][self.first_tokens[sequence] : self.first_tokens[sequence + 1]]

    def _make_queries(self) -> np.ndarray:
        """Random queries would hardly notice one token too many or too few among thousands. So
        most heads point at the key of a token just inside or just outside what the row may see.
        """
        m = self.model
        queries = self._values((self.rows, m.heads, m.head_dim), 2)
        heads = np.arange(m.heads)
        for i, s in enumerate(self.scenario.sequences):
            keys = self.history(i)[:, 0]
            own = np.arange(s.position, s.position + s.rows)
            first = np.maximum(own + 1 - m.window, 0) if m.window else np.zeros_like(own)
            for turn, targets in enumerate([own, own + 1, first, first - 1]):
                rows = self.first_rows[i] + np.arange(s.rows)
                row, head = np.nonzero((rows[:, None] + heads) % 5 == turn)
                positions = targets.clip(0, len(keys) - 1)[row]
                queries[rows[row], head] = keys[positions, head // (m.heads // m.kv_heads)]
        return queries.reshape(self.rows, -1)

    def router_logits(self, row: int) -> np.ndarray:
        x = self.arrays["normed"][row].astype(np.float64)
        logits = self.arrays["router"] @ x
        for adapter, weight in self.row_terms[row]:
            if module := self.adapters[adapter].get("router"):
                logits += weight * module.scale * (module.arrays["a"] @ x) @ module.arrays["b"]
        return logits

    def _avoid_router_ties(self) -> None:
        for row in range(self.rows):
            while (
                np.diff(np.sort(self.router_logits(row)))[-self.model.active_experts]
                < ROUTER_MARGIN
            ):
                self.arrays["normed"][row] = self._values((self.model.hidden,), 1)

    def _make_delta_net(self) -> None:
        """Its heads range from those that forget in a few tokens to those that keep hundreds."""
        m = self.model
        self.arrays["conv"] = self._values((m.conv_width, self.matrices["qkv"]["rows"]), 0.5)
        self.arrays["a_log"] = np.linspace(-6, 0, m.heads).astype(np.float16)
        self.arrays["dt_bias"] = self._values((m.heads,), 1)
        self.arrays["delta_norm"] = self._gains(m.head_dim)

    def _make_spans(self) -> None:
        """A span's `from` and `to` are rows of `states`, each of which has the heads' matrices and
        then the convolution's history as [token][channel]. Those not yet written are NaN."""
        m = self.model
        size = m.heads * m.key_dim * m.head_dim + self.arrays["conv"][1:].size
        states: list[np.ndarray] = []
        self.spans: list[tuple[int, int, int, int]] = []
        table = np.zeros((len(self.scenario.sequences), 1 + 4 * MAX_SPANS), np.uint32)
        for i, s in enumerate(self.scenario.sequences):
            source, own = len(states) if s.position else NO_STATE, []
            if s.position:
                states.append(self._values((size,), 0.25))
            for start, end in itertools.pairwise([0, *s.cuts, s.rows]):
                if start or not s.position or not s.in_place:
                    states.append(np.full(size, np.nan))
                own.append((self.first_rows[i] + start, end - start, source, len(states) - 1))
                source = len(states) - 1
            table[i, : 1 + 4 * len(own)] = [len(own), *np.ravel(own)]
            self.spans += own
        self.arrays |= {"spans": table, "states": np.array(states, np.float32)}

    def _make_inputs(self) -> None:
        m = self.model
        self.arrays["history"] = self._values((self.first_tokens[-1], 2, m.kv_heads, m.head_dim), 1)
        if m.fp8_kv:  # each key and value needs a scale of its own
            sizes = self.random.integers(-3, 2, (*self.arrays["history"].shape[:-1], 1))
            self.arrays["history"] *= (2.0**sizes).astype(np.float16)
        self.arrays["queries"] = self._make_queries().astype(np.float32)
        widths = {"residual": m.hidden, "normed": m.hidden, "activated": m.intermediate}
        for name, width in (widths | {"attended": m.heads * m.head_dim}).items():
            self.arrays[name] = self._values((self.rows, width), 1).astype(np.float32)
        if m.key_dim:
            self._make_delta_net()
            self._make_spans()
        if m.experts:
            self._avoid_router_ties()
        if "sample" in self.scenario.kernels:
            self.arrays |= sampling.make_arrays(
                self.random,
                self.arrays["outputs"],
                self.vocab_limit,
                self.scenario.filtered_logprobs,
            )

    def _page_bytes(self) -> int:
        kv = LAYERS * 2 * self.model.kv_heads * self.model.head_dim * self.scenario.page_tokens
        element_bytes = 4 if self.scenario.dtype == "f32" else 2
        item = max(self.model.key_dim * self.model.head_dim, self.model.conv_width * CONV_CHANNELS)
        least = max(max(kv, TILE_ROWS * TILE_COLUMNS) * element_bytes, 4 * item)
        return divide_up(least, 256) * 256

    def write(self, folder: Path, threads: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in self.arrays.items():
            array.tofile(folder / name)
        adapters: list[list[dict]] = []
        for i, modules in enumerate(self.adapters):
            adapters.append([])
            for name, module in modules.items():
                about = {"name": f"{i}.{name}", "module": self.modules[name]}
                adapters[i].append(about | {"rank": module.rank, "scale": module.scale})
                for part, array in module.arrays.items():
                    array.tofile(folder / f"{i}.{name}.{part}")
        settings = vars(self.model) | {
            "quantized": bool(self.model.quant),
            "states": len(self.arrays.get("states", [])),
            "layers": LAYERS,
            "layer": LAYER,
            "threads": threads,
            "weight_dtype": DTYPES.index(self.weight_dtype),
            "page_dtype": DTYPES.index(self.scenario.dtype),
            "page_tokens": self.scenario.page_tokens,
            "page_bytes": self._page_bytes(),
            "first_pool_page": self.scenario.pool_offset_bytes // self._page_bytes(),
            "bands": self.bands,
            "context": max(s.position + s.rows for s in self.scenario.sequences),
            "vocab_limit": self.vocab_limit,
            "norm_epsilon": NORM_EPSILON,
            "matrices": self.matrices,
            "adapters": adapters,
            "kernels": dict.fromkeys(self.scenario.kernels, True),
            "runs": self.scenario.runs,
            "graph_rows": self.scenario.graph_rows,
        }
        (folder / "case.json").write_text(json.dumps(settings))
