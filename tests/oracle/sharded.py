"""Adapters for a checkpoint with biases that divides by 8, even on a GPU. Needs only numpy."""

import json
from pathlib import Path

from tests.oracle.quantized import dora_adapter
from tests.oracle.tensors import seeded, write_json, write_tensors
from tests.oracle.tiny import Lora, Tiny, adapter_tensors, write_adapter

FAMILY = "llama-sharded"


def _with_biases(tiny: Tiny) -> Path:
    folder, lora = tiny.model(FAMILY).with_name(f"biases-{FAMILY}"), Lora(rank=2, alpha=2)
    write_adapter(folder, FAMILY, "biases", lora)
    tensors = adapter_tensors(FAMILY, "biases", lora)
    for name in [name for name in tensors if name.endswith("lora_B.weight")]:
        bias = name.replace("weight", "bias")
        tensors[bias] = seeded(bias, tensors[name].shape[:1], 0.2)
    write_tensors(folder / "adapter_model.safetensors", tensors, "F32")
    config = json.loads((folder / "adapter_config.json").read_text())
    write_json(folder / "adapter_config.json", config | {"lora_bias": True})
    return folder


def sharded_adapters(tiny: Tiny) -> dict[str, Path]:
    plain = {f"r{rank}": tiny.adapter("plain", FAMILY, Lora(rank=rank)) for rank in (5, 16)}
    return plain | {"dora": dora_adapter(tiny, FAMILY), "biases": _with_biases(tiny)}
