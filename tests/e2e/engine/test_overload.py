"""More work than fits waits its turn, or is refused up front."""

from itertools import cycle

import pytest

from tests.bench.overload import make_streams, overload, uneven_lengths
from tests.oracle.cases import plain_adapters, read_expected
from tests.oracle.quantized import quantized_adapters, quantized_model
from tests.oracle.tiny import Lora
from tests.support.answers import request_body
from tests.support.daemon import BASE, concurrently
from tests.support.loractl import (
    admin,
    agrees,
    ask,
    check_ledger,
    memory_bytes,
    serves,
    show,
)

FAMILY = "llama3.2"  # the smallest
STEP_TOKENS = 512
FRACTIONS = [round(0.05 * step, 2) for step in range(1, 20)]


@pytest.fixture(scope="module")
def adapters(tiny):
    return plain_adapters(tiny, FAMILY)


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    return read_expected(FAMILY, [tiny.model(FAMILY), *adapters.values()])


def worker_memory(daemon):
    """What the worker has allocated, whether it has touched it yet or not."""
    pid = daemon.status()["devices"][0]["pid"]
    return lambda: memory_bytes(pid, "VmData")


@pytest.mark.parametrize("sequences", [pytest.param(128, marks=pytest.mark.plain_build), 256])
def test_1024_uneven_requests_at_once_all_finish_within_the_plan(
    serve, tiny, adapters, expected, sequences
):
    # The pool holds the prompts of a full step, but not their outputs too.
    flags = ["--max-num-seqs", sequences, "--max-num-batched-tokens", STEP_TOKENS]
    flags += ["--page-tokens", 8, "--pool-size", f"{26 * sequences}K", "--log-level", "warning"]
    daemon = serve(tiny.model(FAMILY), *flags, adapters=adapters)
    models = [BASE, "r5", "r8-rslora"]
    probes = cycle((model, expected[model]["cases"][i]) for i in range(4) for model in models)

    def pass_the_queue_and_match():
        model, case = next(probes)
        body = request_body(model, case["prompt"], 8, priority=-1)
        assert agrees(daemon.post("/v1/completions", body).ok()["choices"][0], case)

    requests = make_streams(models, uneven_lengths(1024, 18, outputs=(1, 28)))
    outcome = overload(daemon, requests, worker_memory(daemon), pass_the_queue_and_match)
    assert not outcome.failures(STEP_TOKENS, sequences)
    totals = outcome.status["totals"]
    assert (totals["max_step_tokens"], totals["max_step_sequences"]) == (STEP_TOKENS, sequences)
    assert totals["max_step_adapters"] == 2 and totals["preemptions"] > 0
    check_ledger(daemon)


def test_batches_of_any_shape_finish_without_a_larger_step(serve, tiny, adapters):
    flags = [
        "--max-num-batched-tokens",
        STEP_TOKENS,
        "--page-tokens",
        128,
        "--log-level",
        "warning",
    ]
    two_names = {"first": adapters["r8-rslora"], "second": adapters["r8-rslora"]}
    daemon = serve(tiny.model(FAMILY), *flags, adapters=two_names)
    for lengths in (
        uneven_lengths(8, 300, outputs=[8]),
        uneven_lengths(16, 300, outputs=[8]),
        uneven_lengths(512, 8, outputs=[1]),
        uneven_lengths(200, 8, outputs=[8]),
        [(8, 2)] * 255 + [(1024, 2)],
    ):
        outcome = overload(daemon, make_streams([BASE, *two_names], lengths), worker_memory(daemon))
        assert not outcome.failures(STEP_TOKENS, 256)
    assert daemon.status()["swaps"]["count"] == 1
    check_ledger(daemon)


