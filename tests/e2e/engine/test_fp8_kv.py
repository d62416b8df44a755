"""With KV in FP8, answers stay near PEFT's, and nothing that the scheduler does changes a bit."""

import numpy as np
import pytest

from tests.oracle.architectures import replay
from tests.oracle.cases import F32_TOLERANCE
from tests.support.answers import cached_tokens, request_body
from tests.support.daemon import BASE, DEVICE, Daemon
from tests.support.loractl import Loractl
from tests.support.programs import plan

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU keeps KV in 16 bits")

ADAPTER = "linear"
FLAGS = (
    *("--kv-cache-dtype", "fp8", "--dtype", "f32", "--page-tokens", 2, "--num-shard", 2),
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


def test_answers_are_near_pefts(files, roomy):
    for model in BASE, ADAPTER:
        case = longest(files, model)
        path = [top[0] for top in case["top_tokens"]]
        body = request_body(model, case["prompt"] + path, 0, echo=True)
        (choice,) = roomy.post("/v1/completions", body).ok()["choices"]
        found = choice["logprobs"]["token_logprobs"][-len(path) :]
        errors = np.subtract(found, [top[0] for top in case["top_logprobs"]])
        # E4M3 is 16 times as coarse as bf16, but KV is a small part of what PEFT rounds to that.
        in_bf16 = files.expected[model]["errors"]["bf16"]["continuation"]["rms"]
        assert F32_TOLERANCE < np.sqrt(np.mean(errors**2)) < 4 * in_bf16


def test_status_names_the_format(roomy):
    assert {device["kv_cache_dtype"] for device in roomy.status()["devices"]} == {"fp8"}
    assert "in fp8" in Loractl(roomy)("status")


def test_prefixes_drafts_and_preemption_change_no_bit(files, roomy):
    def answer(reply):
        return reply["choices"][0]["token_ids"], reply["choices"][0]["logprobs"]["token_logprobs"]

    prompt = longest(files, ADAPTER)["prompt"]
    bodies = [
        request_body(model, prompt[:length], 70, cache_salt=f"{length}", **DRAFTED)
        for model, length in [(BASE, 60), (ADAPTER, 61), (BASE, 75), (ADAPTER, 90), (ADAPTER, 99)]
    ]
    expected = [answer(roomy.post("/v1/completions", body).ok()) for body in bodies]

    flags = ("--max-num-batched-tokens", 24, "--speculative-ngram", 6)
    report = plan(files.model, *FLAGS, *flags, "--device", "cpu")
    adapter_bytes = report["adapter_bytes"] // 2 // report["page_bytes"] * report["page_bytes"]
    with start(files, *flags, "--pool-size", report["request_bytes"] + adapter_bytes) as tight:
        with tight.workers_paused(until_requests=len(bodies)):
            calls = [tight.send("POST", "/v1/completions", body) for body in bodies]
        assert [answer(call.reply().ok()) for call in calls] == expected
        for _ in range(2):
            again = tight.post("/v1/completions", bodies[-1]).ok()
            assert answer(again) == expected[-1]
        assert cached_tokens(again) > 0
        totals = tight.status()["totals"]
    assert totals["preemptions"] > 0
    assert 0 < totals["accepted_tokens"] < totals["drafted_tokens"]
