"""However an adapter's files are spelled, saved or named, it is the same version."""

import io
import json
import os
import pickle
import pickletools
import random
import sys
import zipfile
from collections import OrderedDict
from types import ModuleType

import numpy as np
import pytest

from tests.oracle.features import FEATURES, SAVED, UNTIED
from tests.oracle.tiny import PROJECTIONS, Lora
from tests.support.formats import (
    CONFIG,
    PREFIX,
    Q_PROJ,
    WEIGHTS,
    accepted,
    assert_refused,
    cases,
    edited,
    inspect,
    read_tensors,
)

PICKLED = "adapter_model.bin"


@pytest.fixture
def adapter(tiny, tmp_path):
    return edited(tiny.adapter("a", UNTIED), tmp_path / "é t é")


@pytest.fixture
def digest(tiny):
    return lambda path: accepted(tiny.model(UNTIED), path)["digest"]


def with_keys(**changes):
    return lambda config: json.dumps(config | changes)


SAME_CONFIGS = {
    "windows": lambda config: "\ufeff" + json.dumps(config, indent=4).replace("\n", "\r\n"),
    "key-order": lambda config: json.dumps(dict(reversed(config.items()))),
    "decimals": with_keys(r=8.0, lora_alpha=16.0, layers_to_transform=[2.0, 0, 1]),
    "target-order": with_keys(target_modules=[*reversed(PROJECTIONS), "q_proj", "typo"]),
    "all-linear": with_keys(target_modules="ALL-linear"),
    "python-regex": with_keys(target_modules=r"(?P<n>model\.layers\.\d{,2})\..*_pro\u006a\Z"),
    "irrelevant": with_keys(lora_dropout=0.1, base_model_name_or_path="x", fan_in_fan_out=True),
    "empty-unknown": with_keys(a=None, b=False, c="", d=[], e={}, use_qalora=False),
    "harmless-start": with_keys(init_lora_weights="eva", eva_config={"rho": 2}),
    "idle-patterns": with_keys(
        rank_pattern={"proj": 3}, exclude_modules="", layers_to_transform=[]
    ),
}


@cases("write", SAME_CONFIGS)
def test_the_configs_spelling_does_not_change_the_version(adapter, digest, write):
    before = digest(adapter)
    (adapter / CONFIG).write_bytes(write(json.loads((adapter / CONFIG).read_text())).encode())
    assert digest(adapter) == before


def test_a_config_may_have_4_mib(tiny, adapter, digest):
    before, text = digest(adapter), (adapter / CONFIG).read_bytes()
    (adapter / CONFIG).write_bytes(text.ljust(4 * 2**20))
    assert digest(adapter) == before
    (adapter / CONFIG).write_bytes(text.ljust(4 * 2**20 + 1))
    assert_refused([CONFIG, "larger than the limit", "4.0 MiB"], tiny.model(UNTIED), adapter)


# For each key, a list of a size that leaves the adapter as it is.
LONG_LISTS = {
    "target_modules": lambda size: [*PROJECTIONS, *["typo"] * (size - len(PROJECTIONS))],
    "layers_to_transform": lambda size: list(range(size)),
}


@pytest.mark.parametrize("key", LONG_LISTS)
def test_a_list_in_a_config_may_have_8192_entries(tiny, adapter, digest, tmp_path, key):
    at, past = (edited(adapter, tmp_path / str(n), {key: LONG_LISTS[key](n)}) for n in (8192, 8193))
    assert digest(at) == digest(adapter)
    assert_refused([key, "8192"], tiny.model(UNTIED), past)


def test_overlapping_rank_patterns_may_come_in_any_order(digest, tmp_path):
    saved = SAVED / "rank-pattern"
    patterns = json.loads((saved / CONFIG).read_text())["rank_pattern"]
    turned = edited(saved, tmp_path / "a", {"rank_pattern": dict(reversed(patterns.items()))})
    assert digest(turned) == digest(saved)


def test_whatever_changes_the_answers_changes_the_version(adapter, digest, tmp_path):
    name = f"{Q_PROJ}.lora_B.weight"
    nudged = read_tensors(adapter / WEIGHTS)[name].copy()
    nudged[-1, -1] = np.nextafter(nudged[-1, -1], np.float32(9))
    changes = [
        ({}, None),
        ({"lora_alpha": 17}, None),
        ({"use_rslora": True}, None),
        ({"alpha_pattern": {"q_proj": 1, ".*": 2}}, None),
        ({"alpha_pattern": {".*": 2, "q_proj": 1}}, None),
        ({}, {name: nudged}),
        ({}, {f"{Q_PROJ}.base_layer.bias": np.ones(64)}),
        ({}, {f"{PREFIX}model.norm.weight": np.ones(64)}),
        ({}, {f"{PREFIX}lm_head.weight": np.ones((352, 64))}),
        ({}, {f"{PREFIX}lm_head.weight": np.zeros((352, 64))}),
    ]
    found = {digest(edited(adapter, tmp_path / str(i), *pair)) for i, pair in enumerate(changes)}
    assert len(found) == len(changes)


