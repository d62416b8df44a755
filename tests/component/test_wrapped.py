"""A wrapped checkpoint's text model is found under each of its names, and its towers are left."""

import json

import numpy as np
import pytest

from tests.oracle.architectures import replay
from tests.oracle.tensors import write_json, write_tensors
from tests.support.formats import PREFIX, accepted, assert_refused, edited, read_tensors

WRAPPED = "model.language_model."
# The text model's prefix and the head's, alone and in the wrappers of transformers 4.
OTHER_NAMES = [("model.", ""), ("language_model.model.", "language_model.")]
O_PROJ = "layers.0.self_attn.o_proj"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return replay(tmp_path_factory.mktemp("wrapped"), "qwen3-vl")


def renamed(prefix, head):
    def rename(name):
        return name.replace(WRAPPED, prefix).replace("lm_head", f"{head}lm_head")

    return lambda tensors: {rename(name): values for name, values in tensors.items()}


def without(word):
    return lambda tensors: {name: values for name, values in tensors.items() if word not in name}


@pytest.mark.parametrize("prefix, head", OTHER_NAMES)
def test_each_spelling_is_the_same_base_and_the_same_adapter(files, tmp_path, prefix, head):
    rename = renamed(prefix, head)
    model = edited(files.model, tmp_path / "model", tensors=rename, dtype="BF16")
    assert accepted(model)["fingerprint"] == accepted(files.model)["fingerprint"]
    for name in ("linear", "vocabulary"):
        adapter = edited(files.adapters[name], tmp_path / name, tensors=rename)
        original = accepted(files.model, files.adapters[name])
        assert accepted(files.model, adapter)["digest"] == original["digest"]


def test_patterns_see_the_names_that_the_adapter_was_trained_under(files, tmp_path):
    """The recorded adapter's alpha_pattern is anchored on the wrapper's name."""
    original = files.adapters["dora"]

    def digest(name, config):
        folder = edited(original, tmp_path / name, config, renamed("model.", ""))
        return accepted(files.model, folder)["digest"]

    recorded = accepted(files.model, original)["digest"]
    assert digest("follows", {"alpha_pattern": {rf"^model\.{O_PROJ}": 2}}) == recorded
    assert digest("misses", None) == digest("none", {"alpha_pattern": {}}) != recorded


def test_tower_tensors_are_noted_and_change_nothing(files, tmp_path):
    adapter = files.adapters["linear"]
    count = sum(".visual." in name for name in files.expected["linear"]["shapes"])
    noted = accepted(files.model, adapter)
    assert count and len(noted["warnings"]) == 1
    assert f"left out {count} tensors" in noted["warnings"][0]
    assert "model.visual." in noted["warnings"][0]
    text = accepted(files.model, edited(adapter, tmp_path / "text", tensors=without(".visual.")))
    assert text == noted | {"warnings": []}

    config = {"target_modules": ["qkv"]}
    tower = edited(adapter, tmp_path / "tower", config, without(WRAPPED))
    (warning,) = accepted(files.model, tower)["warnings"]
    assert "answers as the base does" in warning


def test_no_text_tensor_is_dropped(files, tiny, tmp_path):
    adapter, factor = files.adapters["linear"], np.ones((5, 64))
    strays = [f"{WRAPPED}layers.2.mlp.up_proj", f"{WRAPPED}visual.proj", f"model.text.{O_PROJ}"]
    for number, stray in enumerate(strays):
        extra = {f"{PREFIX}{stray}.lora_A.weight": factor}
        folder = edited(adapter, tmp_path / f"{number}", tensors=extra)
        assert_refused([stray, "belongs to no module"], files.model, folder)
    missing = edited(adapter, tmp_path / "missing", tensors=without(O_PROJ))
    assert_refused([f"{WRAPPED}{O_PROJ}.lora_A.weight is missing"], files.model, missing)
    assert_refused(["belongs to no module", "qwen3 model"], tiny.model("qwen3"), adapter)
    twice = {f"model.{O_PROJ}.weight": np.ones((64, 512))}
    assert_refused(["hold the same weight"], edited(files.model, tmp_path / "twice", tensors=twice))


def test_a_shard_with_only_towers_need_not_be_there(files, tmp_path):
    model = edited(files.model, tmp_path / "model")
    tensors = read_tensors(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    write_tensors(model / "text.safetensors", without(".visual.")(tensors), "BF16")
    shards = {name: "tower" if ".visual." in name else "text" for name in tensors}
    shards["mtp.layers.0.mlp.up_proj.weight"] = "mtp"
    weight_map = {name: f"{shard}.safetensors" for name, shard in shards.items()}
    write_json(model / "model.safetensors.index.json", {"weight_map": weight_map})
    assert accepted(model) == accepted(files.model)


def test_the_wrapper_speaks_for_the_whole_checkpoint(files, tmp_path):
    text = json.loads((files.model / "config.json").read_text())["text_config"]

    def model(name, **config):
        folder = edited(files.model, tmp_path / name, config)
        (folder / "generation_config.json").unlink()
        return folder

    inner = {"text_config": text | {"eos_token_id": 7}}
    assert accepted(model("inner", **inner))["generation"]["end_tokens"] == [7]
    both = model("both", eos_token_id=[8, 9], **inner)
    assert accepted(both)["generation"]["end_tokens"] == [8, 9]
    assert_refused(["hqq"], model("packed", quantization_config={"quant_method": "hqq"}))
    other = model("other", text_config=text | {"model_type": "llama"})
    assert_refused(["text_config", "'llama'", "qwen3_vl"], other)
