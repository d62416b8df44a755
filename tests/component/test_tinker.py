"""An adapter as Tinker saves it is the one that Tinker's converter makes of it for PEFT."""

import numpy as np
import pytest

from tests.oracle.tinker import tinker_and_peft
from tests.oracle.tiny import PROJECTIONS, Lora
from tests.support.formats import (
    ABSENT,
    PREFIX,
    WEIGHTS,
    accepted,
    assert_refused,
    cases,
    edited,
    read_tensors,
    unpacked,
)

MIXTURE = "qwen3-moe"
W1 = f"{PREFIX}model.layers.1.mlp.experts.w1"


@pytest.mark.parametrize("targets", [PROJECTIONS, PROJECTIONS[:4], PROJECTIONS[4:]], ids=len)
@pytest.mark.parametrize("family", ["qwen3", MIXTURE])
def test_it_is_the_same_version_whichever_parts_were_trained(tiny, family, targets):
    own, converted = tinker_and_peft(tiny, family, targets)
    assert accepted(tiny.model(family), own) == accepted(tiny.model(family), converted)


def test_a_factor_that_experts_share_is_packed_once(tiny, tmp_path):
    own, converted = tinker_and_peft(tiny, MIXTURE, PROJECTIONS[4:])
    _, modules = unpacked(tiny.model(MIXTURE), own, tmp_path)
    shared_bytes = (tmp_path / "packed").stat().st_size
    for name, values in read_tensors(converted / WEIGHTS).items():
        path, factor = name.removeprefix(PREFIX).removesuffix(".weight").split(".lora_")
        np.testing.assert_array_equal(modules[path][factor.lower()], values)

    apart = tiny.adapter("apart", MIXTURE, Lora(rank=4, targets=PROJECTIONS[4:]))
    unpacked(tiny.model(MIXTURE), apart, tmp_path)
    # Two thirds of these factors are shared, by seven experts; the head's take some of that back.
    assert shared_bytes < 0.65 * (tmp_path / "packed").stat().st_size


def test_its_head_is_refused_on_a_base_with_tied_embeddings(tiny):
    own, converted = tinker_and_peft(tiny, "llama3.2")
    assert_refused(["unembed_tokens", "tied", "lm_head"], tiny.model("llama3.2"), own)
    assert accepted(tiny.model("llama3.2"), converted)["targets"].endswith("lm_head")


BAD_TENSORS = {
    "other-experts": ({f"{W1}.lora_B.weight": np.ones((8, 48, 4))}, [W1, "[8, 48, 4]", "of 7"]),
    "flat": ({f"{W1}.lora_A.weight": np.ones((4, 88))}, [W1, "[4, 88]"]),
    "other-width": ({f"{W1}.lora_A.weight": np.ones((1, 4, 80))}, [W1, "another base"]),
    "half": ({f"{W1}.lora_B.weight": ABSENT}, ["layers.1.mlp.experts.0.gate_proj", "missing"]),
    "fewer-layers": (
        lambda old: {name: values for name, values in old.items() if ".layers.1." not in name},
        ["layers.1.self_attn.q_proj", "missing"],
    ),
}


@cases("changes, words", BAD_TENSORS)
def test_tensors_that_do_not_fit_are_refused(tiny, tmp_path, changes, words):
    own, _ = tinker_and_peft(tiny, MIXTURE)
    assert_refused(words, tiny.model(MIXTURE), edited(own, tmp_path / "a", tensors=changes))
