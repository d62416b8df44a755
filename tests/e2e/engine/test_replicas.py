"""Several replicas behind one socket: routing, the operator's view, and a replica's death."""

import json
import os
import shutil
import signal
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.oracle.tiny import Lora
from tests.support.answers import Comparison, request_body
from tests.support.daemon import BASE, BUILD, DEVICE, DTYPE, Daemon, devices, freeze, wait_until
from tests.support.faults import POISON, wild_pages
from tests.support.loractl import Loractl, admin, import_path, show
from tests.support.metrics import Scrape
from tests.support.programs import run_lorad
from tests.support.streams import BODIES, COMMON, check_tokens, read_tokens

SHORT = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}


@pytest.fixture
def pair(serve, tiny):
    def start(*flags, model=None, adapters=None, **rest):
        flags = ("--device", devices(2), "--replicas", 2, *flags)
        return serve(
            model or tiny.model(), *flags, adapters=adapters or tiny.adapters("ab"), **rest
        )

    return start


@pytest.fixture
def model(tiny, tmp_path):
    """A copy, which a test can hide so that no new worker starts."""
    return shutil.copytree(tiny.model(), tmp_path / "model")


def each(daemon, key):
    return [device[key] for device in daemon.status()["devices"]]


def holders(daemon, name):
    return show(daemon, name)["replicas"]


def listing(daemon):
    return {row["name"]: row for row in daemon.get("/admin/adapters").ok()["adapters"]}


def live_requests(daemon):
    return daemon.get("/admin/requests").ok()["requests"]


def send_in_turn(daemon, models, **fields):
    """For paused workers. Each request is placed before the next is sent."""
    calls, before = [], len(live_requests(daemon))
    for model in models:
        calls.append(daemon.send("POST", "/v1/completions", SHORT | {"model": model} | fields))
        wait_until(lambda: len(live_requests(daemon)) == before + len(calls), "it to arrive")
    return calls


def kill_for_good(daemon, model, pid):
    model.rename(model.with_name("hidden"))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: "failed" in each(daemon, "state"), "the replica to be given up")


def test_both_replicas_answer_as_peft_does_and_the_figures_add_up(pair, plain, peft):
    daemon = pair(adapters=plain)
    comparison = Comparison(daemon, peft)
    comparison.all_at_once("on two replicas", echo=True)

    status, scrape = daemon.status(), Scrape(daemon)
    tokens = [device["generated_tokens"] for device in status["devices"]]
    assert min(tokens) > 0 and len(set(each(daemon, "pid"))) == status["replicas"] == 2
    total = scrape.value("vllm:generation_tokens_total")
    assert total == sum(tokens) == status["totals"]["generated_tokens"]

    rows = listing(daemon)
    assert status["host_cache"]["loads"] == len(plain), "one read from disk serves both"
    assert status["swaps"]["count"] == sum(row["copies"] for row in rows.values())
    assert scrape.value("lorad_resident_versions", tier="device") == len(plain)
    for device in status["devices"]:
        name, memory = device["name"], device["memory"]
        held = sum(row["bytes"] for row in rows.values() if name in holders(daemon, row["name"]))
        assert memory["adapters"] == held
        assert scrape.value("lorad_memory_bytes", device=name, kind="adapters") == held
        assert sum(memory[use] for use in ("adapters", "kv", "cached", "free")) == memory["pool"]
    families = [line for line in scrape.text.splitlines() if line.startswith("# TYPE")]
    assert len(families) == len(set(families))

    def sampled():
        return {row["device"] for row in daemon.get("/admin/memory").ok()["samples"]}

    wait_until(lambda: len(sampled()) == 2, "the history")


def test_requests_follow_their_adapter_and_a_hot_one_spreads(pair):
    daemon = pair()
    first, second = each(daemon, "name")
    for name in "ababbb":
        daemon.complete(model=name, **SHORT)
    assert (holders(daemon, "a"), holders(daemon, "b")) == ([first], [second])

    with daemon.workers_paused():
        calls = send_in_turn(daemon, "b" * 10)
        in_order = sorted(live_requests(daemon), key=lambda row: row["ticket"])
        places = [row["replica"] for row in in_order]
        assert places[:5] == [second] * 4 + [first]
        assert Counter(places) == {first: 5, second: 5}
        row = listing(daemon)["b"]
        assert row["running"] + row["waiting"] == 10
        assert "REPLICA" in Loractl(daemon)("requests")
    assert all(call.reply().ok() for call in calls)
    assert f"On {first} and {second}," in Loractl(daemon)("why", "b")
    assert holders(daemon, "a") == [first]
    assert Loractl(daemon)("ls").count("2 replicas") == 1


