"""Moving names between versions, alone and under traffic. Answers are compared with PEFT's."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.oracle.tiny import Lora
from tests.support.daemon import wait_until
from tests.support.loractl import Loractl, agrees, ask, check_ledger, held_request, serves


@pytest.fixture
def ctl(serve, tiny, plain):
    return Loractl(serve(tiny.model(), adapters={"sql": plain["r5"]}))


def cached_tokens(daemon, case):
    return ask(daemon, "sql", case).ok()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_new_version_shares_no_cached_prefix_and_a_rollback_matches(ctl, plain, peft):
    long_case = peft["r5"]["cases"][-1]
    assert cached_tokens(ctl.daemon, long_case) == 0 < cached_tokens(ctl.daemon, long_case)
    ctl("add", "sql", plain["r16"], "--no-promote")
    assert serves(ctl.daemon, "sql", peft["r5"]) and not serves(ctl.daemon, "sql", peft["r16"])
    assert "sql@2 is live" in ctl("promote", "sql@2")
    assert cached_tokens(ctl.daemon, long_case) == 0
    assert serves(ctl.daemon, "sql", peft["r16"]) and serves(ctl.daemon, "sql@1", peft["r5"])
    assert ctl.json("rollback", "sql")["version"] == 1
    assert serves(ctl.daemon, "sql", peft["r5"])

    ctl("disable", "sql")
    assert ask(ctl.daemon, "sql", long_case).status == 409
    ctl("enable", "sql")
    assert "live version" in ctl.refused("rm", "sql@1")
    assert "newest is sql@2" in ctl.refused("promote", "sql")
    ctl("rm", "sql@2")
    assert "no earlier version" in ctl.refused("rollback", "sql")
    assert ctl.json("add", "sql", plain["r1"])["version"] == 3
    check_ledger(ctl.daemon)


def test_a_promotion_first_brings_the_version_to_the_old_ones_tier(ctl, plain):
    ctl("add", "sql", plain["r1"])
    assert ctl.tiers("sql") == {1: "disk", 2: "disk"}
    ctl("preload", "sql")
    ctl("evict", "sql")
    ctl("rollback", "sql")
    assert ctl.tiers("sql") == {1: "host", 2: "host"}

    ctl("preload", "sql")
    with ctl.daemon.workers_paused():
        assert "was not changed" in ctl.refused("promote", "sql@2", "--timeout", 0.05)
        adding = ctl.start("add", "sql", plain["r16"])
        wait_until(lambda: ctl.json("imports")[-1]["stage"] == "load", "the load")
        assert ctl.json("show", "sql")["version"] == 1 and 3 not in ctl.tiers("sql")
    assert "sql@3" in adding.communicate()[0]
    assert ctl.tiers("sql")[3] == "device"


def test_a_stale_view_changes_nothing(ctl, plain):
    ctl("add", "sql", plain["r1"], "--expect", 1)
    before = ctl("export")
    for command in (
        ["promote", "sql@1"],
        ["rollback", "sql"],
        ["rm", "sql"],
        ["add", "sql", plain["r16"]],
    ):
        assert "nothing was changed" in ctl.refused(*command, "--expect", 1)
    assert ctl("export") == before


def test_a_pin_follows_the_live_version_even_where_only_one_fits(ctl, tiny):
    def pinned():
        return ctl.json("status")["devices"][0]["pinned"]

    ctl("pin", "sql")
    second = ctl.json("add", "sql", tiny.adapter("a"))
    assert pinned() == second["bytes"]
    ctl("evict", "sql@1")
    pool = ctl.json("status")["devices"][0]["memory"]["pool"]
    ctl("set", "adapter-memory-fraction", 1.1 * second["bytes"] / pool)
    ctl("add", "sql", tiny.adapter("b"))
    assert ctl.tiers("sql") == {1: "host", 2: "host", 3: "device"} and pinned() == second["bytes"]

    message = ctl.refused("add", "sql", tiny.adapter("c", lora=Lora(rank=64)))
    assert "was not changed" in message and "MiB" in message
    assert ctl.tiers("sql")[3] == "device" and pinned() == second["bytes"]
    ctl("rm", "sql")
    assert pinned() == 0 == ctl.json("status")["devices"][0]["memory"]["adapters"]


def test_a_canary_gets_its_share_and_show_compares_the_versions(ctl, plain, peft):
    ctl("add", "sql", plain["r16"], "--no-promote")
    ctl("promote", "sql@2", "--share", 0.25)
    case = peft["r5"]["cases"][0]
    served = Counter(ask(ctl.daemon, "sql", case, 1).headers["X-Lorad-Adapter"] for _ in range(100))
    assert 22 <= served["sql@2"] <= 28
    shown = ctl.json("show", "sql")
    assert shown["canary"] == {"version": 2, "share": 0.25}
    for version in shown["versions"]:
        count = served[f"sql@{version['version']}"]
        assert (version["requests"], version["errors"], version["output_tokens"]) == (
            count,
            0,
            count,
        )
        assert 0 < version["mean_first_token_ms"] <= version["mean_duration_ms"]
    assert "canary 25%" in ctl("show", "sql") and "live 75%" in ctl("show", "sql")
    assert "Ended the canary sql@2" in ctl("rollback", "sql")
    assert {ask(ctl.daemon, "sql", case).headers["X-Lorad-Adapter"] for _ in range(9)} == {"sql@1"}


def test_a_running_request_finishes_on_a_version_that_was_removed(ctl, peft):
    case = peft["r5"]["cases"][1]
    digest = ctl.rows()["sql"]["digest"]
    with held_request(ctl.daemon, "sql", case) as choice:
        ctl("rm", "sql")
        assert (ctl.daemon.state / "packed" / digest).exists()
        assert ask(ctl.daemon, "sql", case).status == 404
        assert ctl.json("gc")["removed_files"] == 0
    assert agrees(choice, case)
    check_ledger(ctl.daemon)
    wait_until(lambda: not (ctl.daemon.state / "packed" / digest).exists(), "its files to go")
    assert ctl.json("gc")["removed_files"] == 0
    assert ctl.json("status")["host_cache"]["used"] == 0


def test_under_traffic_no_change_fails_a_request_or_mixes_two_versions(ctl, plain, peft):
    contents = {1: "r5", 2: "r16", 3: "r8-rslora", 4: "r1"}
    served, stop = Counter(), threading.Event()

    def client(index):
        while not stop.is_set():
            # One prompt for all, so that each version meets the others' cached pages.
            reply = ask(ctl.daemon, "sql", peft["r5"]["cases"][index % 5], 20)
            choice = reply.ok()["choices"][0]
            number = int(reply.headers["X-Lorad-Adapter"].removeprefix("sql@"))
            assert choice["token_ids"] == alone[number, index % 5], f"version {number}"
            served[number] += 1

    alone = {}
    for number, name in contents.items():
        ctl("add", "reference", plain[name])
        assert serves(ctl.daemon, "reference", peft[name])
        for index, case in enumerate(peft["r5"]["cases"]):
            alone[number, index] = ask(ctl.daemon, "reference", case, 20).ok()["choices"][0][
                "token_ids"
            ]
    ctl("rm", "reference")
    pool = ctl.json("status")["devices"][0]["memory"]["pool"]
    changes = [
        ("add", "sql", plain["r16"]),
        ("evict", "sql", "--to", "disk"),
        ("rollback", "sql"),
        ("pin", "sql"),
        ("add", "sql", plain["r8-rslora"], "--no-promote"),
        ("promote", "sql@3", "--share", 0.5),
        ("promote", "sql@3"),
        ("rm", "sql@1"),
        ("unpin", "sql"),
        ("set", "adapter-memory-fraction", 700_000 / pool),
        ("add", "sql", plain["r1"]),
        ("promote", "sql@2"),
        ("rm", "sql@4"),
        ("gc",),
    ]
    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(client, index) for index in range(6)]
        try:
            for change in changes:
                enough = served.total() + 12
                wait_until(
                    lambda n=enough: served.total() >= n or any(c.done() for c in clients),
                    "traffic",
                )
                ctl(*change)
        finally:
            stop.set()
    for finished in clients:
        finished.result()
    assert set(served) == set(contents)
    check_ledger(ctl.daemon)
