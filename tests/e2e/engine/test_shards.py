"""A model sliced over several workers answers as transformers and PEFT do on the whole one.

On a GPU all shards share one card, and slices have to be multiples of 8 wide.
"""

import json
import os
import shutil
import signal
from itertools import islice

import pytest

from tests.oracle.cases import F32_TOLERANCE, plain_adapters, read_expected
from tests.oracle.features import BASES, PLAIN, feature_adapters, feature_inputs
from tests.oracle.mixtures import MIXTURES, all_targets, mixture_adapters
from tests.oracle.quantized import SCHEMES, quantized_adapters, quantized_model
from tests.oracle.sharded import FAMILY, sharded_adapters
from tests.oracle.tensors import write_json
from tests.oracle.tiny import Lora
from tests.support.answers import Comparison, cached_tokens, compare_briefly, request_body
from tests.support.daemon import (
    BASE,
    BUILD,
    DEVICE,
    DTYPE,
    Daemon,
    concurrently,
    devices,
    freeze,
    wait_until,
)
from tests.support.programs import is_running, run_lorad
from tests.support.streams import BODIES, COMMON, check_tokens

cpu_only = pytest.mark.skipif(
    DEVICE != "cpu", reason="shards that share a GPU are slow, and slices must be 8 wide"
)
exact = pytest.mark.skipif(DTYPE != "f32", reason="it compares in f32")


def shards(count):
    return "--num-shard", count, "--device", devices(count)


def on_cpu(*values):
    return pytest.param(*values, marks=cpu_only)


def pids(daemon):
    return [device["pid"] for device in daemon.status()["devices"]]


def scores(daemon, model, prompt):
    """The log-probabilities of a prompt's tokens and of three more."""
    reply = daemon.post("/v1/completions", request_body(model, prompt, 3, echo=True)).ok()
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def tokens(count):
    return [(7 * i * i + i) % 300 for i in range(count)]


# ---- Against transformers and PEFT


@pytest.mark.parametrize("count", [1, 2, 4, on_cpu(8)])
def test_ranks_5_and_16_dora_and_biases_match_with_two_kv_heads(tiny, serve, count):
    model, adapters = tiny.model(FAMILY), sharded_adapters(tiny)
    expected = read_expected("sharded", [model, *adapters.values()])
    daemon = serve(model, *shards(count), adapters=adapters)
    assert len(set(pids(daemon))) == count
    Comparison(daemon, expected).all_at_once("in a mixed batch", echo=True)


# They have a KV head for each head, an odd count, a sliding window, and norms on q and k.
@cpu_only
@pytest.mark.parametrize(
    ("family", "count"), [("llama2", 2), ("llama-linear", 3), ("mistral", 4), ("qwen3", 4)]
)
def test_other_families_match(tiny, serve, family, count):
    adapters = plain_adapters(tiny, family)
    expected = read_expected(family, [tiny.model(family), *adapters.values()])
    daemon = serve(tiny.model(family), *shards(count), adapters={PLAIN: adapters[PLAIN]})
    Comparison(daemon, {PLAIN: expected[PLAIN]}).all_at_once("in a batch", echo=True)


def test_answers_match_with_drafts_and_after_a_prefix_hit(tiny, serve, plain, peft):
    flags = "--page-tokens", 16, "--speculative-ngram", 4
    daemon = serve(tiny.model(), *shards(2), *flags, adapters={PLAIN: plain[PLAIN]})
    comparison = Comparison(daemon, {name: peft[name] for name in (BASE, PLAIN)})
    comparison.all_at_once("with drafts")
    assert daemon.status()["totals"]["drafted_tokens"] > 0
    assert any(map(cached_tokens, comparison.one_by_one("after a prefix hit")))


@cpu_only
@pytest.mark.parametrize("family", sorted(set(BASES.values())))
def test_every_feature_of_adapters_and_every_mix_matches(tiny, serve, family):
    expected = read_expected(f"features-{family}", feature_inputs(tiny, family))
    adapters = {PLAIN: plain_adapters(tiny, family)[PLAIN]} | feature_adapters(family)
    daemon = serve(tiny.model(family), *shards(2), adapters=adapters)
    briefly = {name: record | {"cases": record["cases"][1:3]} for name, record in expected.items()}
    Comparison(daemon, briefly).all_at_once("in a mixed batch", echo=True)


