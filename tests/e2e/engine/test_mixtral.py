"""Mixtral answers as transformers and PEFT do, with adapters in either naming."""

from tests.oracle.cases import read_expected
from tests.oracle.mixtral import FAMILY, SAVED, mixtral_adapters
from tests.support.answers import compare_briefly
from tests.support.formats import PREFIX, accepted, assert_refused, edited


def test_answers_match_alone_and_in_a_mixed_batch(tiny, serve):
    model, adapters = tiny.model(FAMILY), mixtral_adapters(tiny)
    expected = read_expected("mixtral", [model, *adapters.values()])
    flags = "--threads", 2, "--max-num-batched-tokens", 1024
    comparison = compare_briefly(serve, expected, model, *flags, adapters=adapters)
    comparison.one_by_one("alone", echo=True)
    comparison.all_at_once("in a mixed batch", echo=True, cache_salt="mixed")
    assert comparison.daemon.status()["totals"]["max_step_adapters"] == len(adapters)


def test_both_namings_report_the_same_targets(tiny):
    for adapter in SAVED, mixtral_adapters(tiny)["per-expert"]:
        targets = accepted(tiny.model(FAMILY), adapter)["targets"]
        assert targets == "q_proj,k_proj,v_proj,o_proj,w1,w3,w2,gate"


def test_fused_factors_that_do_not_fit_are_refused(tiny, tmp_path):
    model, down = tiny.model(FAMILY), mixtral_adapters(tiny)["fused-down"]
    path = f"{PREFIX}model.layers.0.mlp.experts"
    a, b = f"{path}.lora_A.weight", f"{path}.lora_B.weight"
    swapped = edited(down, tmp_path / "a", tensors=lambda old: old | {a: old[b].T, b: old[a].T})
    assert_refused([path, "PEFT 0.18"], model, swapped)
    ragged = edited(down, tmp_path / "b", tensors=lambda old: old | {b: old[b][:, 1:]})
    assert_refused([b, "shape"], model, ragged)
    assert_refused(["rank 5"], model, edited(down, tmp_path / "c", {"r": 5}))
    assert_refused(["use_dora", "forbids"], model, edited(down, tmp_path / "d", {"use_dora": True}))
    assert_refused(["target_parameters", "mixture"], tiny.model(), down)
