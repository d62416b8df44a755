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
from tests.twin.scenario import GLUS, NORMS, PROJECTIONS, Adapter, Layer, Model, Scenario, Sequence

DTYPES = ("f32", "f16", "bf16")
NORM_EPSILON = 2.0**-7  # large enough to show
GLU_LIMIT, GLU_SLOPE = 1.5, 1.702  # a limit that many values reach
LARGEST_WRITTEN_TABLE = 1 << 25  # a larger one is seeded on the device, like the projections

# Rounding a router's logits moves them by less than this, so all back ends choose the same experts.
ROUTER_MARGIN = 1 / 16

# As in kernels/layout.h.
SITES = (*PROJECTIONS, "attention_norm", "mlp_norm", "q_norm", "k_norm")
MLP = ("gate", "up", "down")
EXTRA_SITES = (
    *("attention_output_norm", "mlp_output_norm", "z", "b", "a", "conv", "a_log", "dt_bias"),
    *("delta_norm", "shared_gate", "sinks", "layer_scale", "router_norm", "expert_scales"),
    *("experts_norm", "experts_output_norm", "shared_output_norm", "inputs_table"),
    *("inputs_projection", "inputs_norm", "input_gate", "input_output", "input_output_norm"),
)
UNQUANTIZED = ("table", "router", "shared_gate", "ba", "inputs_table")
TILE_ROWS, TILE_COLUMNS = 16, 64
OUTPUT_SCORES = 1
NO_STATE, MAX_SPANS, CONV_CHANNELS = 2**32 - 1, 5, 128
TERM = np.dtype(
    [("adapter", "u4"), ("rank", "u4"), ("features", "u4"), ("vocab", "u4"), ("weight", "f4")]
)