@pytest.mark.parametrize(
    "family", [name if name == "qwen3-moe" else on_cpu(name) for name in MIXTURES]
)
def test_a_mixture_matches_with_adapters_in_either_naming(tiny, serve, family):
    model, adapters = tiny.model(family), mixture_adapters(tiny, family)
    expected = read_expected(family, [model, *adapters.values()])
    flags = *shards(2), "--threads", 2
    comparison = compare_briefly(serve, expected, model, *flags, adapters=adapters)
    comparison.all_at_once("in a mixed batch", echo=True)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("gptq-act-order", "mixtral-nf4") else on_cpu(name)
        for name in SCHEMES
        if name != "load-nf4"  # Its slices would be no multiple of 16 wide.
    ],
)
def test_every_quantized_format_matches_with_dora(tiny, serve, name):
    model, adapters = quantized_model(tiny, name), quantized_adapters(tiny, name)
    expected = read_expected(f"quantized-{name}", [model, *adapters.values()])
    flags = "--quantize", SCHEMES[name].flag or "none"
    comparison = compare_briefly(serve, expected, model, *shards(2), *flags, adapters=adapters)
    comparison.all_at_once("in a mixed batch", echo=True)


# ---- Against one worker


def assert_sharding_changes_nothing(serve, count, model, flags, adapters, prompt):
    whole = serve(model, *flags, adapters=adapters)
    sliced = serve(model, *flags, *shards(count), adapters=adapters)
    answers = []
    for name in BASE, *adapters:
        ours, theirs = concurrently(lambda d, name=name: scores(d, name, prompt), (sliced, whole))
        assert ours == pytest.approx(theirs, abs=F32_TOLERANCE), name
        assert all(ours != pytest.approx(other, abs=50 * F32_TOLERANCE) for other in answers)
        answers.append(ours)
    return sliced


def reshaped(model, folder, **changes):
    """For dummy weights, which any shape can have."""
    folder.mkdir()
    write_json(folder / "config.json", json.loads((model / "config.json").read_text()) | changes)
    return folder


WIDE = {"num_attention_heads": 8, "head_dim": 32, "intermediate_size": 384}


@exact
@pytest.mark.parametrize(
    ("name", "flag", "count"),
    [
        ("load-nf4", "none", 8),
        ("load-nf4", "nf4", 8),
        ("mixtral-load-int8", "int8", 8),
        ("mixtral-gptq", "none", 4),
    ],
)
def test_dummy_weights_are_slices_of_the_same_ones(tiny, serve, tmp_path, name, flag, count):
    model = reshaped(quantized_model(tiny, name), tmp_path / "model", **WIDE)
    flags = "--load-format", "dummy", "--quantize", flag
    assert_sharding_changes_nothing(serve, count, model, flags, {}, tokens(40))


@exact
def test_a_checkpoint_quantized_to_nf4_as_it_loads_is_cut_afterwards(tiny, serve):
    flags = "--quantize", "nf4"
    assert_sharding_changes_nothing(serve, 4, tiny.model(), flags, tiny.adapters("a"), tokens(40))


@exact
def test_long_prompts_on_a_quantized_mixture_load_each_adapter_once(tiny, serve):
    adapters = tiny.adapters("ab", "mixtral", Lora(rank=32, targets=all_targets("mixtral")))
    adapters |= tiny.adapters("c", "mixtral", Lora(rank=8, targets=all_targets("mixtral")))
    model, flags = tiny.model("mixtral"), ("--quantize", "int8")
    daemon = assert_sharding_changes_nothing(serve, 2, model, flags, adapters, tokens(1025))
    for name in "abab":
        daemon.complete([5], model=name, max_tokens=1)
    assert daemon.status()["swaps"]["count"] == len(adapters)


@exact
def test_the_narrowest_slices_take_a_long_prompt_in_one_step(tiny, serve):
    adapters = tiny.adapters("a", "mistral", Lora(rank=16))
    model, flags = tiny.model("mistral"), ("--max-num-batched-tokens", 2048)
    daemon = assert_sharding_changes_nothing(serve, 8, model, flags, adapters, tokens(1025))
    device = daemon.status()["devices"][0]
    assert 0 < device["exchange_ms"] < device["step_ms"]


