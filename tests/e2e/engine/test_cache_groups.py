"""Freed windows and saved states change no answer, and every view of the pool accounts for them.

The daemons here have small pages, short steps and drafts, so that each request crosses many edges.
"""

import os
import signal

import pytest

from tests.oracle.architectures import replay
from tests.oracle.cases import NEW_TOKENS
from tests.support.answers import Comparison, cached_tokens, request_body
from tests.support.daemon import BASE, DEVICE, TWO_SHARDS, Daemon, wait_until
from tests.support.loractl import Loractl
from tests.support.metrics import Scrape
from tests.support.programs import plan

GROUPS = {"gemma3": ["full", "window"], "qwen3.5": ["full", "state"]}
PAGE_TOKENS = 4
ADAPTER = "linear"
DTYPE = "f32" if DEVICE == "cpu" else "f16"  # bf16 would leave too many paths at a near tie
FLAGS = (
    *("--dtype", DTYPE),
    *("--page-tokens", PAGE_TOKENS),
    *("--max-num-batched-tokens", 24, "--max-num-seqs", 12),
    *("--speculative-ngram", 6),
    *("--max-model-len", 280),
)


def start(files, *flags):
    daemon = Daemon(files.model, *FLAGS, *flags, adapters={ADAPTER: files.adapters[ADAPTER]})
    return Comparison(daemon, {name: files.expected[name] for name in (BASE, ADAPTER)}, DTYPE)


@pytest.fixture(scope="module", params=GROUPS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def files(tmp_path_factory, family):
    return replay(tmp_path_factory.mktemp("groups"), family)


@pytest.fixture(scope="module")
def comparison(files):
    comparison = start(files)
    with comparison.daemon:
        yield comparison


def path_of(case):
    return [top[0] for top in case["top_tokens"]]


def longest(comparison):
    return max(comparison.expected[ADAPTER]["cases"], key=lambda case: len(case["prompt"]))


def check_choice(comparison, choice, case, first=0):
    """For a choice that goes on from the case's token `first` to its end. In 16 bits it may leave
    the path at a near tie."""
    bound = comparison.worst_allowed(ADAPTER, "continuation")
    found = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    expected = zip(case["top_tokens"][first:], case["top_logprobs"][first:], strict=True)
    for (token, logprob), (tokens, logprobs) in zip(found, expected, strict=True):
        assert logprob == pytest.approx(logprobs[0], abs=bound)
        if token != tokens[0]:
            assert DTYPE != "f32" and token == tokens[1] and logprobs[0] - logprobs[1] <= bound
            break


def ask(daemon, prompt, new_tokens=NEW_TOKENS, model=ADAPTER, **fields):
    return daemon.post("/v1/completions", request_body(model, prompt, new_tokens, **fields)).ok()


def check_scores(comparison, prompt, choice):
    """For a path that was not recorded: its tokens score the same when they come in a prompt."""
    tokens = choice["token_ids"]
    (echo,) = ask(comparison.daemon, prompt + tokens, 0, echo=True)["choices"]
    expected = echo["logprobs"]["token_logprobs"][-len(tokens) :]
    bound = comparison.worst_allowed(ADAPTER, "prompt")
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=bound)


def test_the_next_turn_resumes_where_the_reply_ended(comparison):
    daemon = comparison.daemon
    for index, (model, case) in enumerate(comparison.cases()):
        fields = {"model": model, "cache_salt": f"turns {index}"}
        (turn,) = ask(daemon, case["prompt"], 14, **fields)["choices"]
        prompt = case["prompt"] + path_of(case)[:16]
        reply = ask(daemon, prompt, NEW_TOKENS - 16, **fields)
        check_choice(comparison, reply["choices"][0], case, 16)
        if DTYPE == "f32" or turn["token_ids"] == path_of(case)[:14]:
            assert cached_tokens(reply) >= len(case["prompt"]) + 13 - 2 * PAGE_TOKENS


