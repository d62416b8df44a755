"""One step of a Llama with random weights in PyTorch, built as the peers' servers build it.

The q, k and v GEMMs are one, as are gate and up. The residual, the norm, RoPE, the write to the
cache and SwiGLU are fused. The cache is contiguous, which spares the peer a page table.
Tensors are on PyTorch's default device and of its default type.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from tests.bench.shapes import Shapes

PRODUCTS = (("q", "k", "v"), ("o",), ("gate", "up"), ("down",))
SWIGLU_BLOCK = 1024


@dataclass(frozen=True)
class Batch:
    requests: int
    adapters: int
    rows_each: int
    context: int  # tokens of each request, with its new rows

    @property
    def rows(self) -> int:
        return self.requests * self.rows_each


@dataclass(frozen=True, eq=False)
class Gemm:
    weight: Tensor
    widths: tuple[int, ...]  # the outputs of each projection in it

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


Multiply = Callable[[Gemm, Tensor], Tensor]


def random(deviation: float, *shape: int) -> Tensor:
    return torch.empty(shape).normal_(std=deviation)


def random_layer(shapes: Shapes) -> list[Gemm]:
    gemms = []
    for names in PRODUCTS:
        widths = tuple(shapes.projections[name][0] for name in names)
        gemms.append(Gemm(random(0.02, sum(widths), shapes.projections[names[0]][1]), widths))
    return gemms


@dataclass(frozen=True)
class Attention:
    backend: SDPBackend
    folded: bool  # A KV head's query heads pose as the rows of one head, which suits decode only.

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """q is [request, row, head, element], and the cache [request, KV head, token, element]."""
        requests, rows_each, _, width = q.shape
        with sdpa_kernel(self.backend):
            if self.folded:
                groups = q.view(requests, keys.shape[1], -1, width)
                return scaled_dot_product_attention(groups, keys, values).reshape(requests, -1)
            mixed = scaled_dot_product_attention(
                q.transpose(1, 2), keys, values, is_causal=rows_each > 1, enable_gqa=True
            )
        return mixed.transpose(1, 2).reshape(requests * rows_each, -1)


ATTENTIONS = {
    "cuDNN": Attention(SDPBackend.CUDNN_ATTENTION, False),
    "flash": Attention(SDPBackend.FLASH_ATTENTION, False),
    "cuDNN with folded heads": Attention(SDPBackend.CUDNN_ATTENTION, True),
    "flash with folded heads": Attention(SDPBackend.FLASH_ATTENTION, True),
}


@triton.jit
def _add_and_norm(
    x: tl.tensor, residual: tl.tensor, gain: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr
) -> None:
    """residual += x, and then x = RMSNorm(residual). One program for each row."""
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    total = tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)
    tl.store(residual + at, total)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + EPSILON)
    tl.store(x + at, total * scale * tl.load(gain + columns).to(tl.float32))


def add_and_norm(x: Tensor, residual: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    _add_and_norm[(len(x),)](x, residual, gain, x.shape[1], epsilon, num_warps=8)
    return x


@triton.jit(do_not_specialize=["rows_each", "context"])
def _rotate_and_store(
    qkv: tl.tensor,
    turns: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows_each: tl.tensor,
    context: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """RoPE on q and k, with k and v into the cache. One program for each row and KV head."""
    row, head = tl.program_id(0), tl.program_id(1)
    position = context - rows_each + row % rows_each
    half = tl.arange(0, WIDTH // 2)[None, :]
    cos = tl.load(turns + position * WIDTH + half)
    sin = tl.load(turns + position * WIDTH + WIDTH // 2 + half)
    source = qkv + row * (GROUP + 2) * KV_HEADS * WIDTH
    heads = (head * GROUP + tl.arange(0, GROUP)[:, None]) * WIDTH + half
    key = source + (GROUP * KV_HEADS + head) * WIDTH
    slot = ((row // rows_each * KV_HEADS + head) * context + position) * WIDTH
    whole = tl.arange(0, WIDTH)

    q_low, q_high = tl.load(source + heads), tl.load(source + heads + WIDTH // 2)
    k_low, k_high = tl.load(key + half), tl.load(key + half + WIDTH // 2)
    tl.store(values + slot + whole, tl.load(key + KV_HEADS * WIDTH + whole))
    tl.store(keys + slot + half, k_low * cos - k_high * sin)
    tl.store(keys + slot + half + WIDTH // 2, k_high * cos + k_low * sin)
    target = q + row * GROUP * KV_HEADS * WIDTH + heads
    tl.store(target, q_low * cos - q_high * sin)
    tl.store(target + WIDTH // 2, q_high * cos + q_low * sin)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(1)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = torch.empty(rows, width)
    _swiglu[triton.cdiv(width, SWIGLU_BLOCK), rows](gate_up, out, width, SWIGLU_BLOCK)
    return out


class Model:
    def __init__(self, config_path: Path) -> None:
        config = json.loads(config_path.read_text())
        shapes = Shapes.read(config_path)
        hidden = config["hidden_size"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_width = hidden // self.heads
        self.epsilon = config["rms_norm_eps"]
        self.layers = [random_layer(shapes) for _ in range(shapes.layers)]
        self.embedding = random(1, config["vocab_size"], hidden)
        self.head = random(0.02, config["vocab_size"], hidden)
        self.gain = torch.ones(hidden)
        exponents = torch.arange(0, self.head_width, 2).float() / self.head_width
        positions = torch.arange(config["max_position_embeddings"]).float()
        angles = torch.outer(positions, config["rope_theta"] ** -exponents)
        self.turns = torch.cat((angles.cos(), angles.sin()), dim=1)

    @property
    def gemms(self) -> list[Gemm]:
        return [gemm for layer in self.layers for gemm in layer]


class Step:
    """A batch's tokens and cache."""

    def __init__(self, model: Model, batch: Batch) -> None:
        self.model, self.batch = model, batch
        self.tokens = torch.randint(len(model.embedding), (batch.rows,))
        shape = (2, batch.requests, model.kv_heads, batch.context, model.head_width)
        self.caches = [random(1, *shape) for _ in model.layers]

    def _norm(self, x: Tensor, residual: Tensor) -> Tensor:
        return add_and_norm(x, residual, self.model.gain, self.model.epsilon)

    def _rotate(self, qkv: Tensor, cache: Tensor) -> Tensor:
        model, batch = self.model, self.batch
        q = torch.empty(batch.requests, batch.rows_each, model.heads, model.head_width)
        sizes = (model.heads // model.kv_heads, model.kv_heads, model.head_width)
        _rotate_and_store[batch.rows, model.kv_heads](
            qkv, model.turns, q, *cache, batch.rows_each, batch.context, *sizes, num_warps=1
        )
        return q

    def logits(self, attention: Attention, multiply: Multiply = Gemm.__call__) -> Tensor:
        """Of each request's last row."""
        x = self.model.embedding[self.tokens]
        residual = torch.zeros_like(x)
        for (qkv, o, gate_up, down), cache in zip(self.model.layers, self.caches, strict=True):
            q = self._rotate(multiply(qkv, self._norm(x, residual)), cache)
            x = multiply(o, attention(q, *cache))
            x = multiply(down, swiglu(multiply(gate_up, self._norm(x, residual))))
        last = slice(self.batch.rows_each - 1, None, self.batch.rows_each)
        return linear(
            self._norm(x[last].contiguous(), residual[last].contiguous()), self.model.head
        )