def test_many_sampled_prompts_in_one_request_finish_on_a_quantized_base(serve, tiny):
    model, adapters = (make(tiny, "gptq-v2") for make in (quantized_model, quantized_adapters))
    # The pool is too small for any of the batches but the last.
    daemon = serve(model, "--pool-size", "1M", "--max-model-len", 512, adapters=adapters)
    fields = {"temperature": 0.95, "top_p": 0.65, "top_k": 100, "typical_p": 0.5, "seed": 1}
    fields |= {"repetition_penalty": 1.2, "max_tokens": 200, "min_tokens": 200, "model": "dora"}
    for prompts, repeats in (10, 25), (10, 26), (10, 51), (20, 20), (11, 1):
        reply = daemon.complete([[5, 6, 7, 8] * repeats] * prompts, **fields)
        assert reply["usage"]["completion_tokens"] == 200 * prompts
    status = daemon.status()
    assert status["totals"]["preemptions"] > 0 and status["max_model_len"] == 512
    check_ledger(daemon)


def test_the_longest_prompts_with_the_highest_rank_and_all_logprobs_stay_within_the_plan(
    serve, tiny
):
    context, sequences = 256, 8
    flags = ["--max-model-len", context, "--max-num-seqs", sequences]
    flags += ["--max-num-batched-tokens", 64]
    adapter = tiny.adapter("a", FAMILY, Lora(rank=512))
    daemon = serve(tiny.model(FAMILY), *flags, adapters={"a": adapter})
    allocated = worker_memory(daemon)
    before = allocated()
    prompts = [[5 + i] * (context - 1) for i in range(sequences)]
    reply = daemon.complete(prompts, model="a", max_tokens=1, echo=True, logprobs=20)
    assert [len(c["logprobs"]["token_logprobs"]) for c in reply["choices"]] == [context] * sequences
    assert daemon.status()["totals"]["max_step_tokens"] == 64 and allocated() == before
    check_ledger(daemon)


# ---- The adapter memory fraction

PAGE_BYTES = 24 << 10
POOL_BYTES = 100 * PAGE_BYTES
POOL = ("--pool-size", POOL_BYTES, "--max-model-len", 512, "--page-tokens", 16)


def size_text(size):
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def test_every_fraction_serves_what_fits_and_refuses_the_rest_with_the_numbers(
    serve, tiny, plain, peft
):
    daemon = serve(tiny.model(), *POOL, adapters=plain)
    sizes = {name: show(daemon, name)["bytes"] for name in plain}
    assert 0.05 * POOL_BYTES < sizes["r5"] < sizes["r64"] < 0.95 * POOL_BYTES

    def check(name, ceiling):
        case = peft[name]["cases"][1]
        reply = ask(daemon, name, case)
        if sizes.get(name, 0) <= ceiling:
            assert agrees(reply.ok()["choices"][0], case), name
        else:
            assert reply.status == 400
            assert size_text(sizes[name]) in reply.text and size_text(ceiling) in reply.text

    for fraction in FRACTIONS + FRACTIONS[::-6]:
        ceiling = admin(daemon, "fraction", value=fraction)["ceiling"]
        assert abs(ceiling - fraction * POOL_BYTES) < PAGE_BYTES
        concurrently(lambda name, ceiling=ceiling: check(name, ceiling), [BASE, *plain])
        check_ledger(daemon)


@pytest.mark.parametrize("fraction", FRACTIONS[::6])
def test_a_fraction_at_start_up_keeps_its_pin_or_reports_the_numbers(
    serve, tiny, plain, peft, fraction
):
    flags = [*POOL, "--adapter-memory-fraction", fraction, "--pin", "r16"]
    daemon = serve(tiny.model(), *flags, adapters={"r16": plain["r16"]})
    adapter, (device,) = show(daemon, "r16"), daemon.status()["devices"]
    assert serves(daemon, BASE, peft[BASE])
    if adapter["bytes"] <= fraction * POOL_BYTES:
        assert device["pinned"] == adapter["bytes"] and serves(daemon, "r16", peft["r16"])
    else:
        assert daemon.status()["problem"]["kind"] == "unkept_pin"
        assert f"r16@1 needs {size_text(adapter['bytes'])}" in daemon.log
