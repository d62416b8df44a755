"""The shipped HAProxy configuration, in front of three real daemons."""

import json
import os
import signal
from contextlib import ExitStack, contextmanager, suppress
from http.client import IncompleteRead

import openai
import pytest

from tests.support.answers import request_body
from tests.support.daemon import TIMEOUT_S, Daemon, concurrently, freeze, wait_until
from tests.support.haproxy import SERVERS, Haproxy
from tests.support.loractl import agrees

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

KEY, ADMIN_KEY = "client-secret", "admin-secret"
NAMES = [f"team/adapter-{number}" for number in range(9)]
ODD_NAME = 'été "你好"'


@pytest.fixture(scope="module")
def proxy(tiny, plain):
    flags = ("--listen", "127.0.0.1:0", "--api-key", KEY, "--admin-key", ADMIN_KEY)
    flags += ("--drain-timeout", TIMEOUT_S)
    adapters = dict.fromkeys([*NAMES, ODD_NAME], plain["r5"])
    with ExitStack() as stack:
        daemons = [Daemon(tiny.model(), *flags, adapters=adapters) for _ in SERVERS]
        yield stack.enter_context(Haproxy(concurrently(stack.enter_context, daemons), KEY))


def settle(proxy):
    """A reply can arrive before HAProxy has counted its end, and would then count as load."""
    wait_until(lambda: not any(proxy.under_way().values()), "HAProxy to be idle")


def server_of(proxy, path, body):
    settle(proxy)
    reply = proxy.client.post(path, body)
    assert reply.status == 200, reply.text
    return reply.headers["X-Lorad-Server"]


def completion(model, **fields):
    return {"prompt": "Hi", "max_tokens": 1, "model": model} | fields


def homes(proxy):
    return {name: server_of(proxy, "/v1/completions", completion(name)) for name in NAMES}


def test_every_way_of_naming_an_adapter_leads_to_one_daemon(proxy):
    def generation(**parameters):
        return {"inputs": "Hi", "parameters": {"max_new_tokens": 1} | parameters}

    home = homes(proxy)
    assert set(home.values()) == set(SERVERS)
    for name in NAMES[:5]:
        decoy = {"role": "user", "content": f'"model": "{NAMES[-1]}"', "model": NAMES[-2]}
        requests = [
            ("/v1/completions", completion(f"{name}@1", stream=True)),
            ("/v1/chat/completions", {"messages": [decoy], "max_tokens": 1, "model": name}),
            ("/generate", generation(adapter_id=name)),
            ("/generate_stream", generation(adapter_id=name)),
            ("/", generation(adapter_id=None, merged_adapters={"ids": [name], "weights": [1]})),
        ]
        assert [server_of(proxy, *request) for request in requests] == [home[name]] * 5


def test_a_name_outside_ascii_is_served_however_it_is_written(proxy):
    escaped = completion(ODD_NAME)
    plain = json.dumps(escaped, ensure_ascii=False).encode()
    assert len({server_of(proxy, "/v1/completions", plain) for _ in SERVERS}) == 1
    assert server_of(proxy, "/v1/completions", escaped) in SERVERS


def test_requests_that_name_no_adapter_go_to_each_in_turn(proxy):
    bodies = [("/v1/completions", completion("")), ("/generate", {"inputs": "Hi"})]
    bodies[1][1]["parameters"] = {"adapter_id": None, "max_new_tokens": 1}
    for request in bodies:
        assert len({server_of(proxy, *request) for _ in range(12)}) > 1


def test_long_bodies_are_routed_while_they_fit_a_buffer_and_served_beyond(proxy):
    for name, server in list(homes(proxy).items())[:4]:
        body = {"user": "x" * 1_000_000} | completion(name)
        assert server_of(proxy, "/v1/completions", body) == server
    reply = proxy.client.post("/v1/completions", {"user": "x" * 5_000_000} | completion(NAMES[0]))
    assert reply.ok()["model"] == NAMES[0]


def test_the_openai_client_streams_and_keys_are_checked(proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    address = f"http://127.0.0.1:{proxy.port}/v1"
    request = completion(NAMES[0], max_tokens=8, temperature=0)
    with openai.OpenAI(base_url=address, api_key=KEY) as client:
        pieces = [
            chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)
        ]
        assert "".join(pieces) == client.completions.create(**request).choices[0].text
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").completions.create(**request)


