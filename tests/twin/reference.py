"""The formulas of kernels/kernels.h and kernels/layout.h in float64, with no tiles or pages."""

import numpy as np

from tests.twin import quant
from tests.twin.case import GLU_LIMIT, GLU_SLOPE, NO_STATE, NORM_EPSILON, Case, Module
from tests.twin.sampling import random_signed


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    bits = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8}[dtype]
    if dtype == "f16":  # the only one whose subnormals these values reach
        return values.astype(np.float16).astype(np.float64)
    fractions, exponents = np.frexp(values.astype(np.float64))
    return np.ldexp(np.round(fractions * 2.0**bits), exponents - bits)


def kept_in_fp8(heads: np.ndarray) -> np.ndarray:
    """What keys or values stand for after kernels/fp8_kv.h. The division is in f32, since its last
    bit decides ties."""
    heads = heads.astype(np.float32)
    scales = abs(heads).max(axis=-1, keepdims=True) / np.float32(448)
    return quant.nearest_e4m3(heads / scales) * rounded(scales, "bf16")


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def unit_size(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + NORM_EPSILON)


class Reference:
    """With a 16-bit `dtype`, it rounds wherever a GPU stores a value."""

    def __init__(self, case: Case, dtype: str = "f64") -> None:
        self.case, self.model, self.dtype = case, case.model, dtype

    def _stored(self, values: np.ndarray) -> np.ndarray:
        return rounded(values, self.dtype)

    def _array(self, name: str) -> np.ndarray:
        return self.case.arrays[name].astype(np.float64)

    def _matrix(self, name: str) -> np.ndarray:
        if name in self.case.arrays:
            return self._array(name)
        about = self.case.matrices[name]
        if "kind" in about:
            return self._stored(quant.decoded(about, self.case.arrays.get(f"{name}.order")))
        signed = random_signed(about["seed"], np.arange(about["rows"] * about["columns"]))
        values = rounded(signed * about["scale"], "f32").reshape(int(about["rows"]), -1)
        return rounded(values, self.case.weight_dtype)

    def _modules(self, row: int, name: str) -> list[tuple[Module, float]]:
        adapters = [(self.case.adapters[i], weight) for i, weight in self.case.row_terms[row]]
        return [(adapter[name], weight) for adapter, weight in adapters if name in adapter]

    def _adapt(self, row: int, name: str, x: np.ndarray, y: np.ndarray) -> None:
        """Turns y from W x into the adapted output."""
        for module, weight in self._modules(row, name):
            parts = module.arrays
            if module.rank:
                low = self._stored(weight * module.scale * (parts["a"] @ x[: parts["a"].shape[1]]))
                y[: parts["b"].shape[1]] += low @ parts["b"]
            if "gain" in parts:
                y[: len(parts["gain"])] *= parts["gain"]
            if "bias" in parts:
                y[: len(parts["bias"])] += weight * parts["bias"]

    def _project(self, matrix: str, x: np.ndarray | None = None) -> list[np.ndarray]:
        """The output of each of its modules. The input is the normed rows, unless given."""
        x, modules = self._array("normed") if x is None else x, self.case.stack(matrix)
        is_dense = "." not in matrix and "kind" in self.case.matrices[matrix]
        in_fp8 = self.model.fp8_activations and is_dense
        y = self._stored((quant.rounded_to_fp8(x) if in_fp8 else x) @ self._matrix(matrix).T)
        widths = [self.case.sizes(module, 0)[0] for module in modules]
        parts = np.split(y, np.cumsum(widths)[:-1], axis=1)
        for name, part in zip(modules, parts, strict=True):
            for row in range(len(x)):
                self._adapt(row, name, x[row], part[row])
        y += self.case.arrays.get(f"{matrix}.bias", 0)
        return parts

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        y = unit_size(x)
        for row in range(len(x)):
            y[row] *= self.case.norm_weight(row, name)
        return y

    def _table(self, row: int, name: str, base: np.ndarray) -> np.ndarray:
        table = np.zeros((self.case.vocab_limit, self.model.hidden))
        table[: len(base)] = base
        for module, _ in self._modules(row, name):
            if "rows" in module.arrays:
                table[module.arrays["row_tokens"]] = module.arrays["rows"]
        return table

    def _stream(self, residual: np.ndarray, norm: str) -> dict[str, np.ndarray]:
        return {"residual": residual, "normed": self._norm(norm, self._stored(residual))}

    def _end(self, block: str, y: np.ndarray) -> dict[str, np.ndarray]:
        m = self.model
        if f"{block}_output_norm" in self.case.arrays:
            y = self._norm(f"{block}_output_norm", y)
        residual = m.layer_scale * (self._array("residual") + m.residual_factor * y)
        return self._stream(residual, "mlp_norm" if block == "attention" else "final_norm")

    def _positions(self) -> np.ndarray:
        return np.hstack([s.position + np.arange(s.rows) for s in self.case.scenario.sequences])

    def _turn(self, name: str, heads: np.ndarray) -> np.ndarray:
        m, case = self.model, self.case
        heads = heads.reshape(len(heads), -1, m.head_dim)
        if m.qk_norm:
            heads = self._norm(name, heads)
        if m.rope < 0:
            return heads.reshape(len(heads), -1)
        tables = [case.is_long(s) or m.rope for s in case.scenario.sequences for _ in range(s.rows)]
        frequencies = np.array([case.arrays[f"rope_frequencies.{table:d}"] for table in tables])
        angles = self._positions().astype(np.float32)[:, None] * frequencies
        first, second, rest = np.split(heads, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
        turned = (first + 1j * second) * np.exp(1j * angles.astype(np.float64))[:, None]
        turned *= np.array([case.rope_scales[table] for table in tables])[:, None, None]
        heads = np.concatenate([turned.real, turned.imag, rest], axis=-1)
        return heads.reshape(len(heads), -1)

    def embed(self) -> dict[str, np.ndarray]:
        base, rows = self._matrix("table"), []
        for row, token in enumerate(self.case.arrays["tokens"]):
            rows.append(self._table(row, "embedding", base)[token].copy())
            self._adapt(row, "embedding", np.eye(1, self.case.vocab_limit, int(token))[0], rows[-1])
        return self._stream(np.array(rows) * self.model.embedding_factor, "attention_norm")

    def qkv(self) -> dict[str, np.ndarray]:
        m, (q, *kv), found = self.model, self._project("qkv"), {}
        if m.gated:
            q, found["attended"] = np.split(q.reshape(len(q), m.heads, -1), 2, axis=-1)
        found["queries"] = self._turn("q_norm", q)
        if m.growth_span:
            growth = 1 + m.growth_beta * np.log1p(self._positions() // m.growth_span)
            found["queries"] = found["queries"] * growth[:, None]
        if kv:
            v = kv[-1].reshape(len(q), m.kv_heads, -1)
            v = unit_size(v) if m.norms_values else v
            found["kv"] = np.hstack([self._turn("k_norm", kv[0]), v.reshape(len(q), -1)])
        return found

    def attend(self) -> dict[str, np.ndarray]:
        m, rows = self.model, []
        scale = m.score_scale or m.head_dim**-0.5
        sinks = self._array("sinks").reshape(m.kv_heads, -1, 1) if m.sinks else -np.inf
        queries = iter(self._array("queries").reshape(self.case.rows, m.kv_heads, -1, m.head_dim))
        for i, s in enumerate(self.case.scenario.sequences):
            history = kept_in_fp8(self.case.history(i)) if m.fp8_kv else self.case.history(i)
            keys, values = history.astype(np.float64).transpose(1, 2, 0, 3)
            for end in range(s.position + 1, s.position + s.rows + 1):
                seen = slice(max(end - m.window, 0) if m.window else 0, end)
                scores = next(queries) @ keys[:, seen].transpose(0, 2, 1) * scale
                largest = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
                weights = np.exp(scores - largest)
                total = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - largest)
                rows.append(self._stored(weights) @ values[:, seen] / total)
        gates = sigmoid(self._array("attended")) if m.gated else 1
        return {"attended": np.reshape(rows, (len(rows), -1)) * gates}

    def _delta_rule(self, matrices: np.ndarray, mixed: np.ndarray, ba: np.ndarray) -> np.ndarray:
        """Moves the heads' matrices on by one token, and returns their outputs."""
        m = self.model
        keys = mixed[: 2 * m.kv_heads * m.key_dim].reshape(2, m.kv_heads, m.key_dim)
        v = mixed[keys.size :].reshape(m.heads, m.head_dim)
        keys = keys / np.sqrt(np.sum(keys * keys, axis=-1, keepdims=True) + 1e-6)
        q, k = np.repeat(keys, m.heads // m.kv_heads, axis=1)
        b, a = np.split(ba, 2)
        rate = np.exp(self._array("a_log")) * np.logaddexp(0, a + self._array("dt_bias"))
        matrices *= np.exp(-rate)[:, None, None]
        change = sigmoid(b)[:, None] * (v - np.einsum("hkv,hk->hv", matrices, k))
        matrices += k[:, :, None] * change[:, None, :]
        return np.einsum("hkv,hk->hv", matrices, q / m.key_dim**0.5)

    def delta(self) -> dict[str, np.ndarray]:
        m, states, taps = self.model, self._array("states"), self._array("conv")
        qkv, z, ba = (np.hstack(self._project(name)) for name in ("qkv", "z", "ba"))
        outputs = []
        for first, rows, source, target in self.case.spans:
            states[target] = 0 if source == NO_STATE else states[source]
            matrices, history = np.split(states[target], [m.heads * m.key_dim * m.head_dim])
            for row in range(first, first + rows):
                recent = np.vstack([history.reshape(-1, taps.shape[1]), qkv[row]])
                history[:] = recent[1:].ravel()
                mixed = np.sum(recent * taps, axis=0)
                heads = matrices.reshape(m.heads, m.key_dim, m.head_dim)
                outputs.append(self._delta_rule(heads, mixed * sigmoid(mixed), ba[row]))
        normed = self._norm("delta_norm", np.array(outputs)).reshape(z.shape)
        return {"attended": normed * z * sigmoid(z), "states": states}

    def o(self) -> dict[str, np.ndarray]:
        return self._end("attention", *self._project("o", self._array("attended")))

    def swiglu(self, mlp: str = "", x: np.ndarray | None = None) -> dict[str, np.ndarray]:
        gate, up = self._project(f"{mlp}gate_up", x)
        if self.model.glu == "clamped":
            gate, up = np.minimum(gate, GLU_LIMIT), up.clip(-GLU_LIMIT, GLU_LIMIT)
            return {"activated": gate * sigmoid(GLU_SLOPE * gate) * (up + 1)}
        activated = gelu_tanh(gate) if self.model.glu == "gelu" else gate * sigmoid(gate)
        return {"activated": activated * up}

    def down(self) -> dict[str, np.ndarray]:
        return self._end("mlp", *self._project("down", self._array("activated")))

    def _mlp(self, mlp: str, x: np.ndarray | None = None) -> np.ndarray:
        return self._project(f"{mlp}down", self._stored(self.swiglu(mlp, x)["activated"]))[0]

    def mixture(self) -> dict[str, np.ndarray]:
        m, x, y = self.model, self._array("normed"), np.zeros((self.case.rows, self.model.hidden))
        logits = self._stored(np.array([self.case.router_logits(i) for i in range(len(x))]))
        least = np.sort(logits)[:, -m.active_experts, None]
        shares = np.exp(logits) * (logits >= least)
        shares /= shares.sum(axis=1, keepdims=True)
        if m.normed_experts:
            shares *= self._array("expert_scales")
            x = self._stored(self._norm("experts_norm", self._array("residual")))
        for expert in np.flatnonzero(shares.any(axis=0)):
            y += shares[:, expert, None] * self._stored(self._mlp(f"{expert}.", x))
        if m.normed_experts:
            y = self._norm("experts_output_norm", y)
            y += self._norm("shared_output_norm", self._mlp(""))
        elif m.shared:
            y += sigmoid(*self._project("shared_gate")) * self._mlp("")
        return self._end("mlp", y)

    def inputs(self) -> dict[str, np.ndarray]:
        """Only the last layer's part of them shows."""
        m, residual, width = self.model, self._array("residual"), self.model.input_width
        table = np.zeros((self.case.vocab_limit, width))
        table[: self.case.matrices["inputs_table"]["rows"]] = self._matrix("inputs_table")[
            :, -width:
        ]
        (projected,) = self._project("inputs_projection", residual)
        normed = self._norm("inputs_norm", projected[:, -width:] / m.hidden**0.5)
        own = self._stored((table[self.case.arrays["tokens"]] * width**0.5 + normed) / 2**0.5)
        gated = self._stored(gelu_tanh(*self._project("input_gate", residual)) * own)
        return self._end("input", *self._project("input_output", gated))

    def kept_inputs(self) -> dict[str, np.ndarray]:
        return self.logits(self._stored(self.inputs()["normed"]))

    def logits(self, normed: np.ndarray | None = None) -> dict[str, np.ndarray]:
        m, base, rows = self.model, self._matrix("table"), []
        normed = self._array("normed") if normed is None else normed
        for row in self.case.arrays["outputs"]["row"]:
            rows.append(self._table(row, "head", base) @ normed[row])
            self._adapt(row, "head", normed[row], rows[-1])
        logits = np.array(rows) * m.logit_factor
        logits = m.logit_cap * np.tanh(logits / m.logit_cap) if m.logit_cap else logits
        for _, output, *_ in self.case.arrays["readings"]:
            logits[output] = rows[output]
        return {"logits": logits}

    def outputs(self) -> dict[str, np.ndarray]:
        """Named as the driver names them. Sampling has its own definition."""
        return {
            f"{kernel}.{name}": self._stored(values).ravel()
            for kernel in self.case.scenario.kernels
            if kernel != "sample"
            for name, values in getattr(self, kernel)().items()
        }
