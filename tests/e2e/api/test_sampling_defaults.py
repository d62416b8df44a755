"""generation_config.json fills what a request leaves unset: the base's, then the version's."""

import json
import shutil

import pytest

from tests.support.daemon import Daemon
from tests.support.loractl import Loractl, show


def with_defaults(source, folder, **defaults):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


def sample(daemon, model, **fields):
    body = {"model": model, "prompt": [72], "seed": 1, "ignore_eos": True, "return_token_ids": True}
    return daemon.post("/v1/completions", body | fields).ok()["choices"][0]["token_ids"]


def reply_length(daemon, model, **fields):
    reply = daemon.chat("Hello", model=model, ignore_eos=True, **fields)
    return reply["usage"]["completion_tokens"]


@pytest.fixture
def adapters(plain, tmp_path):
    return {"plain": plain["r1"], "narrow": with_defaults(plain["r1"], tmp_path / "one", top_k=1)}


def test_defaults_belong_to_the_version_and_not_to_its_digest(serve, tiny, adapters):
    daemon = serve(tiny.model(), adapters=adapters)
    assert show(daemon, "plain")["digest"] == show(daemon, "narrow")["digest"]
    greedy, random = sample(daemon, "plain", temperature=0), sample(daemon, "plain")
    assert sample(daemon, "narrow") == greedy != random == sample(daemon, "narrow", top_k=-1)
    assert sample(daemon, "narrow:0.9") == sample(daemon, "plain:0.9", top_k=1)

    ctl = Loractl(daemon)
    assert "Added plain@2" in ctl("add", "plain", adapters["narrow"])
    assert '{"top_k":1}' in ctl("show", "plain")
    ctl("merge", "merged", "narrow:1")
    daemon.stop()
    daemon.start()
    assert sample(daemon, "plain") == sample(daemon, "merged") == greedy
    assert sample(daemon, "plain@1") == random


def test_the_daemons_options_come_before_an_adapters_defaults(serve, tiny, adapters):
    tuned = serve(tiny.model(), "--override-generation-config", '{"top_k": 4}', adapters=adapters)
    assert sample(tuned, "narrow") == sample(tuned, "plain", top_k=4)
    assert sample(tuned, "narrow") != sample(tuned, "plain", top_k=1)
    vllm = serve(tiny.model(), "--generation-config", "vllm", adapters=adapters)
    assert sample(vllm, "narrow") == sample(vllm, "plain") != sample(vllm, "plain", top_k=1)


def test_defaults_travel_in_a_manifest_whatever_the_source_says_by_then(
    serve, tiny, adapters, tmp_path
):
    first, second = Loractl(serve(tiny.model(), adapters=adapters)), Loractl(serve(tiny.model()))
    manifest = tmp_path / "catalog.json"
    manifest.write_text(first("export"))
    (adapters["narrow"] / "generation_config.json").write_text('{"top_k": 9}')
    second("apply", manifest)
    assert second("export") == first("export")
    assert sample(second.daemon, "narrow") == sample(second.daemon, "plain", top_k=1)

    manifest.write_text(manifest.read_text().replace('"top_k": 1', '"top_k": 2'))
    assert "other sampling defaults" in second.refused("apply", manifest)


def test_penalties_and_the_length_are_defaults_as_in_vllm(serve, tiny, plain, tmp_path):
    """vLLM's get_diff_sampling_param and get_max_tokens are the reference."""
    penalties = {"presence_penalty": -2, "frequency_penalty": -2}
    model = with_defaults(tiny.model(), tmp_path / "model", max_new_tokens=5, **penalties)
    long = with_defaults(plain["r1"], tmp_path / "long", max_new_tokens=7)
    daemon = serve(model, adapters={"long": long})
    for name in ("base", "long"):
        neutral = sample(daemon, name, presence_penalty=0, frequency_penalty=0)
        assert sample(daemon, name) == sample(daemon, name, **penalties) != neutral
        assert len(neutral) == 16 and reply_length(daemon, name, max_tokens=9) == 9
    assert (reply_length(daemon, "base"), reply_length(daemon, "long")) == (5, 7)

    override = json.dumps({"max_new_tokens": 3} | penalties)
    capped = serve(tiny.model(), "--override-generation-config", override)
    assert reply_length(capped, "base") == reply_length(capped, "base", max_tokens=9) == 3
    assert sample(capped, "base", max_tokens=2) == sample(daemon, "base")[:2]


def test_a_bad_default_is_refused_and_one_that_is_not_applied_is_named(
    serve, tiny, plain, tmp_path
):
    bad = with_defaults(plain["r1"], tmp_path / "bad", top_p=7)
    beams = {"num_beams": 4, "typical_p": 1.0, "suppress_tokens": [7], "do_sample": True}
    ctl = Loractl(serve(with_defaults(tiny.model(), tmp_path / "model", **beams)))
    unapplied = "sets num_beams, suppress_tokens, which lorad does not apply"
    assert unapplied in ctl.daemon.log
    assert unapplied in ctl.run("check", with_defaults(plain["r1"], tmp_path / "b", **beams)).stderr
    message = ctl.refused("add", "bad", bad)
    assert "generation_config.json" in message and "top_p" in message
    log = Daemon(tiny.model(), "--override-generation-config", '{"num_beams": 4}').refusal()
    assert "'num_beams' is not supported" in log
