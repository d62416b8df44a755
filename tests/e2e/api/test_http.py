"""Connections: keys, limits, and clients that hang up or stall."""

import http.client
import json
import os
import re
import select
import shutil
import socket
import struct
import subprocess
import sys
from itertools import islice

import pytest

from tests.oracle.tokenizer import START
from tests.support.daemon import TIMEOUT_S, Daemon, UnixConnection, concurrently, wait_until

COMPLETIONS = "/v1/completions"
LONG = {"prompt": [1, 2, 3], "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def daemon(tiny):
    flags = ["--listen", "127.0.0.1:0", "--api-key", "user-key", "--admin-key", "admin-key"]
    with Daemon(tiny.model(), *flags, adapters=tiny.adapters("a")) as running:
        yield running


def over_tcp(daemon, path, key=None):
    connection = http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=TIMEOUT_S)
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
        return connection.getresponse().status
    finally:
        connection.close()


def raw_request(body, extra_headers=""):
    data = json.dumps(body).encode()
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n"
    return f"{head}{extra_headers}\r\n".encode() + data


def connect(daemon):
    connection = UnixConnection(daemon.socket)
    connection.connect()
    return connection.sock


def generated(daemon):
    return daemon.status()["totals"]["generated_tokens"]


def wait_for_hang_up(daemon, request_id):
    """Until lorad has given the request up, and holds nothing for it."""
    wait_until(lambda: f"id={request_id} " in daemon.log, "the request to end")
    assert f"id={request_id} route={COMPLETIONS} status=499" in daemon.log

    def is_idle():
        status = daemon.status()
        return not any(status["requests"].values()) and status["devices"][0]["memory"]["kv"] == 0

    wait_until(is_idle, "its pages to be free")


# ---- Routes and keys


def test_unknown_routes_and_methods_get_json_errors(daemon):
    missing, wrong = daemon.get("/v2/nothing"), daemon.get(COMPLETIONS)
    assert (missing.status, missing.json()["error"]["code"]) == (404, 404)
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")


def test_every_reply_has_a_request_id(daemon):
    made = {daemon.get(path).headers["X-Request-Id"] for path in ("/health", "/version", "/none")}
    assert len(made - {None}) == 3
    body = {"prompt": [1], "max_tokens": 1}
    given = daemon.post(COMPLETIONS, body, {"X-Request-Id": "mine-1"})
    assert (given.headers["X-Request-Id"], given.ok()["id"]) == ("mine-1", "cmpl-mine-1")
    assert daemon.post(COMPLETIONS, body | {"request_id": "mine-2"}).ok()["id"] == "cmpl-mine-2"
    unusable = daemon.post(COMPLETIONS, body | {"request_id": "two\r\nlines"})
    assert unusable.headers["X-Request-Id"].isalnum()


def test_tcp_needs_the_right_key_for_each_route(daemon):
    keys = (None, "wrong", "user-key", "admin-key")
    assert [over_tcp(daemon, "/health", key) for key in keys] == [200, 200, 200, 200]
    assert [over_tcp(daemon, "/v1/models", key) for key in keys] == [401, 401, 200, 200]
    assert [over_tcp(daemon, "/admin/status", key) for key in keys] == [401, 401, 403, 200]
    assert "-key" not in daemon.log


def test_tcp_has_no_admin_routes_without_an_admin_key(tiny, serve):
    daemon = serve(tiny.model(), "--listen", "127.0.0.1:0")
    assert (over_tcp(daemon, "/v1/models"), over_tcp(daemon, "/admin/status")) == (200, 403)


