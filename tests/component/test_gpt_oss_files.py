"""gpt-oss's checkpoints and adapters, in each layout that they are saved in."""

import json
from functools import cache, partial

import numpy as np
import pytest

from tests.oracle.architectures import ARCHITECTURES, replay
from tests.oracle.model_configs import NEWER_MODELS
from tests.oracle.tensors import write_tensors
from tests.support.formats import (
    ABSENT,
    PREFIX,
    accepted,
    assert_refused,
    cases,
    decode,
    edited,
    split_safetensors,
    unpacked,
)
from tests.support.programs import plan

EXPERTS = "model.layers.1.mlp.experts"
PLAIN, PACKED = "gpt-oss", "gpt-oss-mxfp4"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(partial(replay, tmp_path_factory.mktemp("gpt-oss")))


def with_tensors(model, folder, changes):
    """Like `edited`, for a checkpoint that has bytes too."""
    file, tensors = edited(model, folder) / "model.safetensors", {}
    header, data = split_safetensors(file.read_bytes())
    del header["__metadata__"]
    for name, entry in header.items():
        own, dtype = data[slice(*entry["data_offsets"])], entry["dtype"]
        values = np.frombuffer(own, np.uint8) if dtype == "U8" else decode(own, dtype)
        tensors[name] = values.reshape(entry["shape"])
    write_tensors(file, {n: v for n, v in (tensors | changes).items() if v is not ABSENT}, "BF16")
    return folder


BAD_CHECKPOINTS = {
    "no-sinks": (PLAIN, {"model.layers.0.self_attn.sinks": ABSENT}, ["self_attn.sinks is missing"]),
    "no-bias": (PLAIN, {f"{EXPERTS}.down_proj_bias": ABSENT}, [EXPERTS, "bias is missing"]),
    "few-biases": (PLAIN, {f"{EXPERTS}.down_proj_bias": np.ones((5, 64))}, ["[6, 64]"]),
    "upright": (PLAIN, {f"{EXPERTS}.gate_up_proj": np.ones((6, 128, 64))}, ["[6, 64, 128]"]),
    "undeclared": (
        PLAIN,
        {f"{EXPERTS}.down_proj_blocks": np.ones(1, "u1")},
        ["quantization_config"],
    ),
    "no-scales": (PACKED, {f"{EXPERTS}.down_proj_scales": ABSENT}, ["down_proj_scales is missing"]),
    "few-blocks": (
        PACKED,
        {f"{EXPERTS}.down_proj_blocks": np.ones((4, 96, 5, 16), "u1")},
        ["[5, 96, 5, 16]"],
    ),
    "float-scales": (PACKED, {f"{EXPERTS}.down_proj_scales": np.ones((5, 96, 5))}, ["U8"]),
    "both": (PACKED, {f"{EXPERTS}.down_proj": np.ones((5, 160, 96))}, ["not quantized"]),
}


@cases("name, changes, words", BAD_CHECKPOINTS)
def test_a_checkpoint_that_does_not_fit_is_refused(files, tmp_path, name, changes, words):
    assert_refused(words, with_tensors(files(name).model, tmp_path / "model", changes))


def as_tinker_saves_it(tensors):
    """Gate and up apart, a matrix for each expert, and `attn`. Tinker adapts no router."""
    experts = ARCHITECTURES[PLAIN].config["num_local_experts"]
    own = {n.replace("self_attn", "attn"): v for n, v in tensors.items() if "self_attn" in n}
    for first in [name for name in tensors if name.endswith("experts.lora_A.weight")]:
        path = first.removesuffix(".lora_A.weight")
        a, b = (tensors[f"{path}.lora_{factor}.weight"] for factor in "AB")
        a, b = a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
        own |= {f"{path}.{name}.lora_A.weight": a for name in ("w1", "w3")}
        own |= {f"{path}.w1.lora_B.weight": b[:, ::2], f"{path}.w3.lora_B.weight": b[:, 1::2]}
    return own


def test_tinkers_adapter_is_the_same_version_as_pefts(files, tmp_path):
    def gate_and_up(tensors):
        return {
            name.replace(".base_layer", ""): values
            for name, values in tensors.items()
            if "router" not in name and not name.startswith(f"{PREFIX}{EXPERTS}.lora")
        }

    found, config = files(PLAIN), {"target_parameters": ["gate_up_proj"]}
    peft = edited(found.adapters["gpt-oss-experts"], tmp_path / "peft", config, gate_and_up)
    tinker = edited(peft, tmp_path / "tinker", {"target_parameters": None}, as_tinker_saves_it)
    assert accepted(found.model, tinker)["digest"] == accepted(found.model, peft)["digest"]


def test_gate_and_up_pack_their_one_a_once(files, tmp_path):
    found = files(PLAIN)
    _, modules = unpacked(found.model, found.adapters["gpt-oss-experts"], tmp_path)
    gate, up = (modules[f"{EXPERTS}.1.{name}_proj"] for name in ("gate", "up"))
    np.testing.assert_array_equal(gate["a"], up["a"])
    first_row = gate["a"][0, :64].astype("<f4").tobytes()
    assert (tmp_path / "packed").read_bytes().count(first_row) == 1


@pytest.mark.plain_build
@pytest.mark.skipif(not (NEWER_MODELS / "gpt-oss-20b.json").exists(), reason="no published config")
def test_the_published_models_experts_take_four_bits_and_a_quarter_a_weight(tmp_path):
    """Four for the code, and a byte of scale for each 32."""
    config = json.loads((NEWER_MODELS / "gpt-oss-20b.json").read_text())
    flags, sizes = ("--device", "cpu", "--dtype", "bf16", "--device-memory", "80G"), []
    for quantization in (None, config["quantization_config"]):
        (tmp_path / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )
        sizes.append(plan(tmp_path, *flags)["weights"])
    padding = 128  # takes the scales of an expert's down_proj to a multiple of 256 bytes
    assert sizes[0] - sizes[1] == 24 * 32 * (3 * 2880 * 2880 * (16 - 4.25) / 8 - padding)
