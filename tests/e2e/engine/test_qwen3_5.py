"""Qwen3.5 answers as transformers and PEFT do with Tinker's adapters, and with quantized weights.

test_architectures.py has the rest. The quantized model's projections hold only -1, 0 and 1 times a
power of two, which every format stores exactly, so one set of answers serves them all.
"""

import json
import struct
from functools import cache, partial

import numpy as np
import pytest

from tests.oracle.architectures import is_ternary, replay
from tests.oracle.qwen3_5 import as_tinker_saves_it
from tests.oracle.tensors import encode
from tests.support.answers import compare_briefly
from tests.support.daemon import DEVICE
from tests.support.formats import edited, read_tensors
from tests.support.loractl import Loractl
from tests.support.programs import plan

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it runs only on the CPU")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(partial(replay, tmp_path_factory.mktemp("qwen3.5")))


def test_tinkers_adapters_answer_alike_in_shards_and_mixed_and_merged(files, serve, tmp_path):
    found = files("qwen3.5-moe")
    adapters = {
        f"tinker-{name}": edited(
            found.adapters[name],
            tmp_path / name,
            {"target_modules": "all-linear", "target_parameters": None},
            as_tinker_saves_it,
        )
        for name in ("linear", "experts")
    }
    adapters["peft"] = found.adapters["linear"]
    linear, mix = found.expected["linear"], "tinker-linear:0.25+peft:0.75"
    expected = {"tinker-linear": linear, "tinker-experts": found.expected["experts"]}
    expected |= {mix: linear, "merged": linear}
    comparison = compare_briefly(serve, expected, found.model, "--num-shard", 2, adapters=adapters)
    Loractl(comparison.daemon).run("merge", "merged", *mix.split("+"))
    comparison.all_at_once("in two shards", echo=True)

    blend = {"ids": ["tinker-linear", "peft"], "weights": [1, 1], "merge_strategy": "linear"}
    body = {"inputs": "a", "parameters": {"merged_adapters": blend}}
    assert "separate factors" in comparison.daemon.post("/generate", body).text


def fp8_blocks(weight):
    """Each block of 32 by 32 has another power of two for its scale, and codes that undo it."""
    shifts = np.indices(np.array(weight.shape) // 32).sum(0) % 5
    values = weight * 2.0 ** (6 + np.kron(shifts, np.ones((32, 32))))
    exponents = np.log2(np.abs(values), out=np.full(values.shape, -7.0), where=values != 0)
    codes = (exponents + 7).astype(np.uint8) << 3 | (values < 0).astype(np.uint8) << 7
    return {
        "weight": ("F8_E4M3", codes),
        "weight_scale_inv": ("F32", (2.0 ** (-6 - shifts)).astype("<f4")),
    }


def gptq(weight):
    """With act-order, and zero points that differ by group and by row."""

    def words(codes):
        nibbles = codes.astype("<u4").reshape(-1, 8, codes.shape[1])
        return (nibbles << 4 * np.arange(8, dtype="<u4")[:, None]).sum(1, dtype="<u4")

    rows, columns = weight.shape
    groups = np.random.RandomState(0).permutation(columns).astype("<i4") // 32
    zeros = 2 + np.indices((rows, columns // 32)).sum(0) % 12
    scales = np.abs(weight).max(1, keepdims=True) + np.zeros(zeros.shape)
    return {
        "qweight": ("I32", words((np.sign(weight) + zeros[:, groups]).T)),
        "qzeros": ("I32", words(zeros - 1).T),
        "scales": ("F16", scales.T.astype("<f2")),
        "g_idx": ("I32", groups),
    }


def quantized(source, folder, pack, config):
    file = edited(source, folder, {"quantization_config": config}) / "model.safetensors"
    header, data = {}, b""
    for name, weight in read_tensors(file).items():
        stored = {
            name: ("BF16", np.frombuffer(encode(weight, "BF16"), "<u2").reshape(weight.shape))
        }
        if is_ternary(name):
            stored = {name.removesuffix("weight") + part: it for part, it in pack(weight).items()}
        for key, (dtype, values) in stored.items():
            offsets = [len(data), len(data) + values.nbytes]
            header[key] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
            data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder


STORED = {
    "fp8-blocks": (fp8_blocks, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}),
}


@pytest.mark.parametrize(
    "kind, shards",
    [
        ("gptq", 2),
        *(
            pytest.param(*case, marks=pytest.mark.plain_build)
            for case in [("fp8-blocks", 2), ("gptq", 1), ("nf4", 2), ("int8", 1)]
        ),
    ],
)
def test_quantized_weights_answer_alike(files, serve, tmp_path, kind, shards):
    found = files("qwen3.5-ternary")
    model, flags = found.model, ["--num-shard", shards]
    if kind in STORED:
        model = quantized(model, tmp_path / "model", *STORED[kind])
    else:
        flags += ["--quantize", kind]
    comparison = compare_briefly(serve, found.expected, model, *flags, adapters=found.adapters)
    comparison.all_at_once("quantized", echo=True)
    plain = plan(found.model, "--device", "cpu", "--dtype", "bf16")["weights"]
    assert plan(model, *flags[2:], "--device", "cpu", "--dtype", "bf16")["weights"] < 0.8 * plain