@exact
def test_an_adapter_scattered_over_more_runs_than_one_order_holds_arrives_whole(tiny, serve):
    adapters = tiny.adapters("a", lora=Lora(rank=128))
    flags = "--page-tokens", 1, "--pool-size", "3M", "--adapter-memory-fraction", 0.9
    daemon = serve(tiny.model(), *shards(2), *flags, "--max-model-len", 64, adapters=adapters)
    # Choices that decode together take turns at the pages, so no two of one are neighbours.
    daemon.complete([5], n=12, max_tokens=60, temperature=2, seed=1, ignore_eos=True)
    ours = scores(daemon, "a", tokens(20))
    assert daemon.status()["devices"][0]["memory"]["adapters"] > 2 * 256 * 4096
    whole = serve(tiny.model(), adapters=adapters)
    assert ours == pytest.approx(scores(whole, "a", tokens(20)), abs=F32_TOLERANCE)


def test_structured_output_is_sampled_once_for_all_shards(tiny, serve):
    daemon = serve(tiny.model(), *shards(2), adapters=tiny.adapters("a"))
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 3, "maxItems": 3}
    wanted = {"type": "json_schema", "json_schema": {"name": "colours", "schema": schema}}
    reply = daemon.chat("Hi", model="a", max_tokens=400, response_format=wanted)
    colours = json.loads(reply["choices"][0]["message"]["content"])
    assert len(colours) == 3 and set(colours) <= {"red", "green"}


# ---- Plans and packed copies


def plan(model, *flags):
    return run_lorad("plan", "--json", "--model", model, *flags)


def test_the_plan_is_what_each_shard_takes(tiny, serve):
    flags = *shards(4), "--dtype", DTYPE, "--threads", 1, "--pool-size", "64M"
    planned = json.loads(plan(tiny.model(), *flags).stdout)
    # In each of 3 layers a shard has one head of 32 for each of q, k, v and o, and 64 channels.
    matrices = 2 * 320 * 128 + 3 * (4 * 32 + 3 * 64) * 128
    assert planned["weights"] == 2 * matrices + 4 * 7 * 128
    assert planned["page_bytes"] == planned["page_tokens"] * 3 * 2 * 32 * (
        4 if DTYPE == "f32" else 2
    )

    daemon = serve(tiny.model(), *flags, adapters=tiny.adapters("a", lora=Lora(rank=16)))
    daemon.complete([5], model="a", max_tokens=1)
    for device in daemon.status()["devices"]:
        taken = device["memory"]
        assert all(taken[part] == planned[part] for part in ("weights", "workspace", "pool"))
        assert taken["adapters"] == planned["adapter_bytes"]


@pytest.mark.parametrize(
    ("family", "flags", "cause", "counts"),
    [
        ("llama3", ["--num-shard", 8], "4 attention heads", "1, 2, 4"),
        ("qwen2", ["--num-shard", 7], "width of 120", "1"),
        ("llama-biased", ["--num-shard", 2, "--quantize", "nf4"], "nf4 groups of 64", "1"),
    ],
)
def test_a_count_that_does_not_divide_is_refused_with_those_that_do(
    tiny, family, flags, cause, counts
):
    log = Daemon(tiny.model(family), "--device", "cpu", *flags).refusal()
    assert cause in log and f"--num-shard can be {counts}\n" in log


def test_kv_heads_must_divide_or_repeat(tiny, tmp_path):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 3}
    model = reshaped(tiny.model(), tmp_path / "model", **WIDE | heads)
    refusal = plan(model, "--device", "cpu", "--num-shard", 4).stderr
    assert "3 KV heads" in refusal and "can be 1, 3, 6, 12\n" in refusal


def test_packed_copies_follow_the_number_of_shards(tiny, serve, plain, peft):
    first = serve(tiny.model(), *shards(2), adapters={PLAIN: plain[PLAIN]})
    first.stop()
    # With one KV head for each shard, pages are the same size at 2 and at 4.
    for count in 4, 1:
        daemon = serve(tiny.model(), *shards(count), "--state", first.state)
        Comparison(daemon, {PLAIN: peft[PLAIN]}).all_at_once(f"on {count} shards")
        daemon.stop()


# ---- Faults


def streamed_tokens(call):
    return (token for event in call.events() for token in event["choices"][0]["token_ids"])


