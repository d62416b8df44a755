"""Adapters that are not on the device: one swap, and traffic that needs them all the time."""

import random
import time
from statistics import median

from tests.bench.rig import PROMPT_TOKENS, RANK, Figure, Rig, control, percentile
from tests.bench.streams import Stream, run
from tests.support.daemon import Daemon

IN_FLIGHT = 64
OUTPUT_TOKENS = 256
REQUESTS = 384
MOST_WARM_UP_REQUESTS = 20000


def measure_one_swap(rig: Rig, daemon: Daemon, names: list[str]) -> list[Figure]:
    def first_token_ms(name: str) -> float:
        return run(daemon.socket, [Stream(name, PROMPT_TOKENS, 1)])[0].first_token_s * 1e3

    copies_ms, cold_ms, warm_ms = [], [], []
    for name in names[:15]:
        control(daemon, "evict", name, "--to", "disk")
        cold_ms.append(first_token_ms(name))
        warm_ms.append(first_token_ms(name))
        control(daemon, "evict", name)
        control(daemon, "preload", name)
        copies_ms.append(daemon.get(f"/admin/adapter?name={name}").ok()["last_swap_ms"])

    copy_ms, cold, warm = median(copies_ms), median(cold_ms), median(warm_ms)
    plain_ms = rig.shapes.adapter_bytes(RANK) / rig.card["copy_bytes_per_s"] * 1e3
    return [
        Figure(
            "Swap from host to device, over a plain page-locked copy",
            f"{copy_ms:.2f} ms, {plain_ms:.2f} ms",
            copy_ms / plain_ms,
            1.25,
        ),
        Figure(
            "First token from an adapter on disk, later than from a resident one",
            f"{cold:.1f} ms, {warm:.1f} ms",
            cold - warm,
            20,
            "ms",
        ),
    ]


def _serve_traffic(daemon: Daemon, models: list[str]) -> tuple[float, float]:
    """Returns tokens a second, and the p99 over requests of their ms per token."""
    streams = [Stream(model, PROMPT_TOKENS, OUTPUT_TOKENS) for model in models]
    started_s = time.perf_counter()
    run(daemon.socket, streams, IN_FLIGHT)
    throughput = len(streams) * OUTPUT_TOKENS / (time.perf_counter() - started_s)
    spans_s = [stream.token_times_s[-1] - stream.token_times_s[0] for stream in streams]
    return throughput, percentile(spans_s, 0.99) / (OUTPUT_TOKENS - 1) * 1e3


def _zipf(names: list[str], draw: random.Random, count: int) -> list[str]:
    return draw.choices(names, [1 / place for place in range(1, len(names) + 1)], k=count)


def _settle(daemon: Daemon, names: list[str], room: int) -> None:
    """Sends one-token requests until the device has filled, and as many adapters have left it."""
    draw, enough = random.Random(3), daemon.status()["totals"]["evictions"] + room
    for _ in range(MOST_WARM_UP_REQUESTS // IN_FLIGHT):
        run(daemon.socket, [Stream(name, 1, 1) for name in _zipf(names, draw, IN_FLIGHT)])
        if daemon.status()["totals"]["evictions"] >= enough:
            return
    raise RuntimeError("the warm-up evicts too few adapters")


def measure_churn(daemon: Daemon, names: list[str], room: int, what: str) -> list[Figure]:
    """The same Zipf traffic with every adapter on the device, and then with room for `room`,
    starting from the steady state of such traffic."""
    models = _zipf(names, random.Random(2), REQUESTS)
    control(daemon, "preload", *names)
    resident = _serve_traffic(daemon, models)

    control(daemon, "evict", *(row["name"] for row in _on_device(daemon)))
    status = daemon.status()
    each = daemon.get(f"/admin/adapter?name={names[0]}").ok()["bytes"]
    fraction = (room + 0.5) * each / status["devices"][0]["memory"]["pool"]
    control(daemon, "set", "adapter-memory-fraction", f"{fraction:.6f}")
    _settle(daemon, names, room)
    before = daemon.status()
    tight = _serve_traffic(daemon, models)
    after = daemon.status()
    swaps = after["swaps"]["count"] - before["swaps"]["count"]
    evictions = after["totals"]["evictions"] - before["totals"]["evictions"]
    control(daemon, "set", "adapter-memory-fraction", status["adapter_memory_fraction"])

    what = f"{len(names):,} {what} with room for {room}"
    return [
        Figure(
            f"{what}: throughput, over all resident",
            f"{tight[0]:,.0f} and {resident[0]:,.0f} tokens/s; "
            f"{swaps} swaps, {evictions} evictions",
            tight[0] / resident[0],
            0.95,
            is_least=True,
        ),
        Figure(
            f"{what}: p99 time per token, over all resident",
            f"{tight[1]:.1f} ms, {resident[1]:.1f} ms",
            tight[1] / resident[1],
            1.1,
        ),
    ]


def _on_device(daemon: Daemon) -> list[dict[str, str]]:
    return daemon.get("/admin/adapters?filter=tier:device&fields=name").ok()["adapters"]
