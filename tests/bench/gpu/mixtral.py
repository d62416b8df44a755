"""A mixture of experts in int8: one request against its floor, and long prompts on two adapters."""

import time
from collections.abc import Iterator

from tests.bench.gpu.decode import time_together
from tests.bench.rig import RANK, Figure, Rig, control
from tests.bench.streams import Stream, run
from tests.support.daemon import BASE, Daemon

PIPELINE_RANK = 32
PIPELINE_TURNS = 2
OUTPUT_TOKENS = 16
ADAPTER_FRACTION = 0.1


def _one_request(rig: Rig, daemon: Daemon) -> Figure:
    names = rig.add(daemon, 1, RANK)
    control(daemon, "preload", *names)
    token_ms, context = time_together(daemon, names)
    control(daemon, "evict", *names)
    shapes = rig.shapes
    read = shapes.weight_bytes(eight_bits=True) + shapes.adapter_bytes(RANK)
    floor_ms = (read + context * shapes.token_bytes()) / rig.card["read_bytes_per_s"] * 1e3
    what = "Mixtral in int8, 1 on 1: time per token, over the floor"
    return Figure(what, f"{token_ms:.2f} ms, {floor_ms:.2f} ms", token_ms / floor_ms, 1.6)


def _pipeline(rig: Rig, daemon: Daemon, prompt_tokens: int) -> Iterator[Figure]:
    """The base, and then the two adapters in turn, each call with a prompt of its own."""
    names = rig.add(daemon, 2, PIPELINE_RANK)
    control(daemon, "evict", *names, "--to", "disk")
    models = [BASE, *names * PIPELINE_TURNS]
    calls = [Stream(model, prompt_tokens, OUTPUT_TOKENS) for model in models]
    swaps_before = daemon.status()["swaps"]["count"]
    started_s = time.perf_counter()
    run(daemon.socket, calls, in_flight=1)
    total_s = time.perf_counter() - started_s
    status = daemon.status()

    each = ", ".join(f"{call.token_times_s[-1] - call.sent_s:.1f}" for call in calls)
    what = f"Mixtral pipeline: {len(calls)} prompts of {prompt_tokens:,} tokens"
    yield Figure(what, f"{each} s", total_s, None, "s")
    yield Figure("Mixtral pipeline: worker restarts", "", status["devices"][0]["restarts"], 0, "")
    loads = status["swaps"]["count"] - swaps_before
    yield Figure("Mixtral pipeline: loads of its two adapters", "", loads, len(names), "")
    for place, name in zip(("first", "second"), names, strict=True):
        adapter = daemon.get(f"/admin/adapter?name={name}").ok()
        what = f"Mixtral pipeline: the {place} adapter's copy to the device"
        yield Figure(what, f"{adapter['bytes'] / 1e6:,.0f} MB", adapter["last_swap_ms"], None, "ms")


def measure_mixtral(rig: Rig, prompt_tokens: int) -> Iterator[Figure]:
    flags = ("--quantize", "int8", "--adapter-memory-fraction", ADAPTER_FRACTION)
    with rig.serve(*flags, "--max-num-seqs", 8) as daemon:
        yield _one_request(rig, daemon)
        yield from _pipeline(rig, daemon, prompt_tokens)
