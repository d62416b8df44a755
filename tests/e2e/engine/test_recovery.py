"""A worker that dies or hangs costs its clients a pause, and nothing else."""

import os
import shutil
import signal

import pytest

from tests.oracle.tiny import Lora
from tests.support.daemon import BASE, DEVICE, Daemon, wait_until
from tests.support.faults import POISON, wild_pages
from tests.support.programs import is_running
from tests.support.streams import (
    BODIES,
    COMMON,
    TOKENS,
    check_tokens,
    read_tokens,
    unlikely_positions,
)

ILLEGAL_ACCESS = "signal 11" if DEVICE == "cpu" else "illegal"


def device(daemon):
    return daemon.status()["devices"][0]


def freeze_mid_stream(daemon):
    """Starts the streams and stops the worker once each has a token. Returns them and its pid."""
    pid = device(daemon)["pid"]
    with daemon.workers_paused(until_requests=len(BODIES)):
        calls = [daemon.stream("/v1/completions", COMMON | body) for body in BODIES]
    streams = [call.events() for call in calls]
    firsts = [read_tokens([next(stream)]) for stream in streams]
    os.kill(pid, signal.SIGSTOP)
    assert sum(daemon.status()["requests"].values()) > 0, "the streams ended too soon"
    return list(zip(calls, streams, firsts, strict=True)), pid


@pytest.fixture(scope="module")
def expected(tiny):
    """The tokens of each of BODIES when nothing goes wrong."""
    with Daemon(tiny.model(), adapters=tiny.adapters("ab")) as daemon:
        tokens = [daemon.complete(**COMMON | body)["choices"][0]["token_ids"] for body in BODIES]
    assert len(set(map(tuple, tokens))) == len(BODIES)
    return tokens


def check_all(tokens, expected, count):
    for body, found, whole in zip(BODIES, tokens, expected, strict=True):
        check_tokens(body, found, whole[:count])


def among_neighbours(daemon, body, expected):
    """Sends the request together with BODIES, checks theirs, and returns its reply."""
    daemon.post("/admin/preload", {"names": ["*"]}).ok()
    bodies = [COMMON | neighbour | {"max_tokens": 40} for neighbour in BODIES] + [body]
    with daemon.workers_paused(until_requests=len(bodies)):
        calls = [daemon.send("POST", "/v1/completions", each) for each in bodies]
    *neighbours, reply = (call.reply() for call in calls)
    check_all([each.ok()["choices"][0]["token_ids"] for each in neighbours], expected, 40)
    return reply


def short_answers(daemon):
    """Shorter than a page, so that each call takes the same steps and gives the same bits."""
    fields = COMMON | {"max_tokens": 8, "logprobs": 1}
    return [daemon.complete(**fields | body)["choices"] for body in BODIES]


@pytest.mark.plain_build
@pytest.mark.parametrize("index", range(len(BODIES)))
def test_the_scores_tell_a_lost_or_repeated_token_from_rounding(serve, tiny, index):
    daemon = serve(tiny.model(), "--dtype", "bf16", adapters=tiny.adapters("ab"))
    body = BODIES[index]
    tokens = daemon.complete(**COMMON | body)["choices"][0]["token_ids"]
    assert not unlikely_positions(body, tokens, "bf16")
    for at in 1, 10, 50:
        assert unlikely_positions(body, tokens[:at] + tokens[at + 1 : 80], "bf16")
        assert unlikely_positions(body, tokens[: at + 1] + tokens[at:80], "bf16")


@pytest.mark.parametrize("fault", ["killed", "hung", "illegal-access"])
def test_streams_lose_and_repeat_no_token(serve, tiny, tmp_path, expected, fault):
    flags = ["--pin", "idle", *(["--step-timeout", 2] if fault == "hung" else [])]
    environment = wild_pages(tmp_path / "now") if fault == "illegal-access" else None
    adapters = tiny.adapters(["a", "b", "idle"])
    daemon = serve(tiny.model(), *flags, adapters=adapters, environment=environment)
    answers = short_answers(daemon)

    streams, pid = freeze_mid_stream(daemon)
    if fault == "illegal-access":
        (tmp_path / "now").touch()
    if fault != "hung":
        os.kill(pid, signal.SIGKILL if fault == "killed" else signal.SIGCONT)
    tokens = []
    for call, stream, first in streams:
        with call:
            tokens.append(first + read_tokens(stream))
    check_all(tokens, expected, TOKENS)

    after = device(daemon)
    assert after["restarts"] == 1 and after["pid"] != pid and not is_running(pid)
    assert after["memory"]["kv"] == 0
    cause = {"killed": "signal 9", "hung": "--step-timeout", "illegal-access": ILLEGAL_ACCESS}
    assert cause[fault] in daemon.log
    assert daemon.get("/admin/adapter?name=idle").ok()["tier"] == "device"
    assert short_answers(daemon) == answers


