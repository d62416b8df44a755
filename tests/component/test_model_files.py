"""A base model's config.json and weights are read as transformers reads them, or refused."""

import json
import os
import struct

import numpy as np
import pytest

from tests.oracle.cases import read_expected
from tests.oracle.families import FAMILIES
from tests.oracle.model_configs import (
    CORNERS,
    NEWER_MODELS,
    REAL_MODEL_CONFIGS,
    newer_model_configs,
    real_model_configs,
    write_corners,
)
from tests.oracle.tensors import write_json
from tests.oracle.tiny import base_tensors
from tests.support.formats import ABSENT, accepted, assert_refused, cases, edited, split_safetensors

UNTIED, TIED = "qwen2-window", "llama3.2"
TABLE, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"


def tensor_shapes(modules):
    shapes = {}
    for module in filter(None, modules):
        path, inputs, outputs = module["path"], module["inputs"], module["outputs"]
        if ".layers." in path and ".layers.0." not in path:
            continue
        shape = [outputs, inputs] if inputs else [outputs]
        shapes[f"{path}.weight"] = shape[::-1] if "embed_tokens" in path else shape
        if module["bias"]:
            shapes[f"{path}.bias"] = [outputs]
    return fused(shapes)


def fused(shapes):
    """In memory, transformers keeps a mixture's experts in two stacks."""
    old, new, names = "model.layers.0.block_sparse_moe", "model.layers.0.mlp", ("w1", "w3", "w2")
    if f"{new}.gate.weight" in shapes:
        old, names = new, ("gate_proj", "up_proj", "down_proj")
    if router := shapes.pop(f"{old}.gate.weight", None):
        for expert in range(router[0]):
            gate, up, down = (shapes.pop(f"{old}.experts.{expert}.{name}.weight") for name in names)
        shapes[f"{new}.gate.weight"] = router
        shapes[f"{new}.experts.gate_up_proj"] = [router[0], gate[0] + up[0], gate[1]]
        shapes[f"{new}.experts.down_proj"] = [router[0], *down]
    return shapes


def assert_same_model(file, expected, **options):
    model = accepted(file, dummy=True, **options)["model"]
    assert tensor_shapes(model["modules"]) == expected["shapes"], file
    assert (model["windows"], model["tied"]) == (expected["windows"], expected["tied"]), file
    for key in ("epsilon", "rope_scale"):
        assert np.float32(model[key]) == np.float32(expected[key]), file
    # Torch's vectorised powf may miss the nearest float by one, which a division can make two.
    ours, theirs = np.float32(model["frequencies"]), np.float32(expected["frequencies"])
    np.testing.assert_array_max_ulp(ours, theirs, 2)


def test_defaults_and_spellings_give_the_model_that_transformers_builds(tmp_path):
    files = write_corners(tmp_path)
    for name, expected in read_expected("model-corners", [tmp_path]).items():
        assert_same_model(files[name], expected)


@pytest.mark.skipif(not real_model_configs(), reason=f"no {REAL_MODEL_CONFIGS}")
def test_published_configs_match_transformers_or_are_refused_by_name():
    expected = read_expected("model-configs", [REAL_MODEL_CONFIGS])
    for name, file in real_model_configs().items():
        config = json.loads(file.read_text())
        if config.get("quantization_config", {}).get("bits") == 3:
            assert_refused(["quantization_config", "gptq", "bits is 3"], file)
        else:
            assert_same_model(file, expected[name])


@pytest.mark.skipif(not newer_model_configs(), reason=f"no {NEWER_MODELS}")
def test_published_configs_of_newer_models_match_transformers():
    for name, expected in read_expected("newer-model-configs", [NEWER_MODELS]).items():
        assert_same_model(newer_model_configs()[name], expected)


def test_rope_scaling_can_be_overridden_and_keeps_the_models_theta(tmp_path):
    files = write_corners(tmp_path)
    expected = read_expected("model-corners", [tmp_path])["yarn"]
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8192}
    assert_same_model(files["yarn-betas"], expected, rope_scaling=json.dumps(scaling))
    longer = accepted(files["yarn"], dummy=True, rope_scaling=json.dumps(scaling | {"factor": 8}))
    assert longer["model"]["max_positions"] == 65536
    for text in ("yarn", "4", '{"factor": 4}', '{"type": "ntk"}', '{"type": "linear"}'):
        assert_refused(["--rope-scaling"], files["yarn"], rope_scaling=text)


