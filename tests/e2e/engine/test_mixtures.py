"""Mixtures of experts answer as transformers and PEFT do, in either layout of their files."""

from itertools import product

import numpy as np
import pytest

from tests.oracle.cases import read_expected
from tests.oracle.mixtures import MANY_EXPERTS, MIXTURES, fused_model, mixture_adapters
from tests.oracle.tiny import PROJECTIONS, Lora
from tests.support.answers import compare_briefly
from tests.support.formats import PREFIX, accepted, assert_refused, cases, edited

QWEN = "qwen3-moe"
EXPERTS = "model.layers.1.mlp.experts"


def compare(tiny, serve, family, model):
    adapters = mixture_adapters(tiny, family)
    expected = read_expected(family, [tiny.model(family), *adapters.values()])
    flags = "--threads", 2, "--max-num-batched-tokens", 1024
    return compare_briefly(serve, expected, model, *flags, adapters=adapters)


@pytest.mark.parametrize("family", [*MIXTURES, MANY_EXPERTS])
def test_answers_match_alone_and_in_a_mixed_batch(tiny, serve, family):
    comparison = compare(tiny, serve, family, tiny.model(family))
    comparison.one_by_one("alone", echo=True)
    comparison.all_at_once("in a mixed batch", echo=True, cache_salt="mixed")
    adapter_count = len(comparison.expected) - 1
    assert comparison.daemon.status()["totals"]["max_step_adapters"] == adapter_count


def test_a_checkpoint_with_fused_experts_answers_alike(tiny, serve):
    compare(tiny, serve, QWEN, fused_model(tiny, QWEN)).all_at_once("fused", echo=True)


@pytest.mark.parametrize("family", MIXTURES)
def test_both_layouts_of_a_checkpoint_are_one_base(tiny, family):
    assert accepted(fused_model(tiny, family)) == accepted(tiny.model(family))


BAD_FUSED = {
    "transposed": (
        lambda old: old | {f"{EXPERTS}.down_proj": old[f"{EXPERTS}.down_proj"].swapaxes(1, 2)},
        [f"{EXPERTS}.down_proj", "[7, 48, 88]", "[7, 88, 48]"],
    ),
    "twice": (
        {f"{EXPERTS}.6.up_proj.weight": np.ones((48, 88))},
        [f"{EXPERTS}.6.up_proj.weight", f"{EXPERTS}.gate_up_proj", "same weight"],
    ),
    "another-expert": ({f"{EXPERTS}.7.up_proj.weight": np.ones((48, 88))}, ["7.up", "no place"]),
}


@cases("changes, words", BAD_FUSED)
def test_fused_experts_that_do_not_fit_are_refused(tiny, tmp_path, changes, words):
    assert_refused(words, edited(fused_model(tiny, QWEN), tmp_path / "model", tensors=changes))


def test_fused_experts_that_are_quantized_are_refused_as_that(tiny, tmp_path):
    file = edited(fused_model(tiny, QWEN), tmp_path / "model") / "model.safetensors"
    entry = f'"{EXPERTS}.down_proj": {{"dtype": '.encode()
    file.write_bytes(file.read_bytes().replace(entry + b'"BF16"', entry + b' "I16"'))
    assert_refused([f"{EXPERTS}.down_proj", "I16", "a tensor for each projection"], file.parent)


@pytest.mark.parametrize(
    ("family", "experts"), [("mixtral", "w1,w3,w2"), (QWEN, "gate_proj,up_proj,down_proj")]
)
def test_both_namings_report_the_same_targets(tiny, family, experts):
    adapters = mixture_adapters(tiny, family)
    for name in "fused", "per-expert":
        targets = accepted(tiny.model(family), adapters[name])["targets"]
        assert targets == f"q_proj,k_proj,v_proj,o_proj,{experts},gate"


def test_a_config_may_list_every_module_of_a_large_mixture(tiny, tmp_path):
    """A merge's does. These 8,448 paths are more than a list may have of other entries."""
    model = edited(tiny.model(MANY_EXPERTS), tmp_path / "model", {"num_hidden_layers": 22})
    plain = tiny.adapter("q", MANY_EXPERTS, Lora(targets=("q_proj",), layers=(0,)))
    own = "model.layers.0.self_attn.q_proj"
    paths = [
        f"model.layers.{layer}.mlp.experts.{expert}.{name}"
        for layer, expert, name in product(range(22), range(128), PROJECTIONS[4:])
    ]
    config = {
        "target_modules": [*paths, own],
        "exclude_modules": paths,
        "r": 3,
        "rank_pattern": dict.fromkeys([*paths, own], 8),
    }
    listed = edited(plain, tmp_path / "adapter", config)
    digests = [accepted(model, folder, dummy=True)["digest"] for folder in (listed, plain)]
    assert digests[0] == digests[1]


def test_fused_factors_that_do_not_fit_are_refused(tiny, tmp_path):
    model, down = tiny.model("mixtral"), mixture_adapters(tiny, "mixtral")["fused-down"]
    path = f"{PREFIX}model.layers.0.mlp.experts"
    a, b = f"{path}.lora_A.weight", f"{path}.lora_B.weight"
    swapped = edited(down, tmp_path / "a", tensors=lambda old: old | {a: old[b].T, b: old[a].T})
    assert_refused([path, "PEFT 0.18"], model, swapped)
    ragged = edited(down, tmp_path / "b", tensors=lambda old: old | {b: old[b][:, 1:]})
    assert_refused([b, "shape"], model, ragged)
    assert_refused(["rank 5"], model, edited(down, tmp_path / "c", {"r": 5}))
    assert_refused(["use_dora", "forbids"], model, edited(down, tmp_path / "d", {"use_dora": True}))
    assert_refused(["target_parameters", "mixture"], tiny.model(), down)