def test_a_request_that_keeps_killing_workers_fails_without_its_neighbours(
    serve, tiny, tmp_path, expected
):
    environment = wild_pages(tmp_path / "never")
    daemon = serve(tiny.model(), adapters=tiny.adapters("ab"), environment=environment)
    refusal = among_neighbours(daemon, {"model": "a", "prompt": POISON}, expected)
    assert refusal.status == 500 and "the worker died 3 times" in refusal.text
    assert daemon.complete([5, 6, 7], model="a", max_tokens=1)["usage"]["total_tokens"] == 4
    assert device(daemon)["restarts"] == 3


def test_logits_that_are_not_finite_fail_only_their_request(serve, tiny, expected):
    # Every weight is finite, and the product of gate and up is not.
    overflowing = tiny.adapter("c", lora=Lora(targets=("gate_proj", "up_proj"), strength=1e25))
    daemon = serve(tiny.model(), adapters=tiny.adapters("ab") | {"overflowing": overflowing})
    answers = short_answers(daemon)
    refusal = among_neighbours(daemon, {"model": "overflowing", "prompt": [5] * 40}, expected)
    assert refusal.status == 500 and "not finite" in refusal.text
    assert short_answers(daemon) == answers and device(daemon)["restarts"] == 0


def test_health_says_why_no_worker_starts_and_recovers_by_itself(serve, tiny, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    daemon = serve(model)
    expected = daemon.complete([5, 6, 7])["choices"][0]["text"]

    hidden = model.rename(tmp_path / "hidden")
    os.kill(device(daemon)["pid"], signal.SIGKILL)
    wait_until(lambda: "does not start" in daemon.get("/health").text, "health to give up")
    health = daemon.get("/health")
    assert health.status == 503 and str(model) in health.text
    assert daemon.post("/v1/completions", {"model": BASE, "prompt": [5]}).status == 503

    hidden.rename(model)
    wait_until(lambda: daemon.get("/health").status == 200, "a worker to start")
    assert daemon.complete([5, 6, 7])["choices"][0]["text"] == expected


def test_a_new_worker_refuses_weights_that_changed_under_the_daemon(serve, tiny, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    daemon = serve(model)
    expected = daemon.complete([5, 6, 7])["choices"][0]["text"]

    weights = max(model.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    original = weights.rename(tmp_path / "original")
    changed = bytearray(original.read_bytes())
    changed[len(changed) // 3] ^= 1  # Where the fingerprint takes no sample.
    weights.write_bytes(changed)
    with daemon.workers_paused():
        call = daemon.send("POST", "/v1/completions", COMMON)
        wait_until(lambda: daemon.status()["requests"]["running"], "it to run")
        os.kill(device(daemon)["pid"], signal.SIGKILL)
    for reply in call.reply(), daemon.get("/health"):
        assert reply.status == 503 and f"the weights in {model} have changed" in reply.text

    original.rename(weights)
    wait_until(lambda: daemon.get("/health").status == 200, "a worker to start")
    assert daemon.complete([5, 6, 7])["choices"][0]["text"] == expected


def test_a_worker_is_spared_ctrl_c_but_dies_with_the_daemon(serve, tiny):
    daemon = serve(tiny.model())
    pid = device(daemon)["pid"]
    assert os.getpgid(pid) != os.getpgid(daemon.process.pid)
    daemon.kill()
    wait_until(lambda: not is_running(pid), "the worker to exit")


def test_a_frozen_worker_does_not_keep_the_daemon_from_stopping(serve, tiny):
    daemon = serve(tiny.model())
    pid = device(daemon)["pid"]
    os.kill(pid, signal.SIGSTOP)
    daemon.stop()
    assert not is_running(pid)
