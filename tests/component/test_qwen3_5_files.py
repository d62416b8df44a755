"""Qwen3.5's checkpoints and adapters, in each layout that they are saved in."""

from functools import cache, partial

import numpy as np
import pytest

from tests.oracle.architectures import replay
from tests.oracle.qwen3_5 import EXPERT_TARGETS, as_tinker_saves_it, per_expert, with_fused_experts
from tests.support.formats import ABSENT, PREFIX, accepted, assert_refused, cases, edited

NET = "model.language_model.layers.1.linear_attn"
MOE = "qwen3.5-moe"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(partial(replay, tmp_path_factory.mktemp("qwen3.5")))


BAD_CHECKPOINTS = {
    "no-decay": ({f"{NET}.A_log": ABSENT}, ["linear_attn.A_log is missing"]),
    "few-biases": ({f"{NET}.dt_bias": np.ones(5)}, [f"{NET}.dt_bias", "[5]"]),
    "flat-convolution": ({f"{NET}.conv1d.weight": np.ones((256, 4))}, ["conv1d", "[256, 1, 4]"]),
    "biased-convolution": ({f"{NET}.conv1d.bias": np.ones(256)}, ["conv1d.bias", "no place"]),
}


@cases("changes, words", BAD_CHECKPOINTS)
def test_a_checkpoint_that_does_not_fit_is_refused(files, tmp_path, changes, words):
    assert_refused(words, edited(files("qwen3.5").model, tmp_path / "model", tensors=changes))


def test_fused_and_separate_experts_are_one_base(files, tmp_path):
    model = files(MOE).model
    assert accepted(
        edited(model, tmp_path / "a", tensors=with_fused_experts, dtype="BF16")
    ) == accepted(model)


def test_an_adapter_from_the_causal_model_is_the_same_version(files, tmp_path):
    def causal(tensors):
        return {
            n.replace(".language_model", ""): v for n, v in tensors.items() if "visual" not in n
        }

    found = files("qwen3.5")
    own = accepted(found.model, found.adapters["linear"])
    renamed = edited(found.adapters["linear"], tmp_path / "a", tensors=causal)
    assert accepted(found.model, renamed)["digest"] == own["digest"]
    assert own["targets"] == (
        "in_proj_qkv,q_proj,k_proj,v_proj,out_proj,o_proj,gate_proj,up_proj,down_proj,"
        "in_proj_z,in_proj_b,in_proj_a"
    )


def test_factors_for_each_expert_are_the_same_version_as_fused_ones(files, tmp_path):
    model, fused = files(MOE).model, files(MOE).adapters["experts"]
    config = {"target_modules": EXPERT_TARGETS, "target_parameters": ABSENT}
    apart = edited(fused, tmp_path / "apart", config, per_expert)
    assert accepted(model, apart)["digest"] == accepted(model, fused)["digest"]
    last = f"{PREFIX}model.language_model.layers.1.mlp.experts.6.up_proj"
    without = dict.fromkeys([f"{last}.lora_A.weight", f"{last}.lora_B.weight"], ABSENT)
    assert_refused(
        ["experts.6.up_proj", "missing"], model, edited(apart, tmp_path / "b", tensors=without)
    )


def test_an_adapter_on_the_convolution_is_refused_as_that(files, tmp_path):
    found, path = files("qwen3.5"), f"{PREFIX}{NET}.conv1d"
    factors = {
        f"{path}.lora_A.weight": np.ones((5, 256, 4)),
        f"{path}.lora_B.weight": np.ones((256, 5, 1)),
    }
    adapter = edited(
        found.adapters["linear"],
        tmp_path / "a",
        {"target_modules": [f"{NET}.conv1d"]},
        lambda _: factors,
    )
    assert_refused([f"{NET}.conv1d", "no convolution"], found.model, adapter)


@pytest.mark.parametrize("name, shape", [("A_log", 8), ("conv1d.weight", (256, 1, 4))])
def test_a_saved_parameter_is_not_blamed_on_another_base(files, tmp_path, name, shape):
    found, saved = files("qwen3.5"), {f"{PREFIX}{NET}.{name}": np.ones(shape)}
    adapter = edited(found.adapters["linear"], tmp_path / "a", tensors=saved)
    assert_refused([name, "modules_to_save"], found.model, adapter)


def test_tinkers_parts_of_a_fused_layer_keep_their_rank_and_come_together(files, tmp_path):
    found = files("qwen3.5")
    tinker = edited(found.adapters["linear"], tmp_path / "a", tensors=as_tinker_saves_it)
    assert accepted(found.model, tinker)["rank"] == 5
    part = f"{PREFIX}model.layers.1.linear_attn.in_proj_k.lora_B.weight"
    assert_refused(
        ["layers.1.linear_attn", "missing"],
        found.model,
        edited(tinker, tmp_path / "b", tensors={part: ABSENT}),
    )
    assert_refused(
        [part, "shape"],
        found.model,
        edited(tinker, tmp_path / "c", tensors={part: np.ones((256, 5))}),
    )
