"""Time per output token while a fixed set of requests decodes together, and its floor."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import mean
from threading import Event
from typing import Any

from tests.bench.large_tokenizer import write_large_tokenizer
from tests.bench.records import RECORDS
from tests.bench.rig import PROMPT_TOKENS, RANK, Figure, Rig, control
from tests.bench.streams import Stream, run
from tests.support.daemon import BASE, Daemon

# (requests, adapters)
BATCHES = ((1, 1), (8, 8), (32, 32), (64, 64), (65, 65), (96, 96), (128, 128), (256, 32))
SAMPLE_S = 0.2


@dataclass
class Batch:
    requests: int
    adapters: int
    limit: float
    mean_context: float
    floor_ms: float
    adapter_floor_ms: float  # the adapters' part of the floor
    token_ms: float
    base_ms: float | None  # the same requests with no adapter, to set beside the peer
    idle_share: float | None = None  # of the time, between steps; for the largest batch only


def _run_together(daemon: Daemon, models: list[str], **fields: Any) -> list[Stream]:
    outputs = 128 + len(models)
    return run(daemon.socket, [Stream(name, PROMPT_TOKENS, outputs, fields) for name in models])


def _all_decoding(streams: list[Stream]) -> tuple[float, float]:
    """From the last one's first token to the first one's last."""
    start_s = max(stream.token_times_s[0] for stream in streams)
    return start_s, min(stream.token_times_s[-1] for stream in streams)


def _pace(streams: list[Stream], start_s: float, end_s: float) -> tuple[float, float]:
    """Returns ms per token and the mean context."""
    gaps_s, contexts = [], []
    for stream in streams:
        inside = [i for i, at_s in enumerate(stream.token_times_s) if start_s <= at_s <= end_s]
        if len(inside) < 64:
            raise RuntimeError("the requests did not decode together for long enough")
        first, last = inside[0], inside[-1]
        gaps_s.append((stream.token_times_s[last] - stream.token_times_s[first]) / (last - first))
        contexts.append(PROMPT_TOKENS + mean(inside[1:]))
    return mean(gaps_s) * 1e3, mean(contexts)


def time_together(daemon: Daemon, models: list[str], **fields: Any) -> tuple[float, float]:
    """Returns ms per token and the mean context, with one request for each of `models`. Only the
    time when all of them decode counts."""
    streams = _run_together(daemon, models, **fields)
    return _pace(streams, *_all_decoding(streams))


def time_with_idle_share(daemon: Daemon, models: list[str]) -> tuple[float, float, float]:
    """As time_together, and the share of that time in which the worker is in no step.

    The status counts whole steps. So the mean step between two samples is set against the mean
    time per token between them, and not their sum against the clock.
    """
    samples: list[tuple[float, dict[str, Any]]] = []
    is_over = Event()

    def sample() -> None:
        while not is_over.wait(SAMPLE_S):
            device = daemon.status()["devices"][0]
            samples.append((time.perf_counter(), device))

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            streams = _run_together(daemon, models)
        finally:
            is_over.set()
    sampling.result()
    start_s, end_s = _all_decoding(streams)
    (first_s, first), *_, (last_s, last) = (s for s in samples if start_s < s[0] < end_s)
    steps = (last["generated_tokens"] - first["generated_tokens"]) / len(models)
    step_ms = (last["step_ms"] - first["step_ms"]) / steps
    return *_pace(streams, start_s, end_s), 1 - step_ms / _pace(streams, first_s, last_s)[0]


def measure_batches(rig: Rig, daemon: Daemon, names: list[str], also_bare: bool) -> Iterator[Batch]:
    shapes, bytes_per_ms = rig.shapes, rig.card["read_bytes_per_s"] / 1e3
    limit = 1.35 if rig.reads_like_an_h200 else 1.2
    for requests, adapters in BATCHES:
        base_ms = time_together(daemon, [BASE] * requests)[0] if also_bare else None
        models, idle = [names[i % adapters] for i in range(requests)], None
        if requests == BATCHES[-1][0]:
            token_ms, context, idle = time_with_idle_share(daemon, models)
        else:
            token_ms, context = time_together(daemon, models)
        own_ms = adapters * shapes.adapter_bytes(RANK) / bytes_per_ms
        rest_ms = (shapes.weight_bytes() + requests * context * shapes.token_bytes()) / bytes_per_ms
        floor_ms = rest_ms + own_ms
        yield Batch(requests, adapters, limit, context, floor_ms, own_ms, token_ms, base_ms, idle)


def measure_mixed_ranks(rig: Rig, daemon: Daemon, names: list[str]) -> list[Figure]:
    """Both batches have 504 ranks in all."""
    uneven = rig.add(daemon, 31, 8) + rig.add(daemon, 1, 256)
    even = names[:24] + rig.add(daemon, 8, 15)
    control(daemon, "preload", *uneven, *even)
    uneven_ms, even_ms = time_together(daemon, uneven)[0], time_together(daemon, even)[0]
    what = "31 adapters of rank 8 and one of 256, over 32 even ones of the same bytes"
    return [Figure(what, f"{uneven_ms:.2f} ms, {even_ms:.2f} ms", uneven_ms / even_ms, 1.1)]


def measure_grammar(rig: Rig) -> list[Figure]:
    """On 8 adapters, with a tokenizer of 128,256 tokens, and no mask cached at the start."""
    model = rig.model("with-tokenizer")
    write_large_tokenizer(model)
    schema = {"type": "json_schema", "json_schema": {"name": "records", "schema": RECORDS}}
    with rig.serve("--load-format", "dummy", model=model) as daemon:
        names = rig.add(daemon, 8, RANK)
        control(daemon, "preload", *names)
        free_ms, _ = time_together(daemon, names * 8, temperature=1)
        bound_ms, _ = time_together(
            daemon, names * 8, temperature=1, response_format=schema, ignore_eos=False
        )
    what = "Throughput of 64 requests under a JSON schema, over the same without"
    detail = f"{bound_ms:.2f} and {free_ms:.2f} ms a token"
    return [Figure(what, detail, free_ms / bound_ms, 0.9, is_least=True)]


def measure_drafts(rig: Rig) -> list[Figure]:
    """The most that speculation can gain. Seeded weights quote nothing, so a bias makes the output
    repeat one token, and every draft is accepted."""

    def pace(ngram: int) -> tuple[float, dict[str, int]]:
        with rig.serve("--speculative-ngram", ngram, "--max-num-seqs", 16) as daemon:
            names = rig.add(daemon, 1, RANK)
            control(daemon, "preload", *names)
            stream = Stream(names[0], PROMPT_TOKENS, 512, {"logit_bias": {"7": 100}})
            streams = run(daemon.socket, [stream])
            return _pace(streams, *_all_decoding(streams))[0], daemon.status()["totals"]

    (plain_ms, _), (drafting_ms, totals) = pace(0), pace(8)
    what = "`--speculative-ngram 8` at its best, 1 on 1: speed over none"
    detail = (
        f"{drafting_ms:.2f} and {plain_ms:.2f} ms a token; "
        f"{totals['accepted_tokens']} of {totals['drafted_tokens']} drafted tokens accepted"
    )
    return [Figure(what, detail, plain_ms / drafting_ms, None)]
