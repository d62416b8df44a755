"""Where adapters live: the operator's moves, the ceiling, explanations, and churn."""

import math
import os
import random
import re
from contextlib import ExitStack, contextmanager
from itertools import combinations, product

import pytest
from threadpoolctl import threadpool_limits

from tests.oracle.cases import COMMON_ADAPTERS
from tests.oracle.forward import FAMILY, Forward
from tests.oracle.tiny import write_adapter
from tests.support.answers import request_body
from tests.support.daemon import concurrently, wait_until
from tests.support.loractl import (
    SANITIZED,
    Loractl,
    admin,
    agrees,
    ask,
    check_ledger,
    held_request,
    memory_bytes,
    serves,
    unsanitized,
)


@pytest.fixture
def ctl(serve, tiny, plain):
    return Loractl(serve(tiny.model(), adapters=plain))


def device(ctl):
    return ctl.daemon.status()["devices"][0]


def set_ceiling(ctl, size):
    ctl("set", "adapter-memory-fraction", (size + 1) / device(ctl)["memory"]["pool"])


def test_every_view_agrees_after_each_move(ctl, peft):
    def check(tier):
        row, shown, status = ctl.rows()["r5"], ctl.json("show", "r5"), ctl.json("status")
        assert row["tier"] == shown["tier"] == ctl.json("why", "r5")["tier"] == tier
        assert status["devices"][0]["memory"]["adapters"] == row["bytes"] * (tier == "device")
        assert status["host_cache"]["used"] == row["bytes"] * (tier != "disk")

    check("disk")
    assert ctl.rows()["r5"]["last_read_ms"] is ctl.rows()["r5"]["last_swap_ms"] is None
    ctl("preload", "r5")
    check("device")
    assert "by a preload" in ctl("why", "r5")
    ctl("evict", "r5")
    check("host")
    assert "Evicted from cpu on command" in ctl("why", "r5")
    assert serves(ctl.daemon, "r5", peft["r5"])
    check("device")
    ctl("evict", "r*", "--to", "disk")
    check("disk")

    swaps = ctl.daemon.get("/admin/swaps").ok()
    assert (swaps["disk_to_host"]["count"], swaps["host_to_device"]["count"]) == (1, 2)
    assert swaps["host_to_device"]["slowest"][0]["subject"] == "r5@1"
    read_ms = pytest.approx(swaps["disk_to_host"]["max_ms"])
    assert ctl.rows()["r5"]["last_read_ms"] == read_ms == ctl.json("show", "r5")["last_read_ms"]
    assert ctl.json("status")["swaps"]["count"] == 2 and ctl.rows()["r5"]["requests"] == 1
    assert "disk to host    1, p50" in ctl("status")
    (*_, sample) = wait_until(lambda: ctl.daemon.get("/admin/memory").ok()["samples"], "a sample")
    assert (
        sum(sample[use] for use in ("adapters", "kv", "cached", "free"))
        == device(ctl)["memory"]["pool"]
    )


def test_what_does_not_fit_is_refused_with_the_numbers(ctl, peft):
    sizes = {name: row["bytes"] for name, row in ctl.rows().items()}
    ctl("pin", "r5")
    assert "pinned" in ctl.refused("evict", "r5")
    for flags in ([], ["--dry-run"]):
        assert "pinned" in ctl.refused("set", "adapter-memory-fraction", 0.001, *flags)
    assert f"{sizes['r5'] / 1024:.1f} KiB" in ctl.refused("set", "adapter-memory-fraction", 0)
    assert ctl.json("status")["adapter_memory_fraction"] == 0.5

    set_ceiling(ctl, sizes["r5"] + sizes["r16"])
    size = f"{sizes['r64'] / 2**20:.1f} MiB"
    assert size in ctl.refused("preload", "r64") and size in ctl.refused("pin", "r64")
    assert size in ask(ctl.daemon, "r64", peft["r64"]["cases"][0]).json()["error"]["message"]
    assert "larger than the adapter ceiling" in ctl("why", "r64")
    assert "these 2 adapters" in ctl.refused("pin", "r1", "r16")
    assert "did you mean" in ctl.refused("pin", "r1", "r55")
    assert [name for name, row in ctl.rows().items() if row["pinned"]] == ["r5"]
    assert device(ctl)["pinned"] == sizes["r5"]


