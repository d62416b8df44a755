"""Stores a ternary model of architectures.py quantized, which changes none of its weights."""

import json
import struct

import numpy as np

from tests.oracle.architectures import is_ternary
from tests.oracle.tensors import encode
from tests.support.formats import edited, read_tensors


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
        if is_ternary(name) and weight.ndim == 2:  # Quantizers leave fused experts alone.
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