def test_any_way_to_name_the_folder_finds_it(adapter, digest, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for i, name in enumerate((CONFIG, WEIGHTS)):
        (tmp_path / f"blob{i}").write_bytes((adapter / name).read_bytes())
        (snapshot / name).symlink_to(f"../blob{i}")
    (adapter / PICKLED).write_text("not read, since there are safetensors")
    monkeypatch.chdir(adapter)
    paths = (adapter, f"{adapter}//", adapter / CONFIG, WEIGHTS, snapshot, snapshot / WEIGHTS)
    assert len({digest(path) for path in paths}) == 1


DIALECTS = {
    "no-prefix": ("dora-embeddings", {PREFIX: ""}),
    "in-memory": (
        "dora-embeddings",
        {
            ".weight": ".default.weight",
            "embedding_A": "embedding_A.default",
            "embedding_B": "embedding_B.default",
            "magnitude_vector": "magnitude_vector.default.weight",
        },
    ),
    "magnitude-layer": ("dora", {"magnitude_vector": "magnitude_vector.weight"}),
    "saved-in-memory": ("saved-head-tied", {"head.weight": "head.modules_to_save.default.weight"}),
    "bias-without-base-layer": ("bias-all", {".base_layer": ""}),
    "compiled-and-distributed": ("regex", {PREFIX: f"module._orig_mod.{PREFIX}"}),
    "sharded": (
        "regex",
        {".self_attn": "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"},
    ),
}


@cases("feature, replacements", DIALECTS)
def test_tensor_name_dialects_pack_to_the_same_bytes(tiny, tmp_path, feature, replacements):
    def respell(name):
        for old, new in replacements.items():
            name = name.replace(old, new)
        return name

    def rename(tensors):
        renamed = {respell(name): values for name, values in tensors.items()}
        assert renamed.keys() != tensors.keys()
        return renamed

    model = tiny.model(FEATURES[feature].family)
    accepted(model, SAVED / feature, packed=tmp_path / "usual")
    accepted(
        model, edited(SAVED / feature, tmp_path / "a", None, rename), packed=tmp_path / "other"
    )
    assert (tmp_path / "usual").read_bytes() == (tmp_path / "other").read_bytes()


class Call:
    """Pickles as a call of the function."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class TorchWriter(pickle.Pickler):
    """Writes what torch.save would, with Python's own pickler and no torch."""

    def __init__(self, monkeypatch, protocol=2):
        self.stream, self.storages, self.names = io.BytesIO(), {}, {}
        super().__init__(self.stream, protocol)
        for module, names in (
            ("torch", ["FloatStorage"]),
            ("torch._utils", ["_rebuild_tensor_v2", "_rebuild_parameter"]),
        ):
            monkeypatch.setitem(sys.modules, module, ModuleType(module))
            for name in names:
                self.names[name] = type(name, (), {"__module__": module})
                setattr(sys.modules[module], name, self.names[name])

    def persistent_id(self, value):
        if not isinstance(value, np.ndarray):
            return None
        key = str(id(value))
        self.storages[key] = value.astype("<f4").tobytes()
        return "storage", self.names["FloatStorage"], key, "cuda:0", value.size

    def view(self, storage, offset, shape, strides):
        arguments = storage, offset, shape, strides, False, OrderedDict()
        return Call(self.names["_rebuild_tensor_v2"], *arguments)

    def save(self, folder, value, damage=lambda pickled: pickled):
        if not self.stream.tell():
            self.dump(value)
        (folder / WEIGHTS).unlink(missing_ok=True)
        with zipfile.ZipFile(folder / PICKLED, "w") as archive:
            archive.writestr("any name/data.pkl", damage(self.stream.getvalue()))
            for key, data in self.storages.items():
                archive.writestr(f"any name/data/{key}", data)


@pytest.mark.parametrize("protocol", [2, 4])
def test_pickled_views_are_the_same_version_as_safetensors(adapter, digest, monkeypatch, protocol):
    before, tensors = digest(adapter), read_tensors(adapter / WEIGHTS)
    writer, state, offset = TorchWriter(monkeypatch, protocol), OrderedDict(), 0
    state._metadata = OrderedDict({"": {"version": 1}})
    storage = np.concatenate([v.ravel("F" if "_B" in k else "C") for k, v in tensors.items()])
    for name, values in tensors.items():
        strides = (1, values.shape[0]) if "_B" in name else (values.shape[1], 1)
        view = writer.view(storage, offset, values.shape, strides)
        state[name] = Call(writer.names["_rebuild_parameter"], view, True, OrderedDict())
        offset += values.size
    writer.save(adapter, state)
    assert digest(adapter) == before


def test_a_pickle_may_have_1048576_instructions(tiny, adapter, digest, monkeypatch):
    before, tensors = digest(adapter), read_tensors(adapter / WEIGHTS)
    writer = TorchWriter(monkeypatch)
    state = {name: writer.view(v, 0, v.shape, (v.shape[1], 1)) for name, v in tensors.items()}

    def padded(count):
        """By repeats of the first instruction, which only states the protocol."""
        return lambda pickled: (
            pickled[:2] * (count - len(list(pickletools.genops(pickled)))) + pickled
        )

    writer.save(adapter, state, padded(1_048_576))
    assert digest(adapter) == before
    writer.save(adapter, state, padded(1_048_577))
    assert_refused([PICKLED, "1048576 instructions"], tiny.model(UNTIED), adapter)


def test_a_pickle_that_names_code_is_refused_and_not_run(tiny, adapter, monkeypatch):
    TorchWriter(monkeypatch).save(adapter, {"a": Call(os.mkdir, str(adapter / "ran"))})
    assert_refused([PICKLED, "posix.mkdir", "safetensors"], tiny.model(UNTIED), adapter)
    assert not (adapter / "ran").exists()


BAD_VIEWS = {
    "past-the-end": ((1, (4, 4), (4, 1)), "outside its storage"),
    "backwards": ((15, (4, 4), (-4, -1)), "outside its storage"),
    "wrapping": ((0, (5, 1), (2**62, 1)), "outside its storage"),
    "few-strides": ((0, (4, 4), (1,)), "outside its storage"),
    "endless": ((0, (2**20, 2**20), (0, 0)), "times its size"),
}


@cases("view, word", BAD_VIEWS)
def test_a_view_stays_within_its_storage(tiny, adapter, monkeypatch, view, word):
    writer = TorchWriter(monkeypatch)
    writer.save(adapter, {"culprit": writer.view(np.ones(16), *view)})
    assert_refused(["culprit", word], tiny.model(UNTIED), adapter)


def flipped(file):
    at = file.index(b"data/0") + 200
    return file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :]