def test_a_fraction_that_shuts_a_canary_out_is_told_before_and_after(serve, tiny):
    live, canary = tiny.adapters("ab").values()
    ctl = Loractl(serve(tiny.model(), adapters={"sql": live}))
    ctl("add", "sql", canary, "--no-promote")
    ctl("promote", "sql@2", "--share", 0.25)
    size, pool = ctl.json("pin", "sql")[0]["bytes"], device(ctl)["memory"]["pool"]
    assert "25% of the name's requests go to the canary, sql@2" in ctl("why", "sql")
    assert ctl.run("set", "adapter-memory-fraction", 2.1 * size / pool).stderr == ""
    for flags in (["--dry-run"], []):
        result = ctl.run("set", "adapter-memory-fraction", 1.5 * size / pool, *flags)
        assert "no room for sql@2, whose requests are refused" in result.stderr
    assert "its requests are refused" in ctl.json("why", "sql@2")["lines"][0]
    assert "refused" not in ctl("why", "sql@1")

    too_long = ctl.daemon.post("/v1/completions", request_body("sql@1", [1], 10**6))
    assert too_long.status == 400 and ctl.json("status")["problem"] is None
    refusal = ctl.daemon.post("/v1/completions", request_body("sql@2", [1], 1))
    assert refusal.status == 400
    assert ctl.json("status")["problem"]["kind"] == "over_ceiling"
    assert "1 request refused in the last minute: no room for sql@2" in ctl("why")
    assert "adapter ceiling" in ctl("why", refusal.headers["X-Request-Id"])
    assert [row["errors"] for row in ctl.json("show", "sql")["versions"]] == [0, 1]
    assert ctl.json("show", "sql")["mean_duration_ms"] is None
    assert "next request" not in ctl("why", "sql@2")
    wait_until(lambda: re.search(r"warning: request .*sql@2 needs", ctl.daemon.log), "a warning")


def test_a_preload_that_a_lower_fraction_overtakes_is_refused_and_not_loaded_again(ctl):
    daemon = ctl.daemon
    admin(daemon, "evict", names=["r5"])
    swaps = daemon.status()["swaps"]["count"]
    with daemon.workers_paused():
        preload = daemon.send("POST", "/admin/preload", {"names": ["r5"]})
        wait_until(lambda: device(ctl)["memory"]["adapters"] > 0, "the copy to start")
        fraction = daemon.send("POST", "/admin/fraction", {"value": 0})
        wait_until(lambda: device(ctl)["adapter_ceiling"] == 0, "the ceiling to fall")
    lowered, refusal = fraction.reply().ok(), preload.reply().text
    assert daemon.status()["swaps"]["count"] == swaps + 1
    assert lowered["adapters"] == 0
    assert "but the adapter ceiling is 0" in refusal


def test_a_preview_says_what_a_lower_fraction_evicts(serve, tiny):
    ctl = Loractl(serve(tiny.model(), adapters=tiny.adapters("abcd")))
    size = ctl.json("preload", "*")[0]["bytes"]
    fraction = 1.5 * size / device(ctl)["memory"]["pool"]
    preview = ctl.json("set", "adapter-memory-fraction", fraction, "--dry-run")
    assert preview["evicts"] == {"adapters": 3, "in_use": 0, "bytes": 3 * size}
    assert device(ctl)["memory"]["adapters"] == 4 * size
    ctl("set", "adapter-memory-fraction", fraction)
    assert device(ctl)["memory"]["adapters"] == size
    assert device(ctl)["adapter_ceiling"] == preview["ceiling"]


def test_names_with_one_content_share_its_pages_and_keep_their_own_pins(ctl, plain):
    size = ctl.json("add", "twin", plain["r5"])["bytes"]
    ctl("pin", "r5", "twin")
    assert device(ctl)["pinned"] == size
    ctl("rm", "r5")
    assert device(ctl)["pinned"] == size and ctl.rows()["twin"]["tier"] == "device"
    with held_request(ctl.daemon, "twin", {"prompt": [5]}):
        assert ctl.json("requests")[0]["adapter"] == "twin@1"
    ctl("unpin", "twin")
    assert device(ctl)["pinned"] == 0


def test_evicting_a_leased_version_waits_for_its_request(ctl, peft):
    case = peft["r5"]["cases"][1]
    with held_request(ctl.daemon, "r5", case) as choice:
        assert "still draining" in ctl.refused("evict", "r5", "--timeout", 0.05)
        evicting = ctl.start("evict", "r5", "--to", "disk")
        assert (ctl.rows()["r5"]["tier"], ctl.rows()["r5"]["state"]) == ("device", "evicting")
        assert evicting.poll() is None
    assert "on disk" in evicting.communicate()[0] and agrees(choice, case)
    check_ledger(ctl.daemon)