@pytest.mark.parametrize("fault", ["killed", "hung"])
def test_one_lost_shard_restarts_all_and_streams_lose_no_token(tiny, serve, fault):
    flags = ["--step-timeout", 2] if fault == "hung" else []
    daemon = serve(tiny.model(), *shards(2), *flags, adapters=tiny.adapters("ab"))
    before = pids(daemon)
    with daemon.workers_paused(until_requests=len(BODIES)):
        calls = [daemon.stream("/v1/completions", COMMON | body) for body in BODIES]
    streams = [streamed_tokens(call) for call in calls]
    firsts = [next(stream) for stream in streams]
    freeze(before[1])
    live = daemon.get("/admin/requests").ok()["requests"]
    assert len(live) == len(BODIES), "the streams ended too soon"
    if fault == "killed":
        os.kill(before[1], signal.SIGKILL)

    count = min(max(request["generated_tokens"] for request in live) + 30, COMMON["max_tokens"])
    found = []
    for call, stream, first in zip(calls, streams, firsts, strict=True):
        with call:
            found.append([first, *islice(stream, count - 1)])
    replies = concurrently(lambda b: daemon.complete(**COMMON | b | {"max_tokens": count}), BODIES)
    for body, streamed, reply in zip(BODIES, found, replies, strict=True):
        check_tokens(body, streamed, reply["choices"][0]["token_ids"])
    assert not any(map(is_running, before)) and all(map(is_running, pids(daemon)))
    assert [device["restarts"] for device in daemon.status()["devices"]] == [1, 1]
    cause = f"shard 1: {BUILD.resolve()}/lorad-{DEVICE} was ended by signal 9"
    assert (cause if fault == "killed" else "--step-timeout") in daemon.log


def test_gpu_shards_that_never_get_ready_are_pointed_out(installed, tiny):
    cards = json.dumps({"devices": [{"name": "mock", "memory_bytes": 8 << 30}] * 2})
    flags = "--device", "cuda", "--dtype", "bf16", "--num-shard", 2, "--step-timeout", 0.1
    daemon = Daemon(tiny.model(), *flags)
    daemon.command[0] = str(installed(f"[ $1 = --list ] || exec wc -c <&3\necho '{cards}'"))
    daemon.launch()
    try:
        wait_until(lambda: "cuda:0+1 is still starting" in daemon.log, "the hint")
    finally:
        daemon.close()


def test_all_shards_end_with_the_daemon(tiny, serve):
    daemon = serve(tiny.model(), *shards(2))
    workers = pids(daemon)
    daemon.kill()
    wait_until(lambda: not any(map(is_running, workers)), "the workers to exit")


def test_an_adapter_is_not_resident_until_the_last_shard_has_it(tiny, serve, plain, peft):
    daemon = serve(tiny.model(), *shards(2), adapters={PLAIN: plain[PLAIN]})
    slow = pids(daemon)[1]
    freeze(slow)
    try:
        late = daemon.post("/admin/preload", {"names": [PLAIN], "timeout_s": 0.5})
        assert late.status == 504, late.text
        assert daemon.status()["swaps"]["count"] == 0
    finally:
        os.kill(slow, signal.SIGCONT)
    Comparison(daemon, {PLAIN: peft[PLAIN]}).all_at_once("after a slow copy")
    assert daemon.status()["swaps"]["count"] == 1


# Whichever worker takes the lock finds its host cache empty, so that every copy fails there.
FAULTY_WORKER = """#!/bin/sh
exec 9>"$0.lock"
if [ -e "$0.faulty" ] && flock -n 9; then exec 6<>"$0.faulty"; fi
exec "{worker}" "$@"
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU worker checks a copy's bounds")
def test_a_load_that_fails_on_one_shard_is_undone_on_all(tiny, plain, peft, tmp_path):
    worker = tmp_path / "lorad-cpu"
    worker.write_text(FAULTY_WORKER.format(worker=BUILD / worker.name))
    worker.chmod(0o755)
    faulty = worker.with_suffix(".faulty")
    faulty.touch()
    daemon = Daemon(tiny.model(), *shards(4), adapters={PLAIN: plain[PLAIN]})
    daemon.command[0] = shutil.copy(BUILD / "lorad", tmp_path)
    with daemon:
        reply = daemon.post("/v1/completions", request_body(PLAIN, [5]))
        assert reply.status >= 500 and "copying an adapter" in reply.text and "shard" in reply.text
        Comparison(daemon, {BASE: peft[BASE]}).one_by_one("after a failed load")
        assert [device["memory"]["adapters"] for device in daemon.status()["devices"]] == [0] * 4

        faulty.unlink()
        os.kill(pids(daemon)[0], signal.SIGKILL)
        Comparison(daemon, {PLAIN: peft[PLAIN]}).one_by_one("on sound workers")