BAD_ARCHIVES = {
    "cut-off": (lambda file: file[:-30], "cut off"),
    "flipped-bit": (flipped, "damaged"),
    "before-zip": (lambda _: b"\x80\x02\x8a\x0a\x6c\xfc", "torch 1.6"),
    "pointer": (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "text": (lambda _: b"Entry not found", "not a file that torch.save wrote"),
}


@cases("damage, word", BAD_ARCHIVES)
def test_a_damaged_bin_is_refused_with_its_cause(tiny, tmp_path, damage, word):
    file = edited(SAVED / "pickled", tmp_path / "a") / PICKLED
    file.write_bytes(damage(file.read_bytes()))
    assert_refused([PICKLED, word], tiny.model(UNTIED), file.parent)


def test_no_garbled_pickle_crashes_the_reader(tiny, tmp_path, monkeypatch):
    lora = Lora(targets=("q_proj",), layers=(0,))
    adapter = edited(tiny.adapter("a", UNTIED, lora), tmp_path / "a")
    writer, generator = TorchWriter(monkeypatch), random.Random(1)
    tensors = read_tensors(adapter / WEIGHTS)
    state = {name: writer.view(v, 0, v.shape, (v.shape[1], 1)) for name, v in tensors.items()}

    def garble(pickled):
        at = generator.randrange(len(pickled))
        opcode = bytes([generator.choice(b"(N}KJ)tsuhRQb.\x85\x86\x87\x8a\x93\x94")])
        return pickled[:at] + opcode + pickled[at + generator.randrange(3) :]

    messages = set()
    for _ in range(100):
        writer.save(adapter, state, garble)
        messages.add(inspect(tiny.model(UNTIED), adapter).get("error"))
    assert any("malformed" in message for message in messages if message)
