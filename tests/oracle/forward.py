"""The tiny llama3 with a plain adapter, in numpy and float64.

For tests with more adapters or tokens than there are recorded answers. A test holds it to the
recorded ones.
"""

from functools import cache

import numpy as np

from tests.oracle.families import CHECKPOINTS
from tests.oracle.tensors import Tensors, as_stored
from tests.oracle.tiny import Lora, adapter_tensors, base_tensors

FAMILY = "llama3"
_MODEL = CHECKPOINTS[FAMILY]
_NORM_EPSILON = 1e-6  # The default of transformers.


@cache
def _base() -> Tensors:
    return {name: as_stored(values, _MODEL.dtype) for name, values in base_tensors(FAMILY).items()}


def _norm(x: np.ndarray, module: str) -> np.ndarray:
    size = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + _NORM_EPSILON)
    return x / size * _base()[f"{module}.weight"]


def _turn(heads: np.ndarray) -> np.ndarray:
    """Rotary positions, for [heads, tokens, width]."""
    _, tokens, width = heads.shape
    frequencies = _MODEL.config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    first, second = np.split(heads, 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * np.outer(np.arange(tokens), frequencies))
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


class Forward:
    """The model with `tiny.adapter(seed, lora=lora)`, or without a seed the base."""

    def __init__(self, seed: str | None, lora: Lora) -> None:
        tensors = {} if seed is None else adapter_tensors(FAMILY, seed, lora)
        self._factors = {name: as_stored(values, lora.dtype) for name, values in tensors.items()}
        self._scale = lora.scale

    def _project(self, x: np.ndarray, module: str) -> np.ndarray:
        y = x @ _base()[f"{module}.weight"].T
        a, b = (self._factors.get(f"base_model.model.{module}.lora_{f}.weight") for f in "AB")
        return y if a is None or b is None else y + self._scale * (x @ a.T) @ b.T

    def _attend(self, x: np.ndarray, module: str) -> np.ndarray:
        tokens, width = len(x), _MODEL.head_dim
        q, k, v = (
            self._project(x, f"{module}.{name}_proj").reshape(tokens, -1, width).swapaxes(0, 1)
            for name in "qkv"
        )
        k, v = (np.repeat(heads, len(q) // len(heads), axis=0) for heads in (k, v))
        scores = _turn(q) @ _turn(k).swapaxes(1, 2) / width**0.5
        shares = np.exp(_log_softmax(np.where(np.tri(tokens), scores, -np.inf)))
        return self._project((shares @ v).swapaxes(0, 1).reshape(tokens, -1), f"{module}.o_proj")

    def _feed_forward(self, x: np.ndarray, module: str) -> np.ndarray:
        gate, up = (self._project(x, f"{module}.{name}_proj") for name in ("gate", "up"))
        return self._project(gate / (1 + np.exp(-gate)) * up, f"{module}.down_proj")

    def logits(self, tokens: list[int]) -> np.ndarray:
        """A row for each token, which scores the one after it."""
        x = _base()["model.embed_tokens.weight"][tokens]
        for layer in (f"model.layers.{i}" for i in range(_MODEL.layers)):
            x = x + self._attend(_norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            x = x + self._feed_forward(
                _norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"
            )
        return self._project(_norm(x, "model.norm"), "lm_head")

    def case(self, prompt: list[int], new_tokens: int) -> dict[str, list]:
        """The greedy continuation, in the form of a recorded case."""
        path: list[int] = []
        top_logprobs = []
        for _ in range(new_tokens):
            logprobs = _log_softmax(self.logits(prompt + path)[-1])
            path.append(int(logprobs.argmax()))
            top_logprobs.append([float(logprobs.max())])
        return {
            "prompt": prompt,
            "top_tokens": [[token] for token in path],
            "top_logprobs": top_logprobs,
        }