def test_rejected_drafts_leave_no_trace_in_a_reply_or_in_the_next_turn(comparison):
    daemon, prompt = comparison.daemon, [70, 71]
    # The bias leaves two tokens to choose from, so that drafts are often right, in whole or part.
    fields = {"logit_bias": {"70": 50, "71": 50}, "temperature": 1, "seed": 5}
    before = daemon.status()["totals"]
    for turn in range(3):
        reply = ask(daemon, prompt, 60, cache_salt="drafts", **fields)
        assert not turn or cached_tokens(reply) > len(prompt) - 3 * PAGE_TOKENS
        check_scores(comparison, prompt, reply["choices"][0])
        prompt += reply["choices"][0]["token_ids"]
    totals = daemon.status()["totals"]
    accepted, drafted = (totals[key] - before[key] for key in ("accepted_tokens", "drafted_tokens"))
    assert 10 < accepted < drafted - 10


def test_a_prompt_resumes_where_earlier_ones_parted(comparison):
    daemon, case = comparison.daemon, longest(comparison)
    shared = len(case["prompt"]) - 50
    for token in 70, 71:
        ask(daemon, case["prompt"][:shared] + [token] * 60, 1, cache_salt="system")
    reply = ask(daemon, case["prompt"], cache_salt="system")
    check_choice(comparison, reply["choices"][0], case)
    assert cached_tokens(reply) == shared // PAGE_TOKENS * PAGE_TOKENS


def test_the_choices_of_a_request_share_its_prompt(comparison):
    daemon, case = comparison.daemon, longest(comparison)
    before = daemon.status()["totals"]["cached_tokens"]
    for choice in ask(daemon, case["prompt"], n=4, cache_salt="choices")["choices"]:
        check_choice(comparison, choice, case)
    assert daemon.status()["totals"]["cached_tokens"] - before >= 3 * (len(case["prompt"]) - 24)


def test_a_constrained_reply_scores_as_its_tokens_do_in_a_prompt(comparison):
    daemon, prompt = comparison.daemon, longest(comparison)["prompt"][:45]
    grammar = {"structured_outputs": {"regex": "[a-f]{400}"}, "ignore_eos": False}
    (choice,) = ask(daemon, prompt, cache_salt="grammar", **grammar)["choices"]
    assert set(choice["text"]) <= set("abcdef")
    check_scores(comparison, prompt, choice)


def test_every_view_divides_the_pool_among_the_groups(comparison, family):
    screens = pytest.importorskip("tests.support.screen")  # A GPU's machine may lack pyte.
    daemon = comparison.daemon
    body = request_body(ADAPTER, longest(comparison)["prompt"], cache_salt="views")
    ask(daemon, [70] * 90, 1)
    with daemon.workers_paused(until_requests=1):
        call = daemon.send("POST", "/v1/completions", body)
        wait_until(lambda: daemon.status()["requests"]["running"], "the request to be admitted")
        (device,) = daemon.status()["devices"]
        groups, scrape = device["cache_groups"], Scrape(daemon)
        table = Loractl(daemon)("status").partition("CACHE GROUP")[2].splitlines()[1:]
        with screens.Screen(daemon.socket, 120, 30) as screen:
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
    check_choice(comparison, call.reply().ok()["choices"][0], case)
    assert daemon.status()["devices"][0]["restarts"] == 1


def test_a_pool_of_the_size_that_the_plan_gives_serves_all_by_preempting(files):
    report = plan(files.model, *FLAGS, *TWO_SHARDS)
    adapter_bytes = report["adapter_bytes"] // 2 // report["page_bytes"] * report["page_bytes"]
    comparison = start(files, *TWO_SHARDS, "--pool-size", report["request_bytes"] + adapter_bytes)
    with comparison.daemon as daemon:
        comparison.all_at_once("in two shards, with preemption")
        assert daemon.status()["totals"]["preemptions"] > 0
        assert all(device["memory"]["kv"] == 0 for device in daemon.status()["devices"])
