"""Reaches the readers and the packer through their driver, and edits and reads their files."""

import json
import shutil
import struct
import subprocess

import numpy as np
import pytest

from tests.oracle.tensors import write_json, write_tensors
from tests.support.daemon import BUILD

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
Q_PROJ = f"{PREFIX}model.layers.0.self_attn.q_proj"
ABSENT = object()


def inspect(model, adapter=None, **options):
    """What tests/drivers/formats.c prints."""
    request = {"model": model, "adapter": adapter} | options
    command = [BUILD / "tests/drivers/formats", json.dumps(request, default=str)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def accepted(model, adapter=None, **options):
    reply = inspect(model, adapter, **options)
    assert "error" not in reply, reply["error"]
    return reply["adapter"] if adapter else reply


def assert_refused(words, model, adapter=None, **options):
    message = inspect(model, adapter, **options).get("error", "it was accepted")
    assert all(word in message for word in words), message


def cases(names, table):
    """Parametrizes a test by a map from each case's id to its arguments."""
    return pytest.mark.parametrize(names, table.values(), ids=table.keys())


def decode(data, dtype):
    if dtype.upper() == "BF16":
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(data, {"F32": "<f4", "F16": "<f2"}[dtype.upper()]).astype("<f4")


def split_safetensors(data):
    start = 8 + struct.unpack_from("<Q", data)[0]
    return json.loads(data[8:start]), data[start:]


def read_tensors(path):
    header, data = split_safetensors(path.read_bytes())
    header.pop("__metadata__", None)
    return {
        name: decode(data[slice(*entry["data_offsets"])], entry["dtype"]).reshape(entry["shape"])
        for name, entry in header.items()
    }


def _updated(mapping, changes):
    return {key: value for key, value in (mapping | changes).items() if value is not ABSENT}


def edited(source, folder, config=None, tensors=None, dtype="F32"):
    """A copy of a model or an adapter with keys and tensors replaced, or removed by ABSENT.

    `tensors` may also be a function from the old tensors to the new.
    """
    shutil.copytree(source, folder)
    is_adapter = (folder / CONFIG).exists()
    if config:
        path = folder / (CONFIG if is_adapter else "config.json")
        write_json(path, _updated(json.loads(path.read_text()), config))
    if tensors:
        path = folder / (WEIGHTS if is_adapter else "model.safetensors")
        old = read_tensors(path)
        write_tensors(path, tensors(old) if callable(tensors) else _updated(old, tensors), dtype)
    return folder


class PackedRun:
    """Reads a run by the prose of kernels/layout.h, walking where that header computes."""

    def __init__(self, data, page_bytes, dtype):
        self.data, self.page_bytes, self.dtype = data, page_bytes, dtype

    def _items(self, place, count, size):
        at = place[0] * self.page_bytes + place[1]
        assert at % 128 == 0
        for _ in range(count):
            if at % self.page_bytes + size > self.page_bytes:
                at += -at % self.page_bytes
            assert at + size <= len(self.data)
            yield self.data[at : at + size]
            at += size

    def _vector(self, place, count, dtype="<f4"):
        values = np.frombuffer(b"".join(self._items(place, -(-count // 64), 256)), dtype)
        assert not values[count:].any()
        return values[:count]

    def _matrix(self, places, rows, columns):
        tiles, width = -(-columns // 64), 4 if self.dtype == "f32" else 2
        parts = []
        for place, bands, height in ((places[:2], rows // 16, 16), (places[2:], 1, rows % 16)):
            data = b"".join(self._items(place, bands * tiles, height * 64 * width))
            values = decode(data, self.dtype).reshape(bands, tiles, height, 64)
            parts.append(values.transpose(0, 2, 1, 3).reshape(bands * height, tiles * 64))
        matrix = np.concatenate(parts)
        assert not matrix[:, columns:].any()
        return matrix[:, :columns]

    def _module(self, entry, inputs, outputs, hidden):
        rank, scale, *places, rows, has_gain, has_bias, _ = struct.unpack("<If22I", entry)
        found = {}
        if rank:
            found["scale"] = scale
            found["a"] = self._matrix(places[0:4], rank, inputs)
            found["b"] = self._matrix(places[4:8], rank, outputs).T
        if rows:
            found["rows"] = self._matrix(places[8:12], rows, hidden)
            found["tokens"] = self._vector(places[12:14], rows, "<u4")
        if has_gain:
            found["gain"] = self._vector(places[14:16], outputs)
        if has_bias:
            found["bias"] = self._vector(places[16:18], outputs)
        return found

    def modules(self, described, vocab):
        """The arrays of each module that is changed, by its path."""
        described[0]["inputs"] = described[2]["outputs"] = vocab
        hidden = described[0]["outputs"]
        found = {
            module["path"]: self._module(entry, module["inputs"], module["outputs"], hidden)
            for module, entry in zip(
                described, self._items((0, 0), len(described), 96), strict=True
            )
            if module
        }
        return {path: arrays for path, arrays in found.items() if arrays}


def unpacked(model, adapter, scratch, dtype="f32", page_bytes=4352, **options):
    """Packs an adapter, and returns its summary and PackedRun.modules."""
    path = scratch / "packed"
    reply = inspect(model, adapter, packed=path, dtype=dtype, page_bytes=page_bytes, **options)
    assert "error" not in reply, reply["error"]
    run, summary = PackedRun(path.read_bytes(), page_bytes, dtype), reply["adapter"]
    assert summary["pages"] == -(-len(run.data) // page_bytes)
    return summary, run.modules(reply["model"]["modules"], summary["vocab"])
