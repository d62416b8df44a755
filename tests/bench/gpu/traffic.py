"""Output tokens a second while prompts and decodes mix, against what the card's rates allow."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from tests.bench.gpu.shared import SharedDaemon
from tests.bench.rig import RANK, Figure, Rig, percentile
from tests.bench.streams import Stream, run
from tests.support.daemon import BASE, Daemon

IN_FLIGHT = 128
SAMPLING = {"temperature": 0.7, "top_p": 0.9}
IN_FP8 = ("--quantize", "fp8", "--kv-cache-dtype", "fp8")

# As many requests of 2,000 tokens as an 80 GB card holds in FP8, beside 32 adapters.
SATURATING = 480
SATURATING_FLAGS = (
    *("--max-num-seqs", SATURATING, "--max-num-batched-tokens", 8192),
    *("--gpu-memory-utilization", 0.96),
)
PUBLISHED_TOKENS_PER_S = 15220  # TensorRT-LLM's on an H100, with no adapter


@dataclass
class Outcome:
    tokens_per_s: float
    over_bound: float
    p99_gap_ms: float

    @property
    def detail(self) -> str:
        return f"{self.tokens_per_s:,.0f} tokens/s; p99 gap {self.p99_gap_ms:.0f} ms"


def traffic(count: int, names: list[str]) -> list[Stream]:
    """Log-normal prompts and answers, on adapters in Zipf's shares. The lengths never change."""
    lengths, choices = random.Random(1), random.Random(2)
    shares = [1 / place for place in range(1, len(names) + 1)]
    return [
        Stream(
            name,
            max(min(round(lengths.lognormvariate(6.5, 0.9)), 8000), 1),
            max(min(round(lengths.lognormvariate(5.2, 0.7)), 800), 1),
            SAMPLING,
        )
        for name in choices.choices(names, shares, k=count)
    ]


def bound_s(rig: Rig, streams: list[Stream], in_flight: int, in_fp8: bool) -> float:
    """The arithmetic of all tokens, plus the floor of the answers' full decode steps."""
    shapes, answers = rig.shapes, sum(stream.output_tokens for stream in streams)
    arithmetic_s = sum(rig.arithmetic_s(s.prompt_tokens, s.output_tokens, in_fp8) for s in streams)

    rows: Counter[str] = Counter()
    for stream in streams:
        rows[stream.model] += stream.output_tokens
    adapters = sum(1 - (1 - own / answers) ** in_flight for m, own in rows.items() if m != BASE)
    step_bytes = shapes.weight_bytes(in_fp8) + adapters * shapes.adapter_bytes(RANK)
    contexts = sum(s.output_tokens * (s.prompt_tokens + s.output_tokens / 2) for s in streams)
    read_bytes = answers / in_flight * step_bytes + contexts * shapes.token_bytes(in_fp8)
    return arithmetic_s + read_bytes / rig.card["read_bytes_per_s"]


def measure(
    rig: Rig, daemon: Daemon, streams: list[Stream], in_flight: int, in_fp8: bool = False
) -> Outcome:
    run(daemon.socket, streams, in_flight)
    taken_s = max(stream.token_times_s[-1] for stream in streams) - streams[0].sent_s
    gaps_s = (after - before for s in streams for before, after in pairwise(s.token_times_s))
    return Outcome(
        sum(stream.output_tokens for stream in streams) / taken_s,
        taken_s / bound_s(rig, streams, in_flight, in_fp8),
        1e3 * percentile(gaps_s, 0.99),
    )


def measure_traffic(rig: Rig, daemon: Daemon, names: list[str]) -> Iterator[Figure]:
    adapted = measure(rig, daemon, traffic(768, names), IN_FLIGHT)
    yield Figure("Traffic on 128 adapters, over its bound", adapted.detail, adapted.over_bound, 1.1)
    bare = measure(rig, daemon, traffic(768, [BASE]), IN_FLIGHT)
    yield Figure("Traffic with no adapter, over its bound", bare.detail, bare.over_bound, 1.1)
    what = "Traffic on 128 adapters: throughput over the same with none"
    yield Figure(what, "", adapted.tokens_per_s / bare.tokens_per_s, 0.92, is_least=True)


class ShortTraffic:
    """Half as many requests, on 32 adapters, with one daemon for each way to quantize."""

    def __init__(self, shared: SharedDaemon) -> None:
        self.shared = shared
        self.rig = shared.rig

    def _outcome(self, *flags: str) -> Outcome:
        daemon, names = self.shared.serve(32, *flags)
        return measure(self.rig, daemon, traffic(384, names), IN_FLIGHT)

    @cached_property
    def _plain(self) -> Outcome:
        return self._outcome()

    def measure_against_bf16(self, flags: tuple[str, ...], target: float) -> list[Figure]:
        plain, ours = self._plain, self._outcome(*flags)
        what = f"Traffic on 32 adapters with `{' '.join(flags)}`: throughput over bf16's"
        ratio, detail = (
            ours.tokens_per_s / plain.tokens_per_s,
            f"{ours.detail}. bf16: {plain.detail}",
        )
        return [Figure(what, detail, ratio, target, is_least=True)]

    def measure_saturated(self) -> Iterator[Figure]:
        daemon, names = self.shared.serve(32, *IN_FP8, *SATURATING_FLAGS)
        streams = [Stream(names[i % 32], 1000, 1000) for i in range(SATURATING)]
        full = measure(self.rig, daemon, streams, SATURATING, in_fp8=True)
        what = f"1,000 tokens in and 1,000 out in FP8, {SATURATING} on 32 adapters"
        yield Figure(f"{what}, over its bound", full.detail, full.over_bound, 1.3)
        if not self.rig.reads_like_an_h200:
            what += f", over TensorRT-LLM's published {PUBLISHED_TOKENS_PER_S:,} with none"
            yield Figure(what, "", full.tokens_per_s / PUBLISHED_TOKENS_PER_S, 1, is_least=True)