QWEN3_MOE = {"model_type": "qwen3_moe", "norm_topk_prob": True}
BAD_CONFIGS = {
    "family": ({"model_type": "gemma"}, "gemma"),
    "no-family": ({"model_type": None}, "model_type is missing"),
    "activation": ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
    "bidirectional": ({"is_causal": False}, "is_causal"),
    "unlike-layers": ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
    "other-weights": ({"transformers_weights": "ema.safetensors"}, "ema.safetensors"),
    "quantized": ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    "few-experts": ({"model_type": "mixtral", "num_local_experts": 1}, "num_experts_per_tok"),
    "raw-shares": ({"model_type": "qwen3_moe"}, "norm_topk_prob"),
    "dense-layers": (QWEN3_MOE | {"mlp_only_layers": [0]}, "mlp_only_layers"),
    "sparse-step": (QWEN3_MOE | {"decoder_sparse_step": 2}, "decoder_sparse_step"),
    "many-experts": (QWEN3_MOE | {"num_experts": 513}, "num_experts"),
    "dynamic-rope": ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
    "partial-rope": ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    "bare-llama3": ({"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor"),
    "no-width": ({"hidden_size": None}, "hidden_size is missing"),
    "wide": ({"intermediate_size": 2**32 + 8}, "intermediate_size"),
    "deep": ({"num_hidden_layers": 257}, "num_hidden_layers"),
    "no-heads": ({"num_attention_heads": 0}, "num_attention_heads"),
    "uneven-groups": ({"num_key_value_heads": 5}, "num_key_value_heads"),
    "wide-heads": ({"head_dim": 514}, "head_dim"),
    "odd-heads": ({"head_dim": 63}, "head_dim"),
    "layer-type": ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
    "few-layer-types": ({"layer_types": ["full_attention"]}, "layer_types"),
}


@cases("changes, word", BAD_CONFIGS)
def test_a_config_that_cannot_be_served_is_refused_by_key(tmp_path, changes, word):
    write_json(tmp_path / "config.json", CORNERS["qwen2-defaults"] | changes)
    assert_refused(["config.json", word], tmp_path)


LARGEST = {
    "num_hidden_layers": 256,
    "num_attention_heads": 256,
    "num_local_experts": 512,
    "head_dim": 512,
    "hidden_size": 65_536,
    "intermediate_size": 262_144,
    "vocab_size": 2_097_152,
    "max_position_embeddings": 16_777_216,
}


@pytest.mark.parametrize("key, limit", LARGEST.items())
def test_a_size_past_its_limit_is_refused_with_the_figure(tmp_path, key, limit):
    config = CORNERS["qwen2-defaults"] | {"model_type": "mixtral", "head_dim": 64}
    write_json(tmp_path / "config.json", config | {key: limit + 1})
    assert_refused([key, f"to {limit}"], tmp_path)


def test_a_json_file_past_256_mib_is_refused(tmp_path):
    (tmp_path / "config.json").touch()
    os.truncate(tmp_path / "config.json", 256 * 2**20 + 1)
    assert_refused(["config.json", "larger than the limit", "256.0 MiB"], tmp_path)


def test_an_adapter_given_as_the_model_is_recognised(tiny):
    assert_refused(["is an adapter", "--lora-modules"], tiny.adapter("a"))


def test_generation_config_wins_over_config(tiny, tmp_path):
    model = edited(tiny.model(), tmp_path / "model", {"eos_token_id": 7})
    file = model / "generation_config.json"
    file.unlink()
    assert accepted(model)["generation"]["end_tokens"] == [7]
    settings = {"temperature": 0.5, "top_p": 0.75, "top_k": 20, "repetition_penalty": 1.25}
    write_json(file, settings | {"eos_token_id": [3, 10**6, 5]})
    assert accepted(model)["generation"] == settings | {"end_tokens": [3, 5]}
    write_json(file, {"top_p": 7})
    assert_refused(["generation_config.json", "top_p"], model)


def test_every_family_binds_in_its_own_precision(tiny):
    for name, family in FAMILIES.items():
        assert accepted(tiny.model(name))["model"]["dtype"] == family.dtype.lower()


BAD_TENSORS = {
    "missing": ({NORM: ABSENT}, [NORM, "missing"]),
    "missing-head": ({HEAD: ABSENT}, [HEAD, "missing"]),
    "missing-bias": ({"model.layers.1.self_attn.k_proj.bias": ABSENT}, ["1.self_attn.k_proj.bias"]),
    "extra-bias": ({"model.layers.0.mlp.up_proj.bias": np.ones(136)}, ["up_proj.bias", "no place"]),
    "extra-layer": ({"model.layers.3.input_layernorm.weight": np.ones(64)}, ["layers.3"]),
    "shape": ({NORM: np.ones(65)}, [NORM, "[65]", "[64]"]),
}


@cases("changes, words", BAD_TENSORS)
def test_weights_that_do_not_fit_the_config_are_refused_by_name(tiny, tmp_path, changes, words):
    assert_refused(words, edited(tiny.model(UNTIED), tmp_path / "model", tensors=changes))


def test_a_tied_model_may_store_either_matrix_or_both(tiny, tmp_path):
    def stored(name, changes):
        return accepted(edited(tiny.model(TIED), tmp_path / name, tensors=changes, dtype="BF16"))

    plain, table = accepted(tiny.model(TIED)), base_tensors(TIED)[TABLE]
    assert stored("both", {HEAD: table}) == plain
    assert stored("head", {HEAD: table, TABLE: ABSENT}) == plain
    assert stored("buffer", {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32)}) == plain
    assert plain["model"]["tied"] and not stored("apart", {HEAD: -table})["model"]["tied"]


