"""Seeded tensors, and safetensors files in any of the three precisions. Needs only numpy."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np

Tensors = dict[str, np.ndarray]


def seeded(seed: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> np.ndarray:
    """Uniform values, since they take no logarithm and so have the same bits on every machine."""
    uniform = np.random.RandomState(zlib.crc32(seed.encode())).random_sample(shape)
    return (mean + (uniform - 0.5) * (deviation * 12**0.5)).astype(np.float32)


def encode(values: np.ndarray, dtype: str) -> bytes:
    """The values' bytes as F32, F16 or BF16. numpy has no bfloat16, so that is cut from F32."""
    if dtype == "BF16":
        return (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    return values.astype({"F32": "<f4", "F16": "<f2"}[dtype]).tobytes()


def as_stored(values: np.ndarray, dtype: str) -> np.ndarray:
    """What a file of that precision holds for the values, in float64."""
    data = encode(values, dtype)
    if dtype == "BF16":
        data = (np.frombuffer(data, "<u2").astype("<u4") << 16).tobytes()
    stored = np.frombuffer(data, "<f2" if dtype == "F16" else "<f4")
    return stored.astype(np.float64).reshape(values.shape)


def write_tensors(path: Path, tensors: Tensors, dtype: str) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, values in tensors.items():
        start = len(data)
        own = "U8" if values.dtype == np.uint8 else dtype
        data += values.tobytes() if own == "U8" else encode(values, dtype)
        header[name] = {"dtype": own, "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
