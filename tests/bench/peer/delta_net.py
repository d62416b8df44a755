"""A decode step of Qwen3.5 in PyTorch, with flash-linear-attention's kernels and no adapter.

    python -m tests.bench.peer.delta_net CONFIG.json FILE REQUESTS...

It needs PyTorch, Triton and fla-core, and writes each batch's context and milliseconds to the file.
A layer's input projections are one GEMM, states change in place, and KV is contiguous.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d_update
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from tests.bench.peer.model import ATTENTIONS, Attention, Batch, add_and_norm, random, swiglu
from tests.bench.peer.run import attempt, mean_context, step_ms

EPSILON = 1e-6
CONV_WIDTH = 4
Config = dict[str, Any]


class DeltaNet:
    def __init__(self, config: Config) -> None:
        self.heads, self.width = config["linear_num_value_heads"], config["linear_value_head_dim"]
        self.key_width = config["linear_key_head_dim"]
        keys, values = config["linear_num_key_heads"] * self.key_width, self.heads * self.width
        self.channels = (keys, keys, values)
        self.outputs = (sum(self.channels), values, self.heads, self.heads)
        self.inward = random(0.02, sum(self.outputs), config["hidden_size"])
        self.outward = random(0.02, config["hidden_size"], values)
        self.taps = random(0.5, sum(self.channels), CONV_WIDTH)
        self.decay = torch.ones(self.heads, dtype=torch.float32)
        self.gain = torch.ones(self.width)

    def new_cache(self, batch: Batch) -> tuple[Tensor, Tensor]:
        matrices = random(0.01, batch.requests, self.heads, self.key_width, self.width).float()
        return random(1, batch.requests, sum(self.channels), CONV_WIDTH), matrices

    def __call__(self, x: Tensor, cache: tuple[Tensor, Tensor], _: Attention) -> Tensor:
        def by_head(values: Tensor, *width: int) -> Tensor:
            return values.contiguous().view(len(x), 1, -1, *width)

        qkv, z, b, a = linear(x, self.inward).split(self.outputs, 1)
        qkv = causal_conv1d_update(qkv, cache[0], weight=self.taps, activation="silu")[0]
        q, k, v = qkv.split(self.channels, 1)
        mixed = fused_recurrent_gated_delta_rule_fwd(
            *(by_head(q, self.key_width), by_head(k, self.key_width), by_head(v, self.width)),
            g=by_head(a),
            beta=by_head(b),
            A_log=self.decay,
            dt_bias=self.decay,
            scale=self.key_width**-0.5,
            initial_state=cache[1],
            output_final_state=True,
            inplace_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )[0]
        gated = rms_norm_gated(mixed, by_head(z, self.width), self.gain, None, eps=EPSILON)
        return linear(gated.view(len(x), -1), self.outward)


class GatedAttention:
    """The rows of its GEMM go q, k, v, gates, so that q and k are normed and turned together."""

    def __init__(self, config: Config) -> None:
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.width, hidden = config["head_dim"], config["hidden_size"]
        self.inward = random(0.02, 2 * (self.heads + self.kv_heads) * self.width, hidden)
        self.outward = random(0.02, hidden, self.heads * self.width)
        self.gain = torch.ones(self.width)
        pairs = int(self.width * config["rope_parameters"]["partial_rotary_factor"]) // 2
        angles = random(1, pairs)
        self.cos, self.sin = angles.cos(), torch.stack((-angles.sin(), angles.sin()))

    def new_cache(self, batch: Batch) -> tuple[Tensor, Tensor]:
        shape = (batch.requests, self.kv_heads, batch.context, self.width)
        return random(1, *shape), random(1, *shape)

    def __call__(self, x: Tensor, cache: tuple[Tensor, Tensor], attention: Attention) -> Tensor:
        heads = linear(x, self.inward).view(len(x), -1, self.width)
        qk, v, gates = heads.split((self.heads + self.kv_heads, self.kv_heads, self.heads), 1)
        qk = rms_norm(qk, (self.width,), self.gain, EPSILON)
        halves = qk[..., : self.sin.numel()].unflatten(2, (2, -1))
        turned = halves.flip(2)
        halves.mul_(self.cos).addcmul_(turned, self.sin)
        cache[0][:, :, -1], cache[1][:, :, -1] = qk[:, self.heads :], v
        mixed = attention(qk[:, None, : self.heads].contiguous(), *cache)
        return linear(mixed * gates.sigmoid().flatten(1), self.outward)


class Model:
    def __init__(self, config: Config) -> None:
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.mixers: list[DeltaNet | GatedAttention] = [
            (DeltaNet if (layer + 1) % config["full_attention_interval"] else GatedAttention)(
                config
            )
            for layer in range(config["num_hidden_layers"])
        ]
        self.mlps = [
            (random(0.02, 2 * inner, hidden), random(0.02, hidden, inner)) for _ in self.mixers
        ]
        self.embedding = random(1, config["vocab_size"], hidden)
        self.head = random(0.02, config["vocab_size"], hidden)
        self.gain = torch.ones(hidden)

    def logits(self, tokens: Tensor, caches: list[Any], attention: Attention) -> Tensor:
        x = self.embedding[tokens]
        norm = partial(add_and_norm, residual=torch.zeros_like(x), gain=self.gain, epsilon=EPSILON)
        for mixer, (gate_up, down), cache in zip(self.mixers, self.mlps, caches, strict=True):
            x = mixer(norm(x), cache, attention)
            x = linear(swiglu(linear(norm(x), gate_up)), down)
        return linear(norm(x), self.head)

    def fastest_ms(self, batch: Batch) -> float:
        tokens = torch.randint(len(self.embedding), (batch.requests,))
        caches = [mixer.new_cache(batch) for mixer in self.mixers]
        variants: dict[str, Any] = {
            name: partial(step_ms, batch, partial(self.logits, tokens, caches, attention))
            for name, attention in ATTENTIONS.items()
        }
        return min(attempt(f"{batch.requests} requests, ms", variants).values())


@torch.no_grad()
def main() -> None:
    config, file, *counts = sys.argv[1:]
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    model = Model(json.loads(Path(config).read_text()))
    batches = [Batch(requests, 0, 1, mean_context(requests)) for requests in map(int, counts)]
    Path(file).write_text(json.dumps([(b.context, model.fastest_ms(b)) for b in batches]))


if __name__ == "__main__":
    main()
