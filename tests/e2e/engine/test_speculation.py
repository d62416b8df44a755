"""`--speculative-ngram` saves steps and changes no answer."""

import pytest

from tests.oracle.cases import F32_TOLERANCE, NEW_TOKENS, plain_adapters, read_expected
from tests.support.answers import Comparison
from tests.support.daemon import DTYPE, Daemon

SPECULATE = ("--speculative-ngram", 6)
exact = pytest.mark.skipif(DTYPE != "f32", reason="in 16 bits a near tie depends on the batch")


@pytest.mark.parametrize("family", ["llama3", "qwen2-window"])
def test_greedy_answers_match_peft_with_drafts_accepted_and_rejected(tiny, serve, family):
    adapters = plain_adapters(tiny, family)
    expected = read_expected(family, [tiny.model(family), *adapters.values()])
    daemon = serve(tiny.model(family), *SPECULATE, "--page-tokens", 4, adapters=adapters)
    comparison = Comparison(daemon, expected)

    comparison.one_by_one("with drafts")
    alone = daemon.status()["totals"]
    assert 0 < alone["accepted_tokens"] < alone["drafted_tokens"]

    # The pages that drafts filled are in the prefix cache, and must hold no rejected token's KV.
    for model, case in comparison.cases():
        path = [top[0] for top in case["top_tokens"]]
        reply = daemon.complete(case["prompt"] + path[:-1], model=model, max_tokens=1, logprobs=0)
        if DTYPE == "f32":
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            assert cached == (len(case["prompt"]) + NEW_TOKENS - 2) // 4 * 4
            found = reply["choices"][0]["logprobs"]["token_logprobs"][0]
            assert found == pytest.approx(case["top_logprobs"][-1][0], abs=F32_TOLERANCE)


@pytest.fixture(scope="module")
def daemons(tiny):
    with Daemon(tiny.model()) as plain, Daemon(tiny.model(), *SPECULATE) as speculating:
        yield plain, speculating


@exact
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 2},
        {"frequency_penalty": 0.5, "presence_penalty": 0.5},
        {"temperature": 1, "repetition_penalty": 1.05},
        {"temperature": 1, "min_tokens": 40, "stop_token_ids": [72]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_seeded_and_penalized_answers_do_not_change(daemons, settings):
    # The bias leaves three tokens to choose from, so that drafts are often right.
    fields = {
        "max_tokens": 96,
        "n": 3,
        "seed": 5,
        "logit_bias": {"70": 50, "71": 50, "72": 50},
        "logprobs": 0,
        "return_token_ids": True,
    }
    accepted = daemons[1].status()["totals"]["accepted_tokens"]
    plain, speculated = (daemon.complete([70, 71], **fields | settings) for daemon in daemons)
    assert daemons[1].status()["totals"]["accepted_tokens"] > accepted
    assert daemons[0].status()["totals"]["drafted_tokens"] == 0
    for ours, theirs in zip(speculated["choices"], plain["choices"], strict=True):
        assert ours["token_ids"] == theirs["token_ids"]
        assert ours["finish_reason"] == theirs["finish_reason"]
        logprobs = pytest.approx(theirs["logprobs"]["token_logprobs"], abs=F32_TOLERANCE)
        assert ours["logprobs"]["token_logprobs"] == logprobs
