"""An adapter is bound whole, or refused with the key or tensor, the reason and the way out."""

import numpy as np
import pytest

from tests.oracle.features import FEATURES, SAVED, TIED, UNTIED
from tests.oracle.older_peft import OLDER_ADAPTERS
from tests.oracle.tiny import Lora
from tests.support.formats import (
    ABSENT,
    CONFIG,
    PREFIX,
    Q_PROJ,
    WEIGHTS,
    accepted,
    assert_refused,
    cases,
    edited,
    read_tensors,
)

A, B = f"{Q_PROJ}.lora_A.weight", f"{Q_PROJ}.lora_B.weight"
TABLE, HEAD = f"{PREFIX}model.embed_tokens", f"{PREFIX}lm_head"
TOKENS = "token_adapter.trainable_tokens_delta"


@pytest.fixture
def plain(tiny, tmp_path):
    """Gives a base, and a plain rank-8 adapter with these changes."""
    source = tiny.adapter("a", UNTIED)
    return lambda *changes: (tiny.model(UNTIED), edited(source, tmp_path / "a", *changes))


@pytest.fixture
def saved(tiny, tmp_path):
    """Gives a feature's base, and the adapter that PEFT saved with these changes."""
    return lambda name, *changes: (
        tiny.model(FEATURES[name].family),
        edited(SAVED / name, tmp_path / name, *changes),
    )


