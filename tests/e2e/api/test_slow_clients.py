"""Clients that never finish a request or never read cost a bounded amount, and only themselves."""

import http.client
import json
import os
import select
import shutil
import signal
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from tests.oracle.tokenizer import START
from tests.support.daemon import Call, Daemon, UnixConnection, concurrently, freeze, wait_until
from tests.support.loractl import SANITIZED, check_ledger, memory_bytes, serves

MIB = 1 << 20
BUDGET = ("--client-memory", "8M")
POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def daemon(tiny):
    with Daemon(tiny.model()) as running:
        yield running


@pytest.fixture
def connect():
    """Opens sockets that send these bytes, and stay open until the test ends."""
    with ExitStack() as sockets:

        def open_one(daemon, data=b""):
            connection = UnixConnection(daemon.socket)
            connection.connect()
            sockets.enter_context(connection.sock).sendall(data)
            return connection.sock

        yield open_one


def refusal(client):
    """The status and message of the JSON error that is the last thing on the socket."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        error = json.loads(response.read())["error"]
    assert response.headers["Content-Type"] == "application/json" and client.recv(1) == b""
    assert error["code"] == response.status
    assert ("Retry-After" in response.headers) == (response.status == 429)
    return response.status, error["message"]


def answered(clients):
    poll = select.poll()
    for client in clients:
        poll.register(client, select.POLLIN)
    ready = dict(poll.poll(0))
    return [client for client in clients if client.fileno() in ready]


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))


def peak_bytes(daemon):
    return memory_bytes(daemon.process.pid, "VmHWM")


UNREADABLE = {
    "announced": (POST + b"Content-Length: 999999999999\r\n\r\n", 413, "32.0 MiB"),
    "expecting": (POST + b"Expect: 100-continue\r\nContent-Length: 40000000\r\n\r\n", 413, "32.0"),
    "chunked": (CHUNKED + b"2\r\n{}\r\n2000000\r\n", 413, "32.0 MiB"),
    "long-header": (POST + b"X-Long: " + b"x" * 70_000 + b"\r\n\r\n", 400, "64.0 KiB"),
    "not-http": (b"hello\r\n\r\n", 400, "not valid HTTP"),
    "method": (b"PATCH /health HTTP/1.1\r\nHost: x\r\n\r\n", 501, "method"),
    "no-version": (b"GET /health\r\n\r\n", 400, "not valid HTTP"),
    "bad-chunk": (CHUNKED + b"two\r\n{}\r\n", 400, "not valid HTTP"),
    "two-framings": (POST + b"Content-Length: 2\r\n" + CHUNKED[len(POST) :], 400, "not valid HTTP"),
    "two-lengths": (
        POST + b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n",
        400,
        "not valid HTTP",
    ),
    "expectation": (POST + b"Expect: more\r\nContent-Length: 2\r\n\r\n", 417, "Expect"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_cannot_be_read_as_a_request_gets_a_json_error_at_once(daemon, connect, name):
    request, status, words = UNREADABLE[name]
    found, message = refusal(connect(daemon, request))
    assert found == status and words in message


def test_the_framing_of_chunks_counts_towards_the_limit(daemon, connect):
    status, message = refusal(connect(daemon, CHUNKED + b"1;" + b"x" * 37 * MIB))
    assert status in (400, 413) and "larger than" in message


def test_a_client_that_sends_far_ahead_of_its_reply_is_not_read(daemon, connect):
    body = b'{"prompt": [1], "max_tokens": 1}'
    with daemon.workers_paused():
        client = connect(daemon, POST + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        client.settimeout(0.2)
        with pytest.raises(TimeoutError):
            client.sendall(POST + b"Content-Length: 9000000\r\n\r\n" + bytes(8 * MIB))
    client.settimeout(30)
    assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.plain_build
@pytest.mark.parametrize(
    "start",
    [POST + b"Content-Length: 30000000\r\n\r\n", CHUNKED + b"100000\r\n"],
    ids=["by-length", "in-chunks"],
)
def test_unfinished_bodies_share_one_budget_and_the_largest_gives_way(
    serve, tiny, peft, connect, start
):
    daemon = serve(tiny.model(), *BUDGET)
    before, idle = peak_bytes(daemon), descriptors(daemon)
    body = json.dumps({"prompt": [1], "max_tokens": 1}).encode().ljust(MIB // 2)
    modest = connect(daemon, POST + b"Content-Length: %d\r\n\r\n" % len(body) + body[:-1])
    stalled = [connect(daemon, start + b" " * MIB + b"\r\n") for _ in range(40)]
    wait_until(lambda: len(answered(stalled)) == 40 - 7, "all to be refused that exceed 8 MiB")

    status, message = refusal(answered(stalled)[0])
    assert status == 429 and "8.0 MiB (--client-memory)" in message
    assert SANITIZED or peak_bytes(daemon) - before < 24 * MIB
    modest.sendall(body[-1:])
    assert modest.recv(12) == b"HTTP/1.1 200" and serves(daemon, "base", peft["base"])

    # All of the budget comes back, from clients that left and from requests that were answered.
    for client in [modest, *stalled]:
        client.close()
    wait_until(lambda: descriptors(daemon) <= idle, "the connections to close")
    for _ in range(2):
        assert daemon.post("/v1/completions", body.ljust(8 * MIB - 1000)).status == 200


def test_bodies_count_until_they_are_answered_and_small_requests_still_pass(serve, tiny):
    daemon = serve(tiny.model(), *BUDGET)
    body = json.dumps({"prompt": [1], "max_tokens": 1}).encode().ljust(4 * MIB - 1000)
    with daemon.workers_paused(until_requests=3):
        calls = [daemon.send("POST", "/v1/completions", body) for _ in range(2)]
        wait_until(lambda: sum(daemon.status()["requests"].values()) == 2, "both to arrive")
        assert daemon.post("/v1/completions", body).status == 429
        calls.append(daemon.send("POST", "/v1/completions", body[:50_000]))
    assert [call.reply().status for call in calls] == [200] * 3


def test_unread_replies_share_that_budget(serve, tiny, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    vocabulary = model / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<|start|>", "x" * 4000))
    daemon = serve(model, "--client-memory", "2M")
    # Each reply is 0.8 MB, and so far below the limit for one client.
    body = {"prompt": [1], "max_tokens": 200, "logit_bias": {START: 100}}
    body["skip_special_tokens"] = False
    with daemon.workers_paused(until_requests=8):
        stalled = [daemon.stream("/v1/completions", body) for _ in range(8)]
    check_ledger(daemon)

    def is_whole(call):
        try:
            return call.reply().body.endswith(b"data: [DONE]\n\n")
        except http.client.IncompleteRead:
            return False

    # A socket's own buffer takes a part of each.
    assert sum(map(is_whole, stalled)) in (2, 3)


@pytest.mark.parametrize("bound", ["memory", "descriptors"])
def test_silent_connections_make_room_for_others(tiny, plain, peft, connect, bound):
    daemon = Daemon(tiny.model(), *BUDGET * (bound == "memory"), adapters={"r5": plain["r5"]})
    if bound == "descriptors":
        daemon.command = ["prlimit", "--nofile=256", *daemon.command]
    with daemon:
        idle = descriptors(daemon)
        with daemon.workers_paused():
            patient = daemon.send("POST", "/v1/completions", {"prompt": [1], "max_tokens": 1})
            wait_until(lambda: daemon.status()["requests"]["running"], "it to run")
            silent = [connect(daemon, POST[: i % 2 * 20]) for i in range(400)]
            assert daemon.get("/health").status == 200
        assert patient.reply().status == 200
        # Loading the adapter takes a descriptor too.
        assert serves(daemon, "r5", peft["r5"]) and descriptors(daemon) <= idle + 128
        assert answered(silent[:272]) == silent[:272] and not answered(silent[-120:])


def test_when_every_connection_is_busy_the_next_is_told_so(serve, tiny, connect):
    daemon = serve(tiny.model(), "--client-memory", "256K", "--log-level", "debug")
    body = {"prompt": [1], "max_tokens": 1}
    with daemon.workers_paused():
        calls = [daemon.send("POST", "/v1/completions", body) for _ in range(3)]
        wait_until(lambda: sum(daemon.status()["requests"].values()) == 3, "them to arrive")
        calls.append(daemon.send("POST", "/v1/completions", body))
        wait_until(lambda: daemon.log.count("POST /v1/completions") == 4, "the last to arrive")
        status, message = refusal(connect(daemon))
        calls.pop().close()
        wait_until(lambda: "status=499" in daemon.log, "a connection to be free")
    assert status == 429 and "4 connections" in message
    assert [call.reply().status for call in calls] == [200] * 3


@contextmanager
def frozen(daemon):
    """What is sent meanwhile reaches the daemon all at once."""
    freeze(daemon.process.pid)
    try:
        yield
    finally:
        os.kill(daemon.process.pid, signal.SIGCONT)


def test_a_burst_past_the_bound_on_connections_loses_no_request(serve, tiny, connect):
    daemon = serve(tiny.model(), "--client-memory", "256K")
    body = json.dumps({"prompt": [1], "max_tokens": 1}).encode()
    request = POST + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    with frozen(daemon):
        clients = [connect(daemon, request) for _ in range(30)]
    statuses = []
    for client in clients:
        with client:
            statuses.append(client.recv(12))
    assert set(statuses) <= {b"HTTP/1.1 200", b"HTTP/1.1 429"} and statuses[0].endswith(b"200")


def test_at_that_bound_a_kept_connection_is_answered_and_told_to_close(serve, tiny):
    daemon = serve(tiny.model(), "--client-memory", "256K")
    with ExitStack() as connections:
        kept = [connections.enter_context(closing(daemon.connect())) for _ in range(3)]
        for connection in kept:
            connection.request("GET", "/health")
            connection.getresponse().read()
        time.sleep(0.1)  # They are then old enough to be displaced.
        with frozen(daemon):
            newcomers = [daemon.send("GET", "/health") for _ in range(4)]
            for connection in kept:
                connection.request("GET", "/health")
        replies = [Call(connection).reply() for connection in kept]
    assert [reply.status for reply in replies] == [200] * 3
    assert "close" in [reply.headers["Connection"] for reply in replies]
    assert {call.reply().status for call in newcomers} <= {200, 429}


def thread_seconds(daemon, name):
    """The processor time of each thread of that name."""
    threads = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    named = [path for path in threads if (path / "comm").read_text() == f"{name}\n"]
    return [int((path / "schedstat").read_text().split()[0]) / 1e9 for path in named]


def test_a_grammar_or_a_large_reply_leaves_the_threads_of_plain_requests_alone(serve, tiny):
    daemon = serve(tiny.model())
    for name, fields in [
        ("api-medium", {"guided_regex": "[a-z]+", "max_tokens": 1}),
        ("api-large", {"logprobs": 20, "n": 32, "max_tokens": 25, "ignore_eos": True}),
    ]:
        before = thread_seconds(daemon, name)
        daemon.complete([1], max_tokens=1)
        assert thread_seconds(daemon, name) == before
        daemon.complete([1], **fields)
        wait_until(lambda: thread_seconds(daemon, name) != before, name, timeout_s=5)  # noqa: B023


def send_long_words(daemon):
    """Three times as many as there can be threads to tokenize them, which takes a while."""
    body = json.dumps({"prompt": "the" * 2**18}).encode()
    count = 3 * len(thread_seconds(daemon, "api-large"))
    return concurrently(lambda _: daemon.send("POST", "/v1/completions", body), range(count))


@pytest.mark.plain_build
@pytest.mark.parametrize("ending", ["hang-up", "stop"])
def test_long_prompts_hold_up_no_short_one_and_are_skipped_once_unwanted(serve, tiny, ending):
    daemon = serve(tiny.model())
    calls = send_long_words(daemon)
    daemon.complete([1], max_tokens=1)
    if ending == "stop":
        daemon.process.terminate()
        assert {call.reply().status for call in calls} <= {400, 503}
        assert daemon.wait() == 0
    for call in calls:
        call.close()
    wait_until(lambda: daemon.log.count(" status=") == len(calls) + 1, "all to be logged")
    # One that was tokenized is refused for its length.
    assert daemon.log.count("status=503" if ending == "stop" else "status=499") >= len(calls) / 3