@pytest.mark.parametrize("n", [1, 16])
def test_a_request_waiting_for_its_adapter_is_explained_and_can_be_cancelled(ctl, n):
    body = request_body("r16", [5, 6, 7], n=n, temperature=1)
    with ctl.daemon.workers_paused():
        call = ctl.daemon.send("POST", "/v1/completions", body, {"X-Request-Id": "cold"})
        cause = "adapter load, host to device"
        wait_until(
            lambda: [row["cause"] for row in ctl.json("requests")] == [cause] * n, "the wait"
        )
        assert f"waiting: {cause}" in ctl("requests") and cause in ctl("why", "cold")
        assert ctl.json("status")["waits"][0]["count"] == n
        assert ctl.rows()["r16"]["state"] == "loading"
        assert ctl.daemon.get("/admin/swaps").ok()["loading"][0]["waiting"] == n
        ctl("cancel", "cold")
        assert "an operator cancelled" in call.reply().text
    assert "nothing under way" in ctl.refused("cancel", "cold")
    ctl("evict", "r16")
    assert device(ctl)["memory"]["adapters"] == 0
    check_ledger(ctl.daemon)


@contextmanager
def stopped_in(ctl, stage, request_id, n):
    """Yields the call of a request for r16, which stays in that stage until the block ends."""
    daemon = ctl.daemon

    def send(model, name, n):
        body = request_body(model, list(range(5, 45)), 2000, n=n, temperature=1, logprobs=None)
        return daemon.stream("/v1/completions", body, {"X-Request-Id": name})

    def stages():
        rows = daemon.get("/admin/requests").ok()["requests"]
        return [row["cause"] or row["state"] for row in rows if row["id"] == request_id]

    if stage != "adapter load, host to device":
        admin(daemon, "preload", names=["r16"])
    with ExitStack() as stack:
        if stage == "decode":
            call = send("r16", request_id, n)
            wait_until(lambda: stages() == [stage] * n, "decoding")
        stack.enter_context(daemon.workers_paused())
        if stage == "room in the step":
            stack.enter_context(send("base", "ahead", 16))
            wait_until(lambda: daemon.status()["requests"]["running"], "the step to fill")
        if stage != "decode":
            call = send("r16", request_id, n)
        wait_until(lambda: len(now := stages()) == n and stage in now, stage, timeout_s=10)
        yield call


@pytest.mark.parametrize("n", [1, 16])
def test_a_request_ended_at_any_stage_lets_its_adapter_be_evicted(serve, tiny, plain, peft, n):
    ctl = Loractl(serve(tiny.model(), "--max-num-seqs", 16, adapters={"r16": plain["r16"]}))
    stages = ("room in the step", "adapter load, host to device", "prefill", "decode")
    for i, (stage, by_operator) in enumerate(product(stages, (True, False))):
        with stopped_in(ctl, stage, f"ended-{i}", n) as call:
            if by_operator:
                ctl("cancel", f"ended-{i}")
            else:
                call.close()
        assert not by_operator or "an operator cancelled" in call.reply().text, stage
        ctl("evict", "r16", "--to", "disk", "--timeout", 20)
        check_ledger(ctl.daemon)
        status = ctl.json("status")
        assert status["devices"][0]["memory"]["adapters"] == status["host_cache"]["used"] == 0
        ending = wait_until(lambda i=i: ctl.json("why", f"ended-{i}").get("status"), "its record")
        assert ending == 499, stage
    assert serves(ctl.daemon, "r16", peft["r16"])


def test_a_hundred_cold_requests_share_one_load_and_why_has_their_times(ctl, peft):
    case = peft["r5"]["cases"][0]
    with ctl.daemon.workers_paused(until_requests=100):
        body = request_body("r5", case["prompt"], 2)
        calls = [ctl.daemon.send("POST", "/v1/completions", body) for _ in range(100)]
    replies = [call.reply() for call in calls]
    assert all(agrees(reply.ok()["choices"][0], case) for reply in replies)
    assert ctl.json("status")["swaps"]["count"] == 1
    assert ctl.json("show", "r5")["output_tokens"] == 200
    why = ctl.json("why", replies[0].headers["X-Request-Id"])
    parts = [why[f"{stage}_ms"] for stage in ("queue", "load", "prefill", "decode")]
    assert why["load_ms"] > 0 and why["prefill_ms"] > 0 and sum(parts) <= why["total_ms"]
    assert "Nothing is wrong" in ctl("why")