CONVERT = "path_initial_model_for_weight_conversion"
BAD_SETTINGS = [
    ("peft_type", "IA3", ["IA3", "merge"]),
    ("peft_type", None, ["missing"]),
    ("task_type", "TOKEN_CLS", ["TOKEN_CLS", "CAUSAL_LM"]),
    *(
        ("init_lora_weights", start, [start, "changed the base", CONVERT])
        for start in ("pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "lora_ga")
    ),
    ("init_lora_weights", "loftq", ["changed the base", "as it was during training"]),
    ("init_lora_weights", "novel", ["may have changed"]),
    ("layer_replication", [[0, 2], [1, 3]], ["stack of layers", "merge"]),
    ("kasa_config", {"beta": 1}, ["singular values", "merge"]),
    ("use_bdlora", {"nblocks": 2}, ["block-diagonal", "merge"]),
    ("target_parameters", ["experts.up"], ["experts.up", "merge"]),
    ("alora_invocation_tokens", [5], ["mid-prompt", "plain LoRA"]),
    ("use_qalora", True, ["pools", "plain LoRA"]),
    ("arrow_config", {"top_k": 3}, ["routes", "one by one"]),
    ("megatron_config", {"tp": 2}, ["Megatron", "export"]),
    ("use_magic", True, ["--ignore-key use_magic"]),
    ("magic_layer", 0, ["--ignore-key magic_layer"]),
    ("r", 0, ["1 to 512"]),
    ("r", 513, ["1 to 512"]),
    ("r", 8.5, ["integer"]),
    ("r", 4, ["lora_A", "rank 4"]),
    ("lora_alpha", "16", ["number"]),
    ("lora_alpha", float("nan"), ["number"]),
    ("use_rslora", "false", ["true or false"]),
    ("bias", "some", ["lora_only"]),
    ("use_dora", True, ["lora_magnitude_vector", "missing"]),
    ("lora_bias", True, ["lora_B.bias", "missing"]),
    ("target_modules", ["q_proj"], ["k_proj.lora_A", "would ignore"]),
    ("target_modules", "q_proj", ["q_proj.lora_A", "would ignore"]),
    ("target_modules", "(", ["regular expression"]),
    ("target_modules", "(.|.|.)*[!?]", ["too many steps"]),
    ("target_modules", ".*", ["layernorm", "narrow"]),
    ("target_modules", [1], ["strings"]),
    ("layers_to_transform", ["0"], ["integer"]),
    ("rank_pattern", {"q_proj": 600}, ["q_proj", "1 to 512"]),
    ("rank_pattern", {"q_proj": 2}, ["q_proj.lora_A", "rank 2"]),
    ("rank_pattern", dict.fromkeys(map(str, range(8193)), 8), ["8192"]),
    ("alpha_pattern", {"q_proj": None}, ["q_proj", "number"]),
    ("modules_to_save", ["lm_head"], ["lm_head.weight", "missing"]),
    ("trainable_token_indices", [3], [TOKENS, "missing"]),
    ("trainable_token_indices", [-1], ["token ids"]),
    ("trainable_token_indices", {"o_proj": [1]}, ["o_proj", "embed_tokens and lm_head"]),
]


@pytest.mark.parametrize("key, value, words", BAD_SETTINGS)
def test_a_setting_that_cannot_be_honoured_is_refused(plain, key, value, words):
    assert_refused([key, *words], *plain({key: value}))


def poisoned(name, value):
    def change(tensors):
        tensors[name] = tensors[name].copy()
        tensors[name].flat[-1] = value
        return tensors

    return change


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


BAD_TENSORS = {
    "none": (lambda _: {}, ["no tensors"]),
    "missing-b": ({B: ABSENT}, ["q_proj.lora_B.weight", "missing"]),
    "missing-module": ({A: ABSENT, B: ABSENT}, ["q_proj.lora_A.weight", "missing"]),
    "stray": ({f"{Q_PROJ}.lora_E": np.ones(8)}, ["lora_E", "save_pretrained"]),
    "classifier": ({f"{PREFIX}score.weight": np.ones((2, 64))}, ["score.weight", "no module"]),
    "foreign-prefix": (renamed(".model.layers", ".language_model.layers"), ["language_model"]),
    "deeper-base": (renamed("layers.2", "layers.3"), ["layers.3", "3 layers"]),
    "fused": (renamed("q_proj", "qkv_proj"), ["qkv_proj", "no module"]),
    "wider-base": ({A: np.ones((8, 96))}, [A, "[8, 96]", "[8, 64]", "another base"]),
    "ungathered": ({A: np.ones(0)}, [A, "ZeRO-3"]),
    "two-spellings": ({f"{Q_PROJ}.lora_A.default.weight": np.ones((8, 64))}, [A, "different"]),
    "unasked-magnitude": ({f"{Q_PROJ}.lora_magnitude_vector": np.ones(64)}, ["use_dora"]),
    "unasked-b-bias": ({f"{Q_PROJ}.lora_B.bias": np.ones(64)}, ["lora_bias"]),
    "unasked-tokens": ({f"{TABLE}.{TOKENS}": np.ones((1, 64))}, [TOKENS, "lists 0 tokens"]),
    "foreign-bias": ({f"{HEAD}.bias": np.ones(352)}, ["lm_head.bias", "base lacks"]),
    "whole-projection": ({f"{Q_PROJ}.weight": np.ones((64, 64))}, ["q_proj.weight", "merge"]),
    "nan": (poisoned(A, np.nan), [A, "NaN", "earlier checkpoint"]),
    "infinite": (poisoned(B, -np.inf), [B, "infinite"]),
}


@cases("changes, words", BAD_TENSORS)
def test_a_tensor_that_cannot_be_bound_is_refused(plain, changes, words):
    assert_refused(words, *plain(None, changes))


@pytest.mark.parametrize(
    "feature, name",
    [
        ("dora", f"{Q_PROJ}.lora_magnitude_vector"),
        ("bias-all", f"{Q_PROJ}.base_layer.bias"),
        ("lora-bias-unbiased-base", f"{HEAD}.lora_B.bias"),
        ("saved-norms", f"{PREFIX}model.norm.weight"),
        ("saved-embeddings", f"{HEAD}.weight"),
        ("embeddings", f"{TABLE}.base_layer.weight"),
        ("trainable-tokens", f"{TABLE}.{TOKENS}"),
    ],
)
def test_nan_is_found_in_every_kind_of_tensor(saved, feature, name):
    assert_refused([name, "NaN"], *saved(feature, None, poisoned(name, np.nan)))


def test_a_value_beyond_f16_is_refused_only_in_f16(plain):
    model, adapter = plain(None, poisoned(B, 65520))
    assert_refused([B, "f16", "--dtype bf16"], model, adapter, dtype="f16")
    accepted(model, adapter, dtype="bf16")


def test_only_an_unknown_key_can_be_overruled(plain, tmp_path):
    model, adapter = plain({"use_magic": True})
    assert_refused(["use_magic"], model, adapter, ignore_key="use")
    assert "use_magic" in accepted(model, adapter, ignore_key="use_magic")["warnings"][0]
    pooled = edited(adapter, tmp_path / "pooled", {"use_magic": False, "use_qalora": True})
    assert_refused(["use_qalora"], model, pooled, ignore_key="use_qalora")


def test_the_notes_of_trainers_change_nothing(tiny, plain):
    notes = {
        "unsloth_training_method": "qlora",
        "unsloth_load_in_4bit": True,
        "nvfp4_merge_aware": {"scale_mode": "fresh"},
        "lora_dtype": "bfloat16",
        "lorap_lr_ratio": 16.0,
        "lorap_emb_lr": 1e-6,
    }
    assert accepted(*plain(notes)) == accepted(tiny.model(UNTIED), tiny.adapter("a", UNTIED))


@pytest.mark.parametrize(
    "name, config, tensors",
    [
        ("both-saved", {"peft_version": "0.22.0"}, None),
        ("embedding-targeted", {"peft_version": "0.22.0"}, None),
        ("embedding-saved", None, lambda old: {k: v for k, v in old.items() if HEAD not in k}),
    ],
)
def test_a_pair_that_its_peft_would_have_tied_must_be_tied(tiny, tmp_path, name, config, tensors):
    adapter = edited(OLDER_ADAPTERS[name], tmp_path / name, config, tensors)
    assert_refused(["lm_head"], tiny.model(TIED), adapter)


def test_a_development_build_of_peft_may_tie_more_than_its_release(tiny, saved):
    name = "embeddings-kept-tied"
    early = accepted(*saved(name, {"peft_version": "0.18.2.dev0"}))
    assert early == accepted(tiny.model(TIED), SAVED / name)


def test_added_tokens_need_room(saved):
    model, adapter = saved("added-tokens")
    assert_refused(["adds 5 tokens", "--max-added-tokens 5"], model, adapter, max_added_tokens=4)
    assert accepted(model, adapter, max_added_tokens=5)["vocab"] == 325


def test_added_tokens_need_rows_in_the_head_too(plain):
    changes = {"trainable_token_indices": [352]}, {f"{TABLE}.{TOKENS}": np.ones((1, 64))}
    assert_refused(["token 352", "lm_head", "save_embedding_layers"], *plain(*changes))


def test_a_tied_pair_cannot_hold_two_values(saved):
    model, adapter = saved("embeddings-tied", None, {f"{HEAD}.weight": np.ones((320, 72))})
    assert_refused(["lm_head.weight", "ties them", "modules_to_save"], model, adapter)


@pytest.mark.parametrize("feature", ["dora", "bias-all"])
def test_dummy_weights_refuse_what_needs_the_real_ones(saved, feature):
    assert_refused(["--load-format dummy"], *saved(feature), dummy=True)


def test_another_bases_adapter_is_refused(tiny):
    assert_refused(["another base"], tiny.model("llama3"), tiny.adapter("a", UNTIED))


def test_a_broken_folder_says_what_it_lacks(plain, tmp_path):
    model, adapter = plain()
    weights = (adapter / WEIGHTS).read_bytes()
    (adapter / WEIGHTS).write_bytes(weights[:-3])
    assert_refused([WEIGHTS, "cut off"], model, adapter)
    (adapter / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused([WEIGHTS, "git lfs pull"], model, adapter)
    (adapter / CONFIG).write_text('{"r": 8,')
    assert_refused([CONFIG, "not valid JSON"], model, adapter)
    (adapter / WEIGHTS).unlink()
    assert_refused([WEIGHTS, "adapter_model.bin"], model, adapter)
    assert_refused([CONFIG, "save_pretrained"], model, tmp_path)
    assert_refused([CONFIG, "whole model"], model, model)
    assert_refused(["no such file"], model, tmp_path / "absent")


def test_an_untrained_adapter_imports_with_a_warning(tiny, tmp_path):
    model, untrained = tiny.model(), tiny.adapter("a", lora=Lora(strength=0))
    (warning,) = accepted(model, untrained)["warnings"]
    assert "does nothing" in warning
    assert not read_tensors(untrained / WEIGHTS)[B].any()
    trained = edited(untrained, tmp_path / "a", tensors=poisoned(B, 1e-3))
    assert accepted(model, trained)["warnings"] == []


@pytest.mark.parametrize(
    "served, warns",
    [
        ("acme/Tiny-8B", False),
        ("/models/tiny-8b/", False),
        ("/cache/models--acme--Tiny-8B/snapshots/0123", False),
        ("acme/Tiny-8B-Instruct", True),
    ],
)
def test_another_declared_base_is_only_a_warning(plain, served, warns):
    summary = accepted(*plain({"base_model_name_or_path": "acme/Tiny-8B"}), base_name=served)
    assert summary["declared_base"] == "acme/Tiny-8B"
    assert ["acme/Tiny-8B'" in warning for warning in summary["warnings"]] == [True] * warns