def test_routes_for_one_daemon_are_refused(proxy):
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    loads = [f"{prefix}/load_lora_adapter" for prefix in ("", "/v1", "/skyrl/v1")]
    for path in ("/admin/remove", "/v1/unload_lora_adapter", "/metrics", *loads):
        reply = proxy.client.post(path, {"name": NAMES[0], "lora_name": NAMES[0]}, admin)
        assert reply.status == 403 and "loractl apply" in reply.json()["error"]["message"]


def test_a_popular_adapter_spills_over_and_hanging_up_frees_the_daemons(proxy):
    def held():
        return [sum(daemon.status()["requests"].values()) for daemon in proxy.daemons.values()]

    home = homes(proxy)[NAMES[0]]
    settle(proxy)
    with ExitStack() as stack:
        for daemon in proxy.daemons.values():
            stack.enter_context(daemon.workers_paused())
        calls = []
        for count in range(1, 13):
            calls.append(proxy.client.send("POST", "/v1/completions", completion(NAMES[0])))
            wait_until(lambda count=count: sum(proxy.under_way().values()) == count, "the request")
        assert proxy.under_way()[home] == max(proxy.under_way().values()) == 1.5 * 12 / 3
        wait_until(lambda: sum(held()) == 12, "the requests to reach the daemons")
        for call in calls:
            call.close()
        wait_until(lambda: not any(proxy.under_way().values()), "HAProxy to hang up too", 20)
    wait_until(lambda: not any(held()), "the requests to end")


@contextmanager
def held_at(proxy, daemon, body):
    """A request that has reached the daemon, and gets no token there until the block ends."""
    settle(proxy)
    worker = daemon.status()["devices"][0]["pid"]
    freeze(worker)
    try:
        call = proxy.client.send("POST", "/v1/completions", body)
        wait_until(lambda: any(daemon.status()["requests"].values()), "the request to arrive")
        yield call
    finally:
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGCONT)


def restart(daemon):
    daemon.command[daemon.command.index("--listen") + 1] = f"127.0.0.1:{daemon.port}"
    daemon.start()


def test_one_daemon_killed_and_one_drained_lose_only_a_stream_that_had_begun(proxy, peft):
    def body(name):
        return request_body(name, case["prompt"], 2)

    def answerer(reply):
        assert agrees(reply.ok()["choices"][0], case)
        return reply.headers["X-Lorad-Server"]

    def ask_all():
        return concurrently(
            lambda n: answerer(proxy.client.post("/v1/completions", body(n))), NAMES
        )

    case = peft["r5"]["cases"][1]
    before = homes(proxy)
    name_at = {server: name for name, server in before.items()}
    doomed, draining, _ = proxy.daemons.values()

    settle(proxy)
    endless = completion(name_at["gpu1"], max_tokens=2000, n=16, ignore_eos=True)
    with proxy.client.stream("/v1/completions", endless) as stream:
        frames = stream.frames()
        assert next(frames) and stream.response.headers["X-Lorad-Server"] == "gpu1"
        doomed.kill()
        with suppress(IncompleteRead, ConnectionError):
            assert "[DONE]" not in frames
    assert "gpu1" not in ask_all()
    restart(doomed)
    wait_until(lambda: "gpu1" in proxy.up(), "the restart to be noticed")

    with held_at(proxy, doomed, body(name_at["gpu1"])) as call:
        doomed.kill()
    assert answerer(call.reply()) != "gpu1"
    wait_until(lambda: "gpu1" not in proxy.up(), "the kill to be noticed")
    moved = {name for name, server in homes(proxy).items() if server != before[name]}
    assert moved == {name for name in NAMES if before[name] == "gpu1"}

    with held_at(proxy, draining, body(name_at["gpu2"]) | {"stream": True}) as stream:
        proxy.command("disable health daemons/gpu2")  # to stay in the moment before a check
        draining.process.terminate()
        wait_until(lambda: draining.get("/health").status == 503, "the drain to begin")
        assert set(ask_all()) == {"gpu3"}
        assert proxy.statistics()["gpu2"]["status"] == "no check"
        proxy.command("enable health daemons/gpu2")
        wait_until(lambda: proxy.up() == {"gpu3"}, "the drain to be noticed")
    with stream:
        *_, last, end = stream.frames()
    assert stream.response.headers["X-Lorad-Server"] == "gpu2"
    assert end == "[DONE]" and json.loads(last)["choices"][0]["finish_reason"] == "length"
    assert draining.wait() == 0

    concurrently(restart, [doomed, draining])
    wait_until(lambda: proxy.up() == set(SERVERS), "both to be back")
    assert homes(proxy) == before