def test_commands_reach_the_replicas_that_they_concern(pair, tiny):
    daemon = pair()
    ctl, both = Loractl(daemon), each(daemon, "name")
    assert "2 replicas of 1 shard" in ctl("status")
    for name in "ab":
        daemon.complete(model=name, **SHORT)
    import_path(daemon, "b", tiny.adapter("c"))
    assert holders(daemon, "b") == both[1:], "a new version goes where the old one was"

    admin(daemon, "preload", names=["b"])
    assert holders(daemon, "b") == both
    admin(daemon, "evict", names=["b"])
    assert holders(daemon, "b") == []

    admin(daemon, "pin", names=["a"])
    size = import_path(daemon, "a", tiny.adapter("d"))["bytes"]
    assert each(daemon, "pinned") == [size, size]
    assert "is pinned" in ctl.refused("set", "adapter-memory-fraction", 0)
    admin(daemon, "fraction", value=0.25)
    daemon.stop()
    daemon.start()
    assert holders(daemon, "a") == both
    for device in daemon.status()["devices"]:
        assert device["adapter_ceiling"] == pytest.approx(device["memory"]["pool"] / 4, rel=0.01)

    admin(daemon, "unpin", names=["a"])
    assert daemon.get("/admin/fraction?value=0").ok()["evicts"]["adapters"] >= 2
    assert admin(daemon, "fraction", value=0)["adapters"] == 0
    assert each(daemon, "adapter_ceiling") == [0, 0]


def test_limits_cancelling_and_draining_cover_both(pair):
    daemon = pair("--max-num-seqs", 1, "--max-waiting", 1)
    with daemon.workers_paused():
        calls = send_in_turn(daemon, [BASE] * 2)
        wait_until(lambda: daemon.status()["requests"]["running"] == 2, "both to run")
        cancelled = send_in_turn(daemon, [BASE] * 2, request_id="twice")
        assert each(daemon, "requests") == [{"running": 1, "waiting": 1}] * 2
        assert daemon.post("/v1/completions", SHORT | {"model": BASE}).status == 429
        admin(daemon, "cancel", id="twice")
        assert all("cancelled" in call.reply().text for call in cancelled)

        calls += send_in_turn(daemon, [BASE] * 2)
        daemon.process.terminate()
        wait_until(lambda: each(daemon, "state") == ["draining"] * 2, "the drain")
    assert all(call.reply().ok() for call in calls)
    assert daemon.wait() == 0


