"""A fused linear layer that is stored quantized answers as its parts do in transformers and PEFT.

The quantized Qwen2 is rewritten as the Granite 4 that computes the same, with gate and up in one.
"""

import json
import struct

import numpy as np
import pytest

from tests.oracle.cases import read_expected
from tests.oracle.quantized import quantized_adapters, quantized_model
from tests.oracle.tensors import write_tensors
from tests.support.answers import compare_briefly
from tests.support.daemon import devices
from tests.support.formats import CONFIG, edited, read_tensors, split_safetensors

GATE, UP, DOWN = (f"mlp.{name}_proj" for name in ("gate", "up", "down"))
FUSED, OUTPUT = "shared_mlp.input_linear", "shared_mlp.output_linear"
INNER = 320
GRANITE = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"],
    "num_local_experts": 0,
    "shared_intermediate_size": INNER,
    "position_embedding_type": "rope",
    "attention_bias": True,
    "attention_multiplier": 32**-0.5,
}


def joined(name, gate, up):
    """Of arrays of bytes, whose last axis is an element's."""
    if name.endswith(("g_idx", "quant_map")):
        return gate
    if "quant_state" in name:
        state = gate.tobytes().replace(b"[%d," % INNER, b"[%d," % (2 * INNER))
        return np.frombuffer(state, np.uint8)[:, None]
    return np.concatenate([gate, up], int(name.endswith(("qweight", "qzeros", ".scales"))))


def fuse_file(file):
    header, data = split_safetensors(file.read_bytes())
    header.pop("__metadata__", None)

    def array(name):
        found = np.frombuffer(data[slice(*header[name]["data_offsets"])], np.uint8)
        return found.reshape(*header[name]["shape"], -1)

    entries, fused = {}, b""
    for name in [name for name in header if UP not in name]:
        values = array(name)
        if GATE in name:
            values = joined(name, values, array(name.replace(GATE, UP)))
        entries[name.replace(GATE, FUSED).replace(DOWN, OUTPUT)] = header[name] | {
            "shape": values.shape[:-1],
            "data_offsets": [len(fused), len(fused) + values.size],
        }
        fused += values.tobytes()
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(struct.pack("<Q", len(text)) + text + fused)


def fused_model(source, folder):
    edited(source, folder, GRANITE)
    rest = read_tensors(folder / "rest.safetensors")
    rest["model.layers.0.self_attn.o_proj.bias"] = np.zeros(64, np.float32)
    write_tensors(folder / "rest.safetensors", rest, "BF16")
    for file in folder.glob("*.safetensors"):
        fuse_file(file)  # The index still names both files, which is all that is read of it.
    return folder


def fuse_factors(tensors):
    """Two LoRAs side by side are one of twice the rank, with a block-diagonal B."""
    for name in [name for name in tensors if GATE in name]:
        gate, up = tensors.pop(name), tensors.pop(name.replace(GATE, UP))
        if "lora_B" in name:
            gate, up = np.hstack([gate, 0 * gate]), np.hstack([0 * up, up])
        tensors[name.replace(GATE, FUSED)] = np.concatenate([gate, up])
    return {name.replace(DOWN, OUTPUT): values for name, values in tensors.items()}


def fused_adapter(source, folder):
    config = json.loads((source / CONFIG).read_text())
    changes = {
        "target_modules": "all-linear",
        "rank_pattern": {"input_linear": 2 * config["r"]},
        "alpha_pattern": {"input_linear": 2 * config["lora_alpha"]},
    }
    return edited(source, folder, changes, fuse_factors)


@pytest.mark.parametrize(
    "name, shards",
    [
        ("gptq-act-order", 2),
        *(
            pytest.param(name, 1, marks=pytest.mark.plain_build)
            for name in ("awq", "nf4-partial", "compressed-int8")
        ),
    ],
)
def test_answers_match_with_a_plain_adapter_and_dora(tiny, serve, tmp_path, name, shards):
    model, adapters = quantized_model(tiny, name), quantized_adapters(tiny, name)
    expected = read_expected(f"quantized-{name}", [model, *adapters.values()])
    fused = {key: fused_adapter(folder, tmp_path / key) for key, folder in adapters.items()}
    model = fused_model(model, tmp_path / "model")
    flags = "--num-shard", shards, "--device", devices(shards)
    comparison = compare_briefly(serve, expected, model, *flags, adapters=fused)
    comparison.all_at_once("in a mixed batch", echo=True)
