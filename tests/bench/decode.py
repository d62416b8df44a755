"""Time per output token while a fixed set of requests decodes together, and its floor."""

from dataclasses import dataclass
from statistics import mean
from typing import Any

from tests.bench.large_tokenizer import write_large_tokenizer
from tests.bench.masks import RECORDS
from tests.bench.rig import PROMPT_TOKENS, RANK, Figure, Rig, control
from tests.bench.streams import Stream, run
from tests.e2e.daemon import BASE, Daemon

# (requests, adapters, the most time over the floor)
BATCHES = ((1, 1, 1.25), (8, 8, 1.25), (32, 32, 1.25), (64, 64, 1.25), (256, 32, 1.4))


@dataclass
class Batch:
    requests: int
    adapters: int
    limit: float
    mean_context: float
    floor_ms: float
    adapter_floor_ms: float  # the adapters' part of the floor
    token_ms: float
    base_ms: float  # the same requests with no adapter


def time_together(daemon: Daemon, models: list[str], **fields: Any) -> tuple[float, float]:
    """Returns ms per token and the mean context, with one request for each of `models`. Only the
    time when all of them decode counts: from the last one's first token to the first one's last."""
    outputs = 128 + len(models)
    streams = run(daemon.socket, [Stream(name, PROMPT_TOKENS, outputs, fields) for name in models])
    start_s = max(stream.token_times_s[0] for stream in streams)
    end_s = min(stream.token_times_s[-1] for stream in streams)

    gaps_s, contexts = [], []
    for stream in streams:
        inside = [i for i, at_s in enumerate(stream.token_times_s) if start_s <= at_s <= end_s]
        if len(inside) < 64:
            raise RuntimeError("the requests did not decode together for long enough")
        first, last = inside[0], inside[-1]
        gaps_s.append((stream.token_times_s[last] - stream.token_times_s[first]) / (last - first))
        contexts.append(PROMPT_TOKENS + mean(inside[1:]))
    return mean(gaps_s) * 1e3, mean(contexts)


def measure_batches(rig: Rig, daemon: Daemon, names: list[str]) -> list[Batch]:
    shapes, bytes_per_ms = rig.shapes, rig.card["read_bytes_per_s"] / 1e3
    control(daemon, "preload", *names[:64])
    batches = []
    for requests, adapters, limit in BATCHES:
        base_ms, _ = time_together(daemon, [BASE] * requests)
        token_ms, context = time_together(daemon, [names[i % adapters] for i in range(requests)])
        own_ms = adapters * shapes.adapter_bytes(RANK) / bytes_per_ms
        rest_ms = (shapes.weight_bytes() + requests * context * shapes.token_bytes) / bytes_per_ms
        batches.append(
            Batch(requests, adapters, limit, context, rest_ms + own_ms, own_ms, token_ms, base_ms)
        )
    return batches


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