@pytest.mark.plain_build
def test_streams_of_a_replica_that_cannot_return_end_on_the_other(pair, model):
    daemon = pair(model=model)
    expected = [daemon.complete(**COMMON | body)["choices"][0]["token_ids"] for body in BODIES]
    admin(daemon, "preload", names=["a", "b"])
    (doomed, spared), names = each(daemon, "pid"), each(daemon, "name")
    with ExitStack() as open_calls:
        with daemon.workers_paused(until_requests=2 * len(BODIES)):
            calls = [
                open_calls.enter_context(daemon.stream("/v1/completions", COMMON | body))
                for body in BODIES
                for _ in range(2)
            ]
        streams = [call.events() for call in calls]
        firsts = [read_tokens([next(stream)]) for stream in streams]
        freeze(doomed)
        assert names[0] in (row["replica"] for row in live_requests(daemon)), "it ended too soon"
        kill_for_good(daemon, model, doomed)
        for index, (first, stream) in enumerate(zip(firsts, streams, strict=True)):
            check_tokens(BODIES[index // 2], first + read_tokens(stream), expected[index // 2])
    assert each(daemon, "pid")[1] == spared


def test_one_replica_serves_while_the_other_is_down_and_then_both(pair, model, plain, peft):
    daemon = pair(model=model, adapters=plain)
    comparison, names, name = Comparison(daemon, peft), each(daemon, "name"), next(iter(plain))
    cases = comparison.cases()
    with daemon.workers_paused():
        calls = [
            daemon.send("POST", "/v1/completions", request_body(model, case["prompt"], echo=True))
            for model, case in cases
        ]
        wait_until(lambda: len(live_requests(daemon)) == len(cases), "all to arrive")
        assert {row["replica"] for row in live_requests(daemon)} == set(names)
        kill_for_good(daemon, model, each(daemon, "pid")[0])
    comparison.check("after a move", [call.reply().ok() for call in calls], {"echo": True})

    assert daemon.get("/health").status == 200
    assert daemon.status()["problem"]["summary"] == f"the worker of {names[0]} is down"
    assert [value for _, value in Scrape(daemon).find("lorad_replica_ready")] == [0, 1]
    daemon.complete(**SHORT)
    admin(daemon, "pin", names=[name], timeout_s=20)
    assert holders(daemon, name) == names[1:]
    assert f"Waiting for the worker of {names[0]}." in Loractl(daemon)("why", name)

    with daemon.workers_paused():
        (orphan,) = send_in_turn(daemon, [BASE])
        os.kill(daemon.status()["devices"][1]["pid"], signal.SIGKILL)
    assert "does not start" in orphan.reply().text
    assert daemon.get("/health").status == 503

    model.with_name("hidden").rename(model)
    wait_until(lambda: holders(daemon, name) == names, "both to return, with the pin")
    assert daemon.get("/health").status == 200


def test_a_replica_that_dies_in_a_copy_leaves_the_host_cache_to_the_other(pair, model, tiny):
    planned = run_lorad("plan", "--json", "--model", model, "--device", DEVICE, "--dtype", DTYPE)
    room_for_one = "--host-cache", json.loads(planned.stdout)["adapter_bytes"]
    daemon = pair(*room_for_one, model=model, adapters=tiny.adapters("ab", lora=Lora(rank=16)))
    doomed, names = each(daemon, "pid")[0], each(daemon, "name")
    freeze(doomed)
    (call,) = send_in_turn(daemon, "a")
    wait_until(lambda: "Copying" in Loractl(daemon)("why", "a"), "the copy to be ordered")
    kill_for_good(daemon, model, doomed)
    call.reply().ok()
    admin(daemon, "preload", names=["b"], timeout_s=20)
    assert f"Waiting for the worker of {names[0]}." in Loractl(daemon)("why", "a")

    model.with_name("hidden").rename(model)
    wait_until(lambda: holders(daemon, "a") == names, "the load to end on the new worker")


def test_only_requests_outside_the_fatal_step_move_at_once(pair):
    daemon = pair("--max-num-seqs", 1)
    (doomed, spared), names = each(daemon, "pid"), each(daemon, "name")
    with daemon.workers_paused():
        calls = send_in_turn(daemon, [BASE] * 2)
        wait_until(lambda: daemon.status()["requests"]["running"] == 2, "both to run")
        calls += send_in_turn(daemon, [BASE] * 2)
        os.kill(doomed, signal.SIGKILL)
        assert calls.pop(0).reply().ok(), "the new worker answers it"
        assert [row["replica"] for row in live_requests(daemon)] == [names[1]] * 3
    assert all(call.reply().ok() for call in calls)
    assert (each(daemon, "restarts"), each(daemon, "pid")[1]) == ([1, 0], spared)


def test_a_replica_that_dies_in_every_step_loses_no_request_and_is_then_avoided(
    pair, tmp_path, plain, peft
):
    daemon = pair(adapters=plain, environment=wild_pages(tmp_path / "spared"))
    comparison, names = Comparison(daemon, peft), each(daemon, "name")
    (tmp_path / "spared").mkdir()
    (tmp_path / "spared" / str(each(daemon, "pid")[1])).touch()
    comparison.all_at_once("beside a broken replica", echo=True)
    wait_until(lambda: each(daemon, "state") == ["ready"] * 2, "another worker")
    assert each(daemon, "restarts")[0] >= 2 and each(daemon, "restarts")[1] == 0

    with daemon.workers_paused():
        calls = send_in_turn(daemon, [BASE] * 6)
        assert {row["replica"] for row in live_requests(daemon)} == {names[1]}
    assert all(call.reply().ok() for call in calls)


def test_a_request_that_kills_workers_has_its_last_chance_on_the_other_replica(pair, tmp_path):
    daemon = pair(environment=wild_pages(tmp_path / "never"))
    refusal = daemon.post("/v1/completions", {"model": BASE, "prompt": POISON})
    assert refusal.status == 500 and "the worker died 3 times" in refusal.text
    wait_until(lambda: each(daemon, "state") == ["ready"] * 2, "both to return")
    assert each(daemon, "restarts") == [2, 1]
    daemon.complete(**SHORT)


@pytest.mark.skipif(DEVICE != "cpu", reason="CPU workers stand in for its cards")
def test_unequal_cards_keep_one_fraction_and_a_request_finds_the_one_it_fits(installed, tiny):
    cards = [{"name": "mock", "memory_bytes": mebibytes << 20} for mebibytes in (2800, 1400)]
    answer = json.dumps({"devices": cards})
    flags = ("--device", "cuda", "--dtype", "bf16")
    daemon = Daemon(tiny.model(), *flags, without=["--pool-size"], adapters=tiny.adapters("a"))
    script = f"[ $1 = --list ] || exec {BUILD}/lorad-cpu $1\necho '{answer}'"
    daemon.command[0] = str(installed(script))
    with daemon:
        large, small = (memory["pool"] for memory in each(daemon, "memory"))
        admin(daemon, "pin", names=["a"])
        only_the_large = show(daemon, "a")["bytes"] * 2 / (large + small)
        before = each(daemon, "adapter_ceiling")
        assert not daemon.get(f"/admin/fraction?value={only_the_large:f}").ok()["allowed"]
        assert "is pinned" in daemon.post("/admin/fraction", {"value": only_the_large}).text
        assert each(daemon, "adapter_ceiling") == before

        admin(daemon, "unpin", names=["a"])
        admin(daemon, "fraction", value=only_the_large)
        with daemon.workers_paused():
            calls = send_in_turn(daemon, "a" * 6)
            assert {row["replica"] for row in live_requests(daemon)} == {"cuda:0"}
        assert all(call.reply().ok() for call in calls)