AS_ANOTHER_USER = """
import json, os, socket, sys
os.setgroups(json.loads(sys.argv[2])); os.setgid(54321); os.setuid(54321)
for path in "/v1/models", "/admin/status":
    client = socket.socket(socket.AF_UNIX); client.connect(sys.argv[1])
    client.sendall(f"GET {path} HTTP/1.0\\r\\n\\r\\n".encode()); print(int(client.recv(12)[9:]))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can call as another user")
def test_admin_routes_check_the_peers_groups(tiny, serve):
    daemon = serve(tiny.model(), "--admin-group", 54322)
    assert daemon.socket.stat().st_gid == 54322
    daemon.folder.chmod(0o711)
    daemon.socket.chmod(0o666)
    for groups, statuses in ([], "200 403"), ([54322], "200 200"):
        command = [sys.executable, "-c", AS_ANOTHER_USER, daemon.socket, json.dumps(groups)]
        assert subprocess.check_output(command, text=True).split() == statuses.split()


def test_status_adds_up(daemon):
    before = daemon.status()["totals"]
    daemon.complete([5, 6, 7], model="a", max_tokens=4, ignore_eos=True)
    status = daemon.status()
    memory = status["devices"][0]["memory"]
    assert sum(memory[part] for part in ("adapters", "kv", "cached", "free")) == memory["pool"]
    assert memory["adapters"] > 0 < status["swaps"]["count"]
    gained = {key: status["totals"][key] - before[key] for key in before}
    assert (gained["prompt_tokens"], gained["generated_tokens"]) == (3, 4)


# ---- Connections


def test_one_connection_carries_requests_in_turn_even_sent_ahead(daemon):
    body = {"prompt": [1], "max_tokens": 2}
    with connect(daemon) as client:
        client.sendall(
            raw_request(body | {"stream": True})
            + b"HEAD /version HTTP/1.1\r\nHost: x\r\n\r\n"
            + raw_request(body | {"top_p": 9})
            + raw_request(body, "Connection: close\r\n")
        )
        replies = client.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"200", b"400", b"200"]
    assert replies[1].endswith(b"\r\n\r\n")


def test_a_client_that_expects_100_continue_gets_it_and_then_its_reply(daemon):
    request = raw_request({"prompt": [1]}, "Expect: 100-continue\r\nConnection: close\r\n")
    head, blank_line, body = request.partition(b"\r\n\r\n")
    with connect(daemon) as client:
        client.sendall(head + blank_line)
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200")


def read_reply(client):
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response, response.read()


def test_a_request_may_arrive_in_any_pieces_and_trailers_are_not_headers(daemon):
    request = (
        b"POST http://x/v1/completions?a=b HTTP/1.1\r\nHost: x\r\nEmpty:\r\n"
        b"x-request-id: \tpieces \r\nTransfer-Encoding: chunked\r\n\r\n"
        b'a;note=1\r\n{"prompt":\r\n4\r\n[1]}\r\n0\r\nAuthorization: Bearer user-key\r\n\r\n'
    )
    with connect(daemon) as client:
        for byte in request:
            client.send(bytes([byte]))
            daemon.get("/version")  # The loop reads the byte before it answers this.
        assert json.loads(read_reply(client)[1])["id"] == "cmpl-pieces"
    with socket.create_connection(("127.0.0.1", daemon.port)) as client:
        client.sendall(request)
        assert read_reply(client)[0].status == 401


def test_an_offer_of_http_2_is_passed_over(daemon):
    """Java's client makes one by default."""
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    with connect(daemon) as client:
        for request in (
            raw_request({"prompt": [1]}, offer),
            f"GET /health HTTP/1.1\r\n{offer}\r\n".encode(),
        ):
            for _ in range(2):
                client.sendall(request)
                assert read_reply(client)[0].status == 200


