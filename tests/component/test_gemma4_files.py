"""Gemma 4's checkpoints and adapters, with the tensors that some versions of transformers add."""

import json

import numpy as np
import pytest

from tests.oracle.architectures import replay
from tests.oracle.tokenizer import TOKEN_COUNT
from tests.support.formats import ABSENT, PREFIX, accepted, assert_refused, edited

TEXT = "model.language_model"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return replay(tmp_path_factory.mktemp("gemma4"), "gemma4")


def test_keys_and_values_of_a_layer_that_shares_kv_are_skipped(found, tmp_path):
    path, shapes = (
        f"{TEXT}.layers.3.self_attn",
        {"k_proj": (16, 64), "v_proj": (16, 64), "k_norm": 16},
    )
    unused = {f"{path}.{name}.weight": np.ones(shape) for name, shape in shapes.items()}
    model = edited(found.model, tmp_path / "model", tensors=unused, dtype="BF16")
    assert accepted(model) == accepted(found.model)

    factors = {f"{PREFIX}{path}.k_proj.lora_{factor}.weight": np.ones((5, 5)) for factor in "AB"}
    adapter = edited(found.adapters["linear"], tmp_path / "adapter", tensors=factors)
    more, plain = accepted(model, adapter), accepted(model, found.adapters["linear"])
    assert more["digest"] == plain["digest"]
    (note,) = set(more["warnings"]) - set(plain["warnings"])
    assert f"2 tensors for keys or values, such as {PREFIX}{path}.k_proj" in note


def test_values_of_a_layer_that_takes_its_keys_for_them_are_refused(found, tmp_path):
    text = json.loads((found.model / "config.json").read_text())["text_config"]
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": None}
    model = edited(found.model, tmp_path / "model", {"text_config": text})
    assert_refused(["layers.2.self_attn.v_proj", "no place"], model)


def test_a_checkpoint_without_a_layers_scalar_is_refused(found, tmp_path):
    name = f"{TEXT}.layers.4.layer_scalar"
    model = edited(found.model, tmp_path / "model", tensors={name: ABSENT})
    assert_refused(["layers.4.layer_scalar is missing"], model)


def test_an_adapter_that_trains_the_per_layer_embedding_is_refused_as_that(found, tmp_path):
    table = {f"{PREFIX}{TEXT}.embed_tokens_per_layer.weight": np.ones((TOKEN_COUNT, 120))}
    config = {"modules_to_save": ["embed_tokens_per_layer"]}
    adapter = edited(found.adapters["linear"], tmp_path / "adapter", config, table)
    assert_refused(["embed_tokens_per_layer", "no per-layer embedding"], found.model, adapter)
