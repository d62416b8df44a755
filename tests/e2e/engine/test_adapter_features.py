"""Adapters that PEFT saved with each of its features answer as they do in PEFT."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.oracle.cases import BASE, NEW_TOKENS, plain_adapters, read_expected, read_unchecked
from tests.oracle.families import FAMILIES
from tests.oracle.features import (
    ADDED_END,
    BASES,
    CHAT_MESSAGE,
    FEATURES,
    PLAIN,
    TIED,
    feature_adapters,
    feature_inputs,
)
from tests.oracle.older_peft import OLDER_ADAPTERS
from tests.oracle.real_configs import REAL_CONFIGS, base_for, real_configs, write_real_adapter
from tests.support.answers import Comparison
from tests.support.daemon import Daemon


def on_their_bases(names):
    """With `--dist loadgroup`, each base's daemon then starts in one process only."""
    return [pytest.param(name, marks=pytest.mark.xdist_group(BASES[name])) for name in names]


with_added_tokens = pytest.mark.parametrize(
    "name", on_their_bases(name for name, feature in FEATURES.items() if feature.adds_tokens)
)


@pytest.fixture(scope="module")
def served(tiny):
    """Gives a base's daemon, which has all its adapters, and the expected values of them all."""
    with ExitStack() as running:

        @cache
        def start(family):
            plain = plain_adapters(tiny, family)
            expected = read_expected(family, [tiny.model(family), *plain.values()])
            expected |= read_expected(f"features-{family}", feature_inputs(tiny, family))
            adapters = {PLAIN: plain[PLAIN]} | feature_adapters(family)
            daemon = Daemon(tiny.model(family), "--max-num-batched-tokens", 512, adapters=adapters)
            return running.enter_context(daemon), expected

        yield start


@pytest.mark.parametrize("name", on_their_bases(BASES))
def test_feature_matches_peft_beside_a_plain_adapter_and_the_base(served, name):
    daemon, expected = served(BASES[name])
    comparison = Comparison(daemon, {model: expected[model] for model in (name, PLAIN, BASE)})
    for model in comparison.expected:
        daemon.complete([1], model=model, max_tokens=1)  # So that none waits for its load.

    steps = comparison.all_at_once("in a mixed batch", echo=True, cache_salt=name)

    # Each model is in NEW_TOKENS steps at least, so in this few some step had all three.
    assert 2 * steps < 3 * NEW_TOKENS


@with_added_tokens
def test_own_tokenizer_and_template_apply_to_the_adapters_requests_only(served, name):
    daemon, expected = served(BASES[name])
    chat = expected[name]["chat"]

    def prompt(model):
        reply = daemon.chat(CHAT_MESSAGE, model=model, max_tokens=1, return_token_ids=True)
        return reply["prompt_token_ids"]

    assert prompt(name) == chat["own_prompt"]
    assert prompt(PLAIN) == prompt(BASE) == chat["base_prompt"]


@with_added_tokens
def test_added_tokens_can_be_generated_and_the_adapters_end_token_stops(served, name):
    daemon, expected = served(BASES[name])

    def forced(text):
        bias = {expected[name]["chat"]["added"][text]: 100}
        choice = daemon.complete("Hi", model=name, max_tokens=2, logit_bias=bias)["choices"][0]
        return choice["text"], choice["finish_reason"]

    assert forced("<sql>") == ("<sql><sql>", "length")
    assert forced(ADDED_END) == ("", "stop")


@with_added_tokens
def test_each_model_takes_the_token_ids_of_its_own_vocabulary(served, name):
    daemon, _ = served(BASES[name])
    base_size = FAMILIES[BASES[name]].config["vocab_size"]

    def status(model, token):
        body = {"model": model, "prompt": [token], "max_tokens": 1}
        return daemon.post("/v1/completions", body).status

    for model, size in {name: FEATURES[name].vocabulary, PLAIN: base_size, BASE: base_size}.items():
        assert (status(model, size - 1), status(model, size)) == (200, 400), model


def test_ensure_weight_tying_means_what_it_did_to_the_peft_that_saved_it(tiny, serve):
    expected = read_expected("older-peft", [tiny.model(TIED), *OLDER_ADAPTERS.values()])
    daemon = serve(tiny.model(TIED), adapters=OLDER_ADAPTERS)
    Comparison(daemon, expected).all_at_once("in a mixed batch", echo=True)


needs_real_configs = pytest.mark.skipif(not real_configs(), reason=f"no {REAL_CONFIGS}")


@needs_real_configs
def test_every_published_lora_configuration_matches_peft(tiny, serve, tmp_path):
    folders = {
        name: write_real_adapter(tmp_path / name, name, record["shapes"])
        for name, record in read_unchecked("real-configs")["models"].items()
    }
    expected = read_expected("real-configs", folders.values())
    bases = {name: base_for(c) for name, c in real_configs().items() if c["peft_type"] == "LORA"}
    assert bases.keys() == expected.keys(), "run `make oracle`"
    for family in sorted(set(bases.values())):
        adapters = {name: folders[name] for name in bases if bases[name] == family}
        daemon = serve(tiny.model(family), adapters=adapters)
        comparison = Comparison(daemon, {name: expected[name] for name in adapters})
        comparison.all_at_once("in a mixed batch", echo=True)


@needs_real_configs
def test_published_configurations_of_other_methods_are_refused_by_name(tiny, tmp_path):
    others = {name: c for name, c in real_configs().items() if c["peft_type"] != "LORA"}
    assert others
    shapes = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A": [8, 64]}
    for name, config in others.items():
        adapters = {name: write_real_adapter(tmp_path / name, name, shapes)}
        log = Daemon(tiny.model(base_for(config)), adapters=adapters).refusal()
        assert "peft_type" in log and config["peft_type"] in log
