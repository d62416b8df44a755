"""Rewrites Qwen3.5's files of architectures.py in other layouts that compute the same."""

import re

import numpy as np

from tests.oracle.architectures import QWEN3_5_EXPERTS, QWEN3_5_KEYS
from tests.oracle.tensors import Tensors

_MLP = ("gate_proj", "up_proj", "down_proj")
EXPERT_TARGETS = ["gate", "in_proj_z", *_MLP]


def with_fused_experts(tensors: Tensors) -> Tensors:
    """A checkpoint as Qwen publishes it."""
    for first in [name for name in tensors if name.endswith(".experts.0.up_proj.weight")]:
        path = first.removesuffix(".0.up_proj.weight")
        gate, up, down = (
            np.stack([tensors.pop(f"{path}.{i}.{name}.weight") for i in range(QWEN3_5_EXPERTS)])
            for name in _MLP
        )
        tensors |= {f"{path}.gate_up_proj": np.hstack([gate, up]), f"{path}.down_proj": down}
    return tensors


def per_expert(tensors: Tensors) -> Tensors:
    """An adapter with factors for each expert, in place of PEFT's fused ones."""
    for first in [name for name in tensors if name.endswith(".experts.lora_A.weight")]:
        path = first.removesuffix(".lora_A.weight")
        for holder, names in ((f"{path}.base_layer", _MLP[:2]), (path, _MLP[2:])):
            a, b = (tensors.pop(f"{holder}.lora_{factor}.weight") for factor in "AB")
            for i, own_a in enumerate(np.split(a, QWEN3_5_EXPERTS)):
                parts = np.split(b[:, i::QWEN3_5_EXPERTS], len(names))
                for name, own_b in zip(names, parts, strict=True):
                    tensors[f"{path}.{i}.{name}.lora_A.weight"] = own_a
                    tensors[f"{path}.{i}.{name}.lora_B.weight"] = own_b
    return tensors


def as_tinker_saves_it(tensors: Tensors) -> Tensors:
    """q, k and v get factors of their own, each with the ranks in another order. The names follow
    the converter in Tinker's cookbook, at its version 0.8.1."""
    own = per_expert(tensors).items()
    tensors = {n.replace(".language_model", ""): v for n, v in own if ".visual." not in n}
    for first in [name for name in tensors if name.endswith("in_proj_qkv.lora_A.weight")]:
        path = first.removesuffix("qkv.lora_A.weight")
        a, b = (tensors.pop(f"{path}qkv.lora_{factor}.weight") for factor in "AB")
        for turn, rows in enumerate(np.split(b, [QWEN3_5_KEYS, 2 * QWEN3_5_KEYS])):
            tensors[f"{path}{'qkv'[turn]}.lora_A.weight"] = np.roll(a, turn, axis=0)
            tensors[f"{path}{'qkv'[turn]}.lora_B.weight"] = np.roll(rows, turn, axis=1)
    for name, alias in zip(_MLP, ("w1", "w3", "w2"), strict=True):
        for first in [key for key in tensors if f".experts.0.{name}." in key]:
            each = [first.replace("experts.0", f"experts.{i}") for i in range(QWEN3_5_EXPERTS)]
            stack = np.stack([tensors.pop(key) for key in each])
            tensors[re.sub(rf"0\.{name}", alias, first)] = stack
    return tensors
