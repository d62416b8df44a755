"""Freed windows and saved states change no answer, and every view of the pool accounts for them.

The daemons here have small pages, short steps and drafts, so that each request crosses many edges.
"""

import os
import signal

import pytest

from tests.oracle.cases import F32_TOLERANCE, NEW_TOKENS, plain_adapters, read_expected
from tests.support.answers import Comparison, cached_tokens, request_body
from tests.support.daemon import BASE, DEVICE, DTYPE, Daemon, wait_until
from tests.support.loractl import Loractl, check_ledger
from tests.support.metrics import Scrape
from tests.support.programs import plan
from tests.support.screen import Screen

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has one group, of full KV")

GROUPS = {"qwen2-window": ["full", "window"]}
PAGE_TOKENS = 4
ADAPTER = "r5"
FLAGS = (
    *("--page-tokens", PAGE_TOKENS),
    *("--max-num-batched-tokens", 24, "--max-num-seqs", 12),
    *("--speculative-ngram", 6),
    *("--max-model-len", 280),
)


def start(tiny, family, *flags):
    adapters = plain_adapters(tiny, family)
    expected = read_expected(family, [tiny.model(family), *adapters.values()])
    daemon = Daemon(tiny.model(family), *FLAGS, *flags, adapters={ADAPTER: adapters[ADAPTER]})
    return Comparison(daemon, {name: expected[name] for name in (BASE, ADAPTER)})


@pytest.fixture(scope="module", params=GROUPS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def comparison(tiny, family):
    comparison = start(tiny, family)
    with comparison.daemon:
        yield comparison


def path_of(case):
    return [top[0] for top in case["top_tokens"]]


def longest(comparison):
    return max(comparison.expected[ADAPTER]["cases"], key=lambda case: len(case["prompt"]))


def check_choice(choice, case, first=0):
    """For a choice that goes on from the case's token `first` to its end."""
    assert choice["token_ids"] == path_of(case)[first:]
    expected = [top[0] for top in case["top_logprobs"][first:]]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=F32_TOLERANCE)


def ask(daemon, prompt, new_tokens=NEW_TOKENS, model=ADAPTER, **fields):
    return daemon.post("/v1/completions", request_body(model, prompt, new_tokens, **fields)).ok()


def test_the_next_turn_resumes_where_a_reply_with_drafts_ended(comparison):
    daemon = comparison.daemon
    before = daemon.status()["totals"]
    for index, (model, case) in enumerate(comparison.cases()):
        fields = {"model": model, "cache_salt": f"turns {index}"}
        ask(daemon, case["prompt"], 14, **fields)
        prompt = case["prompt"] + path_of(case)[:16]
        reply = ask(daemon, prompt, NEW_TOKENS - 16, **fields)
        check_choice(reply["choices"][0], case, 16)
        assert cached_tokens(reply) >= len(case["prompt"]) + 13 - 2 * PAGE_TOKENS
    totals = daemon.status()["totals"]
    accepted, drafted = (totals[key] - before[key] for key in ("accepted_tokens", "drafted_tokens"))
    assert 0 < accepted < drafted


def test_a_prompt_resumes_where_earlier_ones_parted(comparison):
    daemon, case = comparison.daemon, longest(comparison)
    shared = len(case["prompt"]) - 50
    for token in 70, 71:
        ask(daemon, case["prompt"][:shared] + [token] * 60, 1, cache_salt="system")
    reply = ask(daemon, case["prompt"], cache_salt="system")
    check_choice(reply["choices"][0], case)
    assert cached_tokens(reply) == shared // PAGE_TOKENS * PAGE_TOKENS


def test_the_choices_of_a_request_share_its_prompt(comparison):
    daemon, case = comparison.daemon, longest(comparison)
    before = daemon.status()["totals"]["cached_tokens"]
    for choice in ask(daemon, case["prompt"], n=4, cache_salt="choices")["choices"]:
        check_choice(choice, case)
    assert daemon.status()["totals"]["cached_tokens"] - before >= 3 * (len(case["prompt"]) - 24)


def test_a_constrained_reply_scores_as_its_tokens_do_in_a_prompt(comparison):
    daemon, prompt = comparison.daemon, longest(comparison)["prompt"][:45]
    grammar = {"structured_outputs": {"regex": "[a-f]{400}"}, "ignore_eos": False}
    (choice,) = ask(daemon, prompt, cache_salt="grammar", **grammar)["choices"]
    assert set(choice["text"]) <= set("abcdef")
    (echo,) = ask(daemon, prompt + choice["token_ids"], 0, echo=True)["choices"]
    expected = echo["logprobs"]["token_logprobs"][-NEW_TOKENS:]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=F32_TOLERANCE)


def test_every_view_divides_the_pool_among_the_groups(comparison, family):
    daemon = comparison.daemon
    body = request_body(ADAPTER, longest(comparison)["prompt"], cache_salt="views")
    ask(daemon, [70] * 90, 1)
    with daemon.workers_paused(until_requests=1):
        call = daemon.send("POST", "/v1/completions", body)
        wait_until(lambda: daemon.status()["requests"]["running"], "the request to be admitted")
        (device,) = daemon.status()["devices"]
        groups, scrape = device["cache_groups"], Scrape(daemon)
        table = Loractl(daemon)("status").partition("CACHE GROUP")[2].splitlines()[1:]
        with Screen(daemon.socket, 120, 30) as screen:
            screen.wait_for(f", {GROUPS[family][1]} ")
    call.reply().ok()
    assert [group["group"] for group in groups] == GROUPS[family]
    assert [line.split()[1] for line in table[: len(groups)]] == GROUPS[family]
    for kind in "kv", "cached":
        assert sum(group[kind] for group in groups) == device["memory"][kind]
        for group in groups:
            found = scrape.value("lorad_cache_group_bytes", group=group["group"], kind=kind)
            assert found == group[kind] > 0


def test_a_new_worker_rebuilds_what_the_dead_one_held(comparison):
    daemon, case = comparison.daemon, longest(comparison)
    ask(daemon, case["prompt"], cache_salt="death")
    with daemon.workers_paused(until_requests=1):
        body = request_body(ADAPTER, case["prompt"], cache_salt="death")
        call = daemon.send("POST", "/v1/completions", body)
        wait_until(lambda: daemon.status()["requests"]["running"], "the request to resume")
        os.kill(daemon.status()["devices"][0]["pid"], signal.SIGKILL)
    check_choice(call.reply().ok()["choices"][0], case)
    assert daemon.status()["devices"][0]["restarts"] == 1


def test_a_pool_of_the_size_that_the_plan_gives_serves_all_by_preempting(tiny, family):
    report = plan(tiny.model(family), *FLAGS, "--device", "cpu", "--dtype", DTYPE)
    adapter_bytes = report["adapter_bytes"] // 2 // report["page_bytes"] * report["page_bytes"]
    comparison = start(tiny, family, "--pool-size", report["request_bytes"] + adapter_bytes)
    with comparison.daemon as daemon:
        comparison.all_at_once("with preemption")
        assert daemon.status()["totals"]["preemptions"] > 0
        check_ledger(daemon)