def test_http_1_0_keeps_a_connection_if_asked_and_ends_a_stream_by_closing(daemon):
    """nginx speaks it to its upstreams by default."""
    with connect(daemon) as client:
        client.sendall(b"GET /version HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        assert read_reply(client)[0].headers["Connection"] == "keep-alive"
        request = raw_request({"prompt": [1], "stream": True}, "Connection: keep-alive\r\n")
        client.sendall(request.replace(b"HTTP/1.1", b"HTTP/1.0"))
        response, body = read_reply(client)
    assert "Transfer-Encoding" not in response.headers
    assert body.startswith(b"data: {") and body.endswith(b"data: [DONE]\n\n")


def test_hundreds_of_clients_at_once_are_all_answered(daemon):
    replies = concurrently(lambda token: daemon.complete([token], max_tokens=1), range(300))
    assert len({reply["id"] for reply in replies}) == 300


def test_an_oversized_body_or_prompt_is_refused(daemon):
    refusal = daemon.post(COMPLETIONS, b" " * (32 * 2**20 + 1))
    assert refusal.status == 413 and "32.0 MiB" in refusal.json()["error"]["message"]
    error = daemon.post(COMPLETIONS, {"prompt": "x" * (8 * 2**20 + 1)}).json()["error"]
    assert error["param"] == "prompt"
    assert "limit is 8.0 MiB" in error["message"]
    assert "prompt is too long" in error["message"], "LiteLLM falls back on these words"


def test_a_full_queue_answers_429_and_recovers(tiny, serve):
    daemon = serve(tiny.model(), "--max-num-seqs", 1, "--max-waiting", 2)
    body = {"prompt": [1], "max_tokens": 2}
    with daemon.workers_paused():
        calls = [daemon.stream(COMPLETIONS, body) for _ in range(6)]
        sockets = {call.connection.sock: call for call in calls}
        [first, *_], _, _ = select.select(list(sockets), [], [], TIMEOUT_S)
        refusal = sockets.pop(first).reply()
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    assert 200 in [call.reply().status for call in sockets.values()]


# ---- Hang-ups and stalls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 16])
def test_a_hang_up_before_the_reply_cancels_the_request(daemon, stream, n):
    before, name = generated(daemon), f"early-{stream}-{n}"
    with daemon.workers_paused():
        body = LONG | {"model": "a", "n": n, "stream": stream, "request_id": name}
        with daemon.send("POST", COMPLETIONS, body):
            wait_until(lambda: sum(daemon.status()["requests"].values()) == n, "it to arrive")
        daemon.status()  # The loop sees the hang-up before it answers this.
    wait_for_hang_up(daemon, name)
    assert generated(daemon) - before <= 2 * n


def test_a_hang_up_during_a_stream_frees_its_pages(daemon):
    with daemon.stream(COMPLETIONS, LONG | {"n": 16, "request_id": "midway"}) as call:
        next(call.events())
        with daemon.workers_paused():
            assert daemon.status()["devices"][0]["memory"]["kv"] > 0
            call.close()
            before = generated(daemon)  # The loop sees the hang-up before it answers this.
    wait_for_hang_up(daemon, "midway")
    assert generated(daemon) - before <= 2 * 16


def test_a_tcp_reset_is_a_hang_up_too(daemon):
    with daemon.workers_paused():
        with socket.create_connection(("127.0.0.1", daemon.port)) as client:
            body = LONG | {"request_id": "reset"}
            client.sendall(raw_request(body, "Authorization: Bearer user-key\r\n"))
            wait_until(lambda: any(daemon.status()["requests"].values()), "it to arrive")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        daemon.status()
    wait_for_hang_up(daemon, "reset")


def test_a_reader_that_stalls_is_dropped_and_delays_nobody(tiny, serve, tmp_path):
    # A token of 4 KB is spelled three times in a frame, so some 1,400 frames reach the limit.
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    vocabulary = model / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<|start|>", "x" * 4000))
    daemon = serve(model)
    body = LONG | {"logit_bias": {START: 100}, "skip_special_tokens": False, "request_id": "stall"}
    with daemon.stream(COMPLETIONS, body | {"n": 32, "logprobs": 0}) as call:
        assert daemon.complete([1], max_tokens=2, ignore_eos=True)["usage"]["total_tokens"] == 3
        wait_for_hang_up(daemon, "stall")
        with pytest.raises(http.client.IncompleteRead):
            call.reply()
    # No frame is made after the drop, however many tokens were waiting for the loop by then.
    frames = int(re.search(r"id=stall .* output_tokens=(\d+) .*stream unread", daemon.log)[1])
    assert 15 * 2**20 < frames * 3 * 4000 < 17 * 2**20


def test_the_worker_does_not_run_far_ahead_of_what_is_written(tiny, serve):
    # The smallest model makes a token in less time than its 20 alternatives take to write.
    daemon = serve(tiny.model("llama3.2"))
    with daemon.stream(
        COMPLETIONS, LONG | {"n": 128, "logprobs": 20, "request_id": "rich"}
    ) as call:
        assert len(list(islice(call.frames(), 4000))) == 4000
    wait_for_hang_up(daemon, "rich")
    written = int(re.search(r"id=rich .* output_tokens=(\d+) .*hung up", daemon.log)[1])
    # The worker waits at 1,024, and a few steps were under way.
    assert generated(daemon) - written <= 1024 + 4 * 128


def test_only_clients_that_never_finish_a_request_are_timed_out(tiny, serve):
    daemon = serve(tiny.model(), "--client-timeout", 0.5)
    with daemon.workers_paused(), connect(daemon) as silent, connect(daemon) as trickling:
        patient = daemon.send("POST", COMPLETIONS, {"prompt": [1], "max_tokens": 1})
        trickling.sendall(b"GET /health HTTP/1.1\r\nX-Endless: ")
        with pytest.raises(ConnectionError):
            wait_until(lambda: not trickling.send(b"x"), "the slow client to be dropped")
        assert silent.recv(1) == b""
    assert patient.reply().status == 200