def divide_up(value: int, unit: int) -> int:
    return -(-value // unit)


def absent_sites(m: Model) -> set[str]:
    borrows = m.lender >= 0
    has = {
        "gate up down": m.shared or not m.experts,
        "k": not borrows,
        "v": not borrows and not m.keys_as_values,
        "q_norm": m.qk_norm,
        "k_norm": m.qk_norm and not borrows,
        "attention_output_norm mlp_output_norm": m.output_norms,
        "z b a delta_norm": m.key_dim,
        "shared_gate": m.shared and not m.normed_experts,
        "router_norm experts_norm experts_output_norm shared_output_norm": m.normed_experts,
        "inputs_projection inputs_norm input_gate input_output input_output_norm": m.input_width,
        "conv a_log dt_bias sinks layer_scale expert_scales inputs_table": False,  # to adapters
    }
    return {site for sites, present in has.items() if not present for site in sites.split()}


def module_numbers(model: Model) -> dict[str, int]:
    """Of the modules that adapters can touch, in the last layer and outside the layers."""
    experts = [f"{expert}.{site}" for expert in range(model.experts) for site in MLP]
    numbers, end = {"embedding": 0, "final_norm": 1, "head": 2}, 3
    for sites in (SITES, ["router", *experts] if experts else [], EXTRA_SITES):
        end += len(cache_needs(model)) * len(sites)
        numbers |= {name: end - len(sites) + i for i, name in enumerate(sites)}
    absent = absent_sites(model)
    return {name: number for name, number in numbers.items() if name not in absent}


def cache_needs(m: Model) -> list[Layer]:
    """The kernels run on the last layer. The others' caches are NaN, unless it borrows one."""
    plain = Layer(m.kv_heads, m.head_dim)
    own = Layer(0, 0) if m.key_dim else Layer(m.kv_heads, m.head_dim, m.window if m.earlier else 0)
    return [*(m.earlier or [plain]), own]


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
        outputs |= {"shared_gate": 1, "inputs_norm": m.input_width, "input_gate": m.input_width}
        outputs["inputs_projection"] = m.input_width * len(cache_needs(m))
        if m.key_dim:
            outputs |= {"q": m.kv_heads * m.key_dim, "k": m.kv_heads * m.key_dim, "v": query}
        inputs = {"o": query, "down": inner, "embedding": vocab, "input_output": m.input_width}
        return outputs.get(module, m.hidden), inputs.get(module, m.hidden)

    def stack(self, matrix: str) -> list[str]:
        """The modules whose rows make a matrix."""
        expert, dot, name = matrix.rpartition(".")
        if name == "qkv":
            return [module for module in "qkv" if module in self.modules]
        parts = {"table": ["head"], "gate_up": ["gate", "up"], "ba": ["b", "a"]}.get(name, [name])
        return [expert + dot + part for part in parts]

    def _make_matrix(self, name: str, rows: int, columns: int, spread: float) -> None:
        m = self.model
        scale = float(np.float32(3**0.5 * spread))
        about = {"rows": rows, "columns": columns, "seed": len(self.matrices), "scale": scale}
        if m.quant and name not in UNQUANTIZED and ("." in name or not m.only_experts_quantized):
            about |= {"kind": quant.KINDS.index(m.quant), "group": m.group}
            about["scale"] = quant.unit_scale(m.quant, columns)
            if m.permuted:
                self.arrays[f"{name}.order"] = self.random.permutation(columns).astype("u4")
        self.matrices[name] = about
        if name in m.biases or ("." in name and "experts" in m.biases):
            self.arrays[f"{name}.bias"] = self._values((rows,), 0.5)

    def _make_ropes(self) -> None:
        """A table that the layer doesn't use differs in every way, but for longrope's size."""
        m = self.model
        own = m.rope_pairs or m.head_dim // 2
        has_two = m.rope == 1 or m.short_context or m.earlier
        self.rope_scales = []
        for table, base in enumerate([10000.0, 700.0][: 1 + bool(has_two)]):
            is_own = table == max(m.rope, 0)
            pairs = own if is_own or m.short_context else m.head_dim // 4
            frequencies = base ** -(np.arange(pairs) / pairs)
            self.arrays[f"rope_frequencies.{table}"] = frequencies.astype(np.float32)
            self.rope_scales.append(m.rope_scale * (1 if is_own else 1.375))

    def _make_base(self) -> None:
        m = self.model
        mlps = [f"{expert}." for expert in range(m.experts)] + [""]
        first, *rest = [mlp + matrix for mlp in mlps for matrix in ("gate_up", "down")]
        names = ["table", "qkv", first, "o", *rest]
        names += ["shared_gate", "z", "ba", "router", "inputs_projection", "input_gate"]
        self.matrices: dict[str, dict] = {}
        for name in [*names, "input_output"]:
            modules = self.stack(name)
            if modules[0] in self.modules:
                rows = sum(self.sizes(module, m.vocab)[0] for module in modules)
                columns = self.sizes(modules[0], m.vocab)[1]
                self._make_matrix(name, rows, columns, columns**-0.5)
        if m.input_width:  # The table lacks the last tokens.
            columns = self.matrices["inputs_projection"]["rows"]
            self._make_matrix("inputs_table", m.vocab - 3, columns, m.input_width**-0.5)
        if m.experts:
            self.arrays["router"] = self._values((m.experts, m.hidden), self._spread("router"))
        if m.vocab * m.hidden <= LARGEST_WRITTEN_TABLE:
            self.arrays["table"] = self._values((m.vocab, m.hidden), m.hidden**-0.5)
        for norm in NORMS:
            if norm in self.modules:
                self.arrays[norm] = self._gains(self.sizes(norm, 0)[0])
        if m.sinks:  # from far below a row's largest score to above it
            self.arrays["sinks"] = self._values((m.heads,), 2) + np.float16(4)
        if m.layer_scale != 1:
            self.arrays["layer_scale"] = np.array([m.layer_scale], np.float16)
        if m.normed_experts:
            self.arrays["expert_scales"] = self._gains(m.experts)
        self._make_ropes()

    def _spread(self, module: str) -> float:
        """Of weights that bring the module's input to about 1."""
        is_small = module == "embedding" or (module == "router" and self.model.normed_experts)
        return 1 if is_small else self.sizes(module, 0)[1] ** -0.5

    def _make_adapter(self, adapter: Adapter) -> dict[str, Module]:
        hidden, vocab = self.model.hidden, self.model.vocab + adapter.added_tokens
        tokens = [*adapter.replaced_tokens, *range(self.model.vocab, vocab)]
        modules = {}
        for name in self.modules:
            outputs, inputs = self.sizes(name, vocab)
            size = hidden**-0.5 if name == "embedding" else 1.0  # of the base's output
            module = Module(
                adapter.ranks.get(name) or adapter.ranks.get(name.rpartition(".")[2], 0)
            )
            if module.rank:
                module.scale = int(self.random.integers(10, 15)) / 8
                module.arrays["a"] = self._values((module.rank, inputs), self._spread(name))
                module.arrays["b"] = self._values(
                    (module.rank, outputs), 0.5 * size * module.rank**-0.5
                )
            if {name, "*." + name.partition(".")[2]} & set(adapter.gains):
                module.arrays["gain"] = self._gains(outputs).astype(np.float32)
            if {name, "*." + name.partition(".")[2]} & set(adapter.biases):
                module.arrays["bias"] = self._values((outputs,), size / 2).astype(np.float32)
            if tokens and name in ("embedding", "head"):
                module.arrays["row_tokens"] = np.array(tokens, np.uint32)
                module.arrays["rows"] = self._values((len(tokens), hidden), hidden**-0.5)
            if module.arrays:
                modules[name] = module
        return modules

    def _term(self, adapter: int, weight: float) -> tuple:
        modules = self.adapters[adapter]
        linear = [m for name, m in modules.items() if name not in (*NORMS, "embedding", "head")]
        vectors = any({"gain", "bias"} & set(module.arrays) for module in linear)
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

        sequences, readings = [], []
        output_rows: list[int] = []
        for first, s in zip(self.first_rows, self.scenario.sequences, strict=False):
            sequences.append((first, s.rows, s.position, 0))
            if s.gives_scores:
                readings.append((OUTPUT_SCORES, len(output_rows), 1, 0, 0))
            output_rows += range(first + s.rows - s.outputs, first + s.rows)

        # Every other row has a token that an adapter may replace or add.
        vocabs = np.array([self.vocabs[t[0][0]] if t else self.model.vocab for t in self.row_terms])
        tokens = self.random.integers(0, vocabs)
        tokens[::4] = vocabs[::4] - 1
        tokens[2::4] = 64 % self.model.vocab
        self.arrays |= {
            "tokens": tokens.astype(np.uint32),
            "sequences": np.array(sequences, np.uint32),
            "is_long": np.array([self.is_long(s) for s in self.scenario.sequences], np.uint8),
            "readings": np.array(readings, np.uint32),
            "segments": np.array(segments, np.uint32),
            "terms": np.array(terms, TERM),
            "outputs": sampling.greedy_outputs(output_rows, vocabs[output_rows]),
        }

    def is_long(self, s: Sequence) -> bool:
        return 0 < self.model.short_context < s.position + s.rows + s.unread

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
        if m.score_scale:  # keeps the scores about as large as with the usual one
            queries *= 2.0 ** -round(np.log2(m.score_scale * m.head_dim**0.5))
        return queries.reshape(self.rows, -1)

    def norm_weight(self, row: int, name: str) -> np.ndarray:
        own = [self.adapters[i][name] for i, _ in self.row_terms[row] if name in self.adapters[i]]
        return own[0].arrays["gain"] if own else self.arrays[name]

    def router_logits(self, row: int) -> np.ndarray:
        x = self.arrays["normed"][row].astype(np.float64)
        if self.model.normed_experts:
            x = self.arrays["residual"][row].astype(np.float64)
            x /= np.sqrt((np.mean(x * x) + NORM_EPSILON) * len(x))
            x *= self.norm_weight(row, "router_norm")
        logits = self.arrays["router"] @ x
        for adapter, weight in self.row_terms[row]:
            if module := self.adapters[adapter].get("router"):
                parts = module.arrays
                if module.rank:
                    logits += weight * module.scale * (parts["a"] @ x) @ parts["b"]
                logits = logits * parts.get("gain", 1) + weight * parts.get("bias", 0)
        return logits + self.arrays.get("router.bias", 0)

    def _avoid_router_ties(self) -> None:
        m = self.model
        inputs = self.arrays["residual" if m.normed_experts else "normed"]
        for row in range(self.rows if m.active_experts < m.experts else 0):
            while np.diff(np.sort(self.router_logits(row)))[-m.active_experts] < ROUTER_MARGIN:
                inputs[row] = self._values((m.hidden,), 1)

    def _make_delta_net(self) -> None:
        """Its heads range from those that forget in a few tokens to those that keep hundreds.

        A head's norm magnifies any rounding where its sum cancels, and one large channel would do
        so for its values. Large taps keep q . k away from 0, and z's bias evens out the gates.
        """
        m = self.model
        self.arrays["z.bias"] = self._values((m.heads * m.head_dim,), 0.5) + np.float16(2)
        sizes = np.repeat([1.5, 1], [2 * m.kv_heads * m.key_dim, m.heads * m.head_dim])
        signs = self.random.choice([-1, 1], (m.conv_width, len(sizes)))
        taps = signs * sizes * self._gains(signs.size).reshape(signs.shape)
        self.arrays["conv"] = taps.astype(np.float16)
        self.arrays["a_log"] = np.linspace(-6, 0, m.heads).astype(np.float16)
        self.arrays["dt_bias"] = self._values((m.heads,), 1)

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

    def _shorten_key_scales(self) -> None:
        """For a prompt, a GPU rounds code times scale to 16 bits, as plain KV is rounded. So that
        both sides see the same keys there, their scales get four bits, and the product is exact."""
        for i, s in enumerate(self.scenario.sequences):
            if s.rows > 1:
                keys = self.arrays["history"][self.first_tokens[i] : self.first_tokens[i + 1], 0]
                at = abs(keys).argmax(axis=-1, keepdims=True)
                largest = np.take_along_axis(keys, at, -1).astype(np.float64)
                fraction, exponent = np.frexp(abs(largest) / 448)
                scale = np.ldexp(np.ceil(16 * fraction) / 16, exponent)
                np.put_along_axis(keys, at, np.copysign(448 * scale, largest), -1)

    def _make_inputs(self) -> None:
        m = self.model
        self.arrays["history"] = self._values((self.first_tokens[-1], 2, m.kv_heads, m.head_dim), 1)
        if m.fp8_kv:  # each key and value needs a scale of its own
            sizes = self.random.integers(-3, 2, (*self.arrays["history"].shape[:-1], 1))
            self.arrays["history"] *= (2.0**sizes).astype(np.float16)
            self._shorten_key_scales()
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
                self.scenario.first_variation,
            )

    def _page_bytes(self) -> int:
        largest = max(2 * need.kv_heads * need.head_dim for need in cache_needs(self.model))
        kv = self.scenario.page_layers * largest * self.scenario.page_tokens
        element_bytes = 4 if self.scenario.dtype == "f32" else 2
        item = max(self.model.key_dim * self.model.head_dim, self.model.conv_width * CONV_CHANNELS)
        least = max(max(kv, TILE_ROWS * TILE_COLUMNS) * element_bytes, 4 * item)
        return divide_up(least, 256) * 256

    def _device_sizes(self) -> dict:
        """The shape and the widest rows, as the daemon finds them from all layers."""
        m, needs = self.model, cache_needs(self.model)
        shape = {"heads": m.heads, "intermediate": max(m.intermediate, m.other_intermediate)}
        shape["kv_heads"] = max(m.kv_heads, *(need.kv_heads for need in needs))
        shape["head_dim"] = max(m.head_dim, *(need.head_dim for need in needs))
        widest = {
            "attended": m.heads * m.head_dim if m.key_dim else 0,
            "activated": max(m.shared, m.input_width, 0 if m.experts else shape["intermediate"]),
            "projected": max(a["rows"] for name, a in self.matrices.items() if "table" not in name),
            "layer_inputs": m.input_width * len(needs),
        }
        layers = {"layer": len(needs) - 1, "cache_needs": [vars(need) for need in needs]}
        return {"shape": shape, "widest": widest} | layers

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
        settings = vars(self.model) | self._device_sizes()
        settings |= {
            "earlier": None,
            "glu": GLUS.index(self.model.glu),
            "glu_limit": GLU_LIMIT,
            "glu_slope": GLU_SLOPE,
            "rope_scales": self.rope_scales,
            "quantized": bool(self.model.quant),
            "states": len(self.arrays.get("states", [])),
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
