"""A packed run holds exactly the adapter's arrays, where kernels/layout.h says they are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.oracle.features import BIASED, FEATURES, SAVED, TIED, UNTIED
from tests.oracle.tiny import Lora
from tests.support.formats import (
    PREFIX,
    Q_PROJ,
    WEIGHTS,
    accepted,
    edited,
    read_tensors,
    unpacked,
)

TABLE, HEAD = "model.embed_tokens", "lm_head"
VECTORS, NORMS, EMBEDDING, OWN_HEAD = 1, 2, 4, 8


def base_weights(tiny, family):
    return read_tensors(tiny.model(family) / "model.safetensors")


def rounded(values, dtype):
    if dtype != "bf16":
        return values.astype({"f32": np.float32, "f16": np.float16}[dtype])
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.round(fraction * 256), exponent - 8)


@pytest.mark.parametrize(
    "rank, stored, dtype, page_bytes",
    [
        (1, "F32", "f32", 4096),
        (16, "BF16", "bf16", 2048),
        (17, "F32", "bf16", 2304),
        (47, "F16", "f32", 4352),
        (33, "BF16", "f16", 2**21),
        (512, "F16", "f16", 7936),
    ],
)
def test_factors_survive_any_rank_precision_and_page(
    tiny, tmp_path, rank, stored, dtype, page_bytes
):
    adapter = tiny.adapter("a", BIASED, Lora(rank=rank, dtype=stored))
    summary, modules = unpacked(tiny.model(BIASED), adapter, tmp_path, dtype, page_bytes)
    tensors = read_tensors(adapter / WEIGHTS)
    assert len(modules) == len(tensors) / 2
    for path, module in modules.items():
        assert module["scale"] == np.float32(16 / rank)
        assert_array_equal(module["a"], rounded(tensors[f"{PREFIX}{path}.lora_A.weight"], dtype))
        assert_array_equal(module["b"], rounded(tensors[f"{PREFIX}{path}.lora_B.weight"], dtype))
    assert (summary["rank"], summary["features"], summary["unmixable"]) == (rank, 0, None)
    assert summary["plain_bytes"] == summary["used_bytes"]


def test_rslora_divides_by_the_root_of_the_rank(tiny, tmp_path):
    lora = Lora(rank=16, alpha=32, rslora=True, targets=("up_proj", "k_proj"), layers=(1,))
    summary, modules = unpacked(tiny.model(), tiny.adapter("a", lora=lora), tmp_path)
    scales = {path: module["scale"] for path, module in modules.items()}
    assert scales == {"model.layers.1.self_attn.k_proj": 8, "model.layers.1.mlp.up_proj": 8}
    assert (summary["targets"], summary["alpha"]) == ("k_proj,up_proj", 32)


def test_the_bytes_depend_on_neither_threads_nor_old_content(tiny, tmp_path):
    for name, options in {"one": {"filling": 0}, "many": {"threads": 3}}.items():
        accepted(tiny.model(UNTIED), SAVED / "dora-embeddings", packed=tmp_path / name, **options)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "many").read_bytes()


@pytest.mark.parametrize(
    "feature, replaced", [("dora", []), ("dora-embeddings", []), ("dora-embeddings", [TABLE, HEAD])]
)
def test_a_dora_gain_is_the_magnitude_over_the_adapted_norm(tiny, tmp_path, feature, replaced):
    family = FEATURES[feature].family
    weights, changes = base_weights(tiny, family), {}
    for path in replaced:
        weights[f"{path}.weight"][::3] *= 2
        changes[f"{PREFIX}{path}.base_layer.weight"] = weights[f"{path}.weight"]
    adapter = edited(SAVED / feature, tmp_path / "a", None, changes)
    summary, modules = unpacked(tiny.model(family), adapter, tmp_path, threads=2)
    tensors = read_tensors(adapter / WEIGHTS)
    assert summary["unmixable"] and summary["features"] & VECTORS
    for path, module in modules.items():
        weight = weights[f"{path}.weight"].T if path == TABLE else weights[f"{path}.weight"]
        adapted = weight + module["scale"] * np.float64(module["b"]) @ module["a"]
        magnitude = tensors[f"{PREFIX}{path}.lora_magnitude_vector"]
        assert_allclose(module["gain"], magnitude / np.linalg.norm(adapted, axis=1), rtol=1e-6)


def test_a_bias_holds_the_scaled_lora_bias_and_the_trained_difference(tiny, tmp_path):
    path, trained = "model.layers.0.self_attn.k_proj", np.linspace(-1, 1, 32)
    changes = {f"{PREFIX}{path}.base_layer.bias": trained}
    adapter = edited(SAVED / "lora-bias", tmp_path / "a", {"bias": "all"}, changes)
    summary, modules = unpacked(tiny.model(BIASED), adapter, tmp_path)
    expected = 2 * read_tensors(adapter / WEIGHTS)[f"{PREFIX}{path}.lora_B.bias"]
    expected += trained - base_weights(tiny, BIASED)[f"{path}.bias"]
    assert_allclose(modules[path]["bias"], expected, atol=1e-6)
    assert (summary["features"], summary["unmixable"]) == (VECTORS, None)


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_saved_copies_that_equal_the_base_cost_nothing(tiny, tmp_path, dtype):
    model, plain = tiny.model(UNTIED), tiny.adapter("a", UNTIED, Lora(dtype=dtype))
    weights = base_weights(tiny, UNTIED)
    names = (f"{TABLE}.weight", f"{HEAD}.weight", "model.norm.weight")
    copies = {PREFIX + name: weights[name] for name in names}
    copies[f"{Q_PROJ}.base_layer.bias"] = weights["model.layers.0.self_attn.q_proj.bias"]
    config = {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}
    assert accepted(model, edited(plain, tmp_path / "a", config, copies, dtype)) == accepted(
        model, plain
    )


def test_only_changed_and_added_rows_are_packed(tiny, tmp_path):
    weights, changes = base_weights(tiny, UNTIED), {}
    changed = {TABLE: [0, 77, 352, 353], HEAD: [*range(20, 40), 352, 353]}
    for path, tokens in changed.items():
        matrix = np.concatenate([weights[f"{path}.weight"], np.zeros((2, 64), np.float32)])
        matrix[tokens, -1] += 1
        changes[f"{PREFIX}{path}.weight"] = matrix
    adapter = edited(tiny.adapter("a", UNTIED), tmp_path / "a", None, changes)
    summary, modules = unpacked(tiny.model(UNTIED), adapter, tmp_path)
    for path, tokens in changed.items():
        assert_array_equal(modules[path]["tokens"], tokens)
        assert_array_equal(modules[path]["rows"], changes[f"{PREFIX}{path}.weight"][tokens])
    assert (summary["vocab"], summary["features"]) == (354, EMBEDDING | OWN_HEAD)
    assert "vocabulary" in summary["unmixable"]


def test_trained_tokens_alone_can_grow_a_tied_vocabulary(tiny, tmp_path):
    def without_matrices(tensors):
        return {name: values for name, values in tensors.items() if "base_layer" not in name}

    whole = SAVED / "added-tokens-tied"
    lean = edited(whole, tmp_path / "a", None, without_matrices)
    _, expected = unpacked(tiny.model(TIED), whole, tmp_path)
    summary, modules = unpacked(tiny.model(TIED), lean, tmp_path)
    assert summary["vocab"] == 325
    for path in (TABLE, HEAD):
        assert_array_equal(modules[path]["rows"], expected[path]["rows"])


def test_norms_saved_under_the_old_suffix_rule_are_bound(tiny, tmp_path):
    """Until PEFT matched whole names, "norm" also caught the layers' norms."""
    path, values = "model.layers.1.input_layernorm", np.float32(np.arange(64))
    adapter = edited(
        SAVED / "saved-norms", tmp_path / "a", None, {f"{PREFIX}{path}.weight": values}
    )
    summary, modules = unpacked(tiny.model(UNTIED), adapter, tmp_path)
    assert_array_equal(modules[path]["gain"], values)
    assert (summary["features"], summary["unmixable"]) == (NORMS, "replaces a norm")