def test_why_alone_names_thrashing(ctl, peft):
    def problem():
        return (ctl.json("why")["problem"] or {}).get("kind")

    set_ceiling(ctl, ctl.rows()["r16"]["bytes"])
    for name in ("r5", "r16") * 12:
        assert serves(ctl.daemon, name, peft[name])
    assert problem() == "thrashing" and "adapter-memory-fraction" in ctl("status")


@pytest.fixture
def one_blas_thread():
    """More of them make the numpy model ten times slower on a busy machine."""
    with threadpool_limits(1):
        yield


def as_choice(case):
    """A reply's choice that has a case's answer."""
    return {
        "token_ids": [top[0] for top in case["top_tokens"]],
        "logprobs": {"token_logprobs": [top[0] for top in case["top_logprobs"]]},
    }


@pytest.mark.parametrize("name", COMMON_ADAPTERS)
def test_the_numpy_model_gives_pefts_answers(peft, name, one_blas_thread):
    for case in peft[name]["cases"][:3]:
        ours = Forward(name, COMMON_ADAPTERS[name]).case(case["prompt"], 4)
        assert agrees(as_choice(ours), case)


def footprint(ctl):
    pids = (ctl.daemon.process.pid, device(ctl)["pid"])
    return sum(memory_bytes(pid, "RssAnon") for pid in pids)


def descriptors(ctl):
    return len(os.listdir(f"/proc/{ctl.daemon.process.pid}/fd"))


@pytest.mark.plain_build
def test_200_adapters_pass_through_a_pool_of_8(serve, tiny, tmp_path, one_blas_thread):
    # One prompt for all, longer than a page, so that each meets the others' cached KV.
    prompt, cases = list(range(5, 23)), {}
    for i in range(200):
        lora = list(COMMON_ADAPTERS.values())[i % 3]
        write_adapter(tmp_path / f"t{i}", FAMILY, f"t{i}", lora)
        cases[f"t{i}"] = Forward(f"t{i}", lora).case(prompt, 2)
    assert not any(agrees(as_choice(a), b) for a, b in combinations(cases.values(), 2))
    flags = (
        "--host-cache",
        "8M",
        "--pool-size",
        "8M",
        "--max-model-len",
        512,
        "--log-level",
        "warning",
    )
    ctl = Loractl(serve(tiny.model(), *flags))
    ctl("add", "--recursive", tmp_path)
    rows = ctl.rows().values()
    assert len({row["digest"] for row in rows}) == 200
    smallest, largest = (pick(row["bytes"] for row in rows) for pick in (min, max))
    set_ceiling(ctl, min(8 * largest, 9 * smallest - 2))
    idle_descriptors = descriptors(ctl)

    def client(names):
        for name in names:
            case = cases[name]
            assert agrees(ask(ctl.daemon, name, case).ok()["choices"][0], case), name
            memory, ceiling = (device(ctl)[key] for key in ("memory", "adapter_ceiling"))
            assert (
                sum(memory[use] for use in ("adapters", "kv", "cached", "free")) == memory["pool"]
            )
            assert memory["adapters"] <= ceiling

    footprints = []
    for round_number in range(2 if SANITIZED else 5):
        names = random.Random(round_number).sample(list(cases), 200)
        concurrently(client, [names[i::16] for i in range(16)])
        footprints.append(footprint(ctl))
    check_ledger(ctl.daemon)
    status = ctl.json("status")
    assert status["totals"]["max_step_adapters"] <= 8 and status["host_cache"]["evictions"] > 200
    assert status["swaps"]["count"] >= 192 * len(footprints)
    wait_until(lambda: descriptors(ctl) <= idle_descriptors, "descriptors to be closed")
    # Holding on to each adapter that passed would take many times this in one round.
    assert SANITIZED or footprints[-1] - footprints[1] < 2 << 20


@unsanitized
def test_10000_preloads_and_evictions_leak_nothing(ctl, plain):
    def cycle(times):
        for i in range(times):
            admin(ctl.daemon, "preload", names=list(plain))
            admin(ctl.daemon, "evict", names=list(plain), to="disk" if i % 8 == 0 else "host")
        ctl("events")  # The history has then been written.
        return footprint(ctl), descriptors(ctl)

    # Of 10,000 cycles in all, the first third fills the caches.
    rounds = math.ceil(10_000 / 3 / len(plain))
    before, after = cycle(rounds), cycle(2 * rounds)
    assert after[0] - before[0] < 2 << 20 and after[1] <= before[1] + 1
    assert ctl.json("status")["swaps"]["count"] == 3 * rounds * len(plain) >= 10_000
    check_ledger(ctl.daemon)
