"""With KV in FP8, answers stay near PEFT's, whatever the scheduler does."""

import numpy as np
import pytest

from tests.oracle.architectures import replay
from tests.oracle.cases import F32_TOLERANCE
from tests.support.answers import cached_tokens, request_body
from tests.support.daemon import BASE, DEVICE, TWO_SHARDS, Daemon
from tests.support.loractl import Loractl
from tests.support.programs import plan

ADAPTER = "linear"
DTYPE = "f32" if DEVICE == "cpu" else "f16"
FLAGS = (
    *("--kv-cache-dtype", "fp8", "--dtype", DTYPE, "--page-tokens", 2, *TWO_SHARDS),
    *("--max-num-seqs", 12, "--max-model-len", 280),
)
# The bias leaves two tokens to choose from, so that drafts are often right, in whole or part.
DRAFTED = {"logit_bias": {"70": 50, "71": 50}, "temperature": 1, "seed": 5}


@pytest.fixture(scope="module", params=["gemma3", "qwen3.5"])
def files(tmp_path_factory, request):
    return replay(tmp_path_factory.mktemp("fp8-kv"), request.param)


def start(files, *flags):
    return Daemon(files.model, *FLAGS, *flags, adapters={ADAPTER: files.adapters[ADAPTER]})


@pytest.fixture(scope="module")
def roomy(files):
    with start(files) as daemon:
        yield daemon


def longest(files, model):
    return max(files.expected[model]["cases"], key=lambda case: len(case["prompt"]))


def scores(daemon, model, prompt, tokens):
    body = request_body(model, prompt + tokens, 0, echo=True)
    (choice,) = daemon.post("/v1/completions", body).ok()["choices"]
    return choice["logprobs"]["token_logprobs"][-len(tokens) :]


def distance(found, expected):
    return np.sqrt(np.mean(np.square(np.subtract(found, expected))))


def test_answers_are_near_pefts(files, roomy):
    for model in BASE, ADAPTER:
        case = longest(files, model)
        found = scores(roomy, model, case["prompt"], [top[0] for top in case["top_tokens"]])
        # E4M3 is 16 times as coarse as bf16, but KV is a small part of what PEFT rounds to that.
        in_bf16 = files.expected[model]["errors"]["bf16"]["continuation"]["rms"]
        assert (
            F32_TOLERANCE < distance(found, [top[0] for top in case["top_logprobs"]]) < 4 * in_bf16
        )


def test_status_names_the_format(roomy):
    assert {device["kv_cache_dtype"] for device in roomy.status()["devices"]} == {"fp8"}
    assert "in fp8" in Loractl(roomy)("status")


def test_prefixes_drafts_and_preemption_change_no_answer(files, roomy):
    """On a CPU they change no bit. On a GPU the batch moves a last bit, and with it some codes."""

    def answer(reply):
        return reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["token_logprobs"]

    def check(body, reply):
        if DEVICE == "cpu":
            assert answer(reply) == answer(roomy.post("/v1/completions", body).ok())
            return
        tokens, found = answer(reply)
        in_bf16 = files.expected[body["model"]]["errors"]["bf16"]["prompt"]["rms"]
        assert distance(found, scores(roomy, body["model"], body["prompt"], tokens)) < 4 * in_bf16

    prompt = longest(files, ADAPTER)["prompt"]
    bodies = [
        request_body(model, prompt[:length], 70, cache_salt=f"{length}", **DRAFTED)
        for model, length in [(BASE, 30), (ADAPTER, 31), (BASE, 45), (ADAPTER, 50), (ADAPTER, 99)]
    ]

    flags = ("--max-num-batched-tokens", 24, "--speculative-ngram", 6)
    report = plan(files.model, *FLAGS, *flags)
    adapter_bytes = report["adapter_bytes"] // 2 // report["page_bytes"] * report["page_bytes"]
    with start(files, *flags, "--pool-size", report["request_bytes"] + adapter_bytes) as tight:
        with tight.workers_paused(until_requests=len(bodies)):
            calls = [tight.send("POST", "/v1/completions", body) for body in bodies]
        for body, call in zip(bodies, calls, strict=True):
            check(body, call.reply().ok())
        # In so small a pool, the states of a long reply may push out that of its prompt.
        tight.post("/v1/completions", bodies[-1] | {"max_tokens": 1}).ok()
        again = tight.post("/v1/completions", bodies[-1]).ok()
        check(bodies[-1], again)
        assert cached_tokens(again) > 0
        totals = tight.status()["totals"]
    assert totals["preemptions"] > 0
    assert 0 < totals["accepted_tokens"] < totals["drafted_tokens"]