def test_the_fingerprint_follows_every_tensor_and_not_the_sharding(tiny, tmp_path):
    from_shards, tensors = accepted(tiny.model())["fingerprint"], base_tensors("llama3")
    single = edited(tiny.model(UNTIED), tmp_path / "single", None, lambda _: tensors, "BF16")
    write_json(single / "config.json", FAMILIES["llama3"].config)
    assert accepted(single)["fingerprint"] == from_shards
    for name in (TABLE, NORM, "model.layers.2.mlp.down_proj.weight"):
        tuned = edited(single, tmp_path / name, tensors={name: tensors[name] * 2}, dtype="BF16")
        assert accepted(tuned)["fingerprint"] != from_shards


@pytest.mark.parametrize(
    "name, word",
    [
        ("a.gguf", "GGUF"),
        ("pytorch_model.bin", ".bin"),
        ("a.safetensors", INDEX),
        ("a", "no weights"),
    ],
)
def test_other_kinds_of_weights_get_their_own_message(tiny, tmp_path, name, word):
    model = edited(tiny.model(UNTIED), tmp_path / "model")
    (model / "model.safetensors").rename(model / name)
    assert_refused([word], model)


def test_shards_must_be_present_and_in_the_folder(tiny, tmp_path):
    model = edited(tiny.model(), tmp_path / "model")
    shard = next(model.glob("model-00002-*"))
    shard.rename(tmp_path / shard.name)
    assert_refused([shard.name, "missing"], model)
    (model / INDEX).write_text((model / INDEX).read_text().replace(shard.name, f"../{shard.name}"))
    assert_refused([INDEX, "of this folder"], model)


def with_header(text, data):
    return struct.pack("<Q", len(text)) + text.encode() + data


def with_entry(**changes):
    def damage(file):
        header, data = split_safetensors(file)
        return with_header(json.dumps(header | {NORM: header[NORM] | changes}), data)

    return damage


DAMAGE = {
    "empty": (lambda _: b"", "is empty"),
    "pointer": (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut-in-length": (lambda file: file[:5], "cut off"),
    "cut-in-header": (lambda file: file[:100], "cut off"),
    "cut-in-data": (lambda file: file[:-1], "cut off"),
    "trailing": (lambda file: file + b"x", "follow its last tensor"),
    "web-page": (lambda _: b"<!DOCTYPE html><p>Sign in", "not a valid safetensors"),
    "list": (lambda _: with_header("[]", b""), "no object"),
    "repeated": (lambda _: with_header('{"a": {}, "a": {}}', b""), "duplicate"),
    "overlap": (with_entry(data_offsets=[2, 130]), "overlaps"),
    "gap": (with_entry(data_offsets=[2**62, 2**62 + 128]), "gap"),
    "reversed": (with_entry(data_offsets=[128, 0]), "data_offsets"),
    "oversized": (with_entry(shape=[65]), "data_offsets"),
    "wrapping": (with_entry(shape=[2**58 + 1, 64]), "invalid shape"),
    "negative": (with_entry(shape=[-64]), "invalid shape"),
    "integers": (with_entry(dtype="I16"), "type I16"),
    "unknown-type": (with_entry(dtype="Q4"), "Q4"),
}


@cases("damage, word", DAMAGE)
def test_a_damaged_safetensors_file_is_refused_with_its_cause(tiny, tmp_path, damage, word):
    file = edited(tiny.model(UNTIED), tmp_path / "model") / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert_refused([word], file.parent)


def test_a_safetensors_header_past_100_mb_is_refused(tiny, tmp_path):
    file = edited(tiny.model(UNTIED), tmp_path / "model") / "model.safetensors"
    file.write_bytes(struct.pack("<Q", 100_000_001))
    os.truncate(file, 8 + 100_000_001)
    assert_refused([file.name, "larger than the limit", "100 MB"], file.parent)
