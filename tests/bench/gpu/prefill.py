"""Prompts: how fast they are read, and how little a long one disturbs the other requests."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from tests.bench.gpu.shared import SharedDaemon
from tests.bench.rig import PROMPT_TOKENS, Figure, Rig, percentile
from tests.bench.streams import Stream, run
from tests.support.daemon import Daemon


def measure_prefill_ms(shared: SharedDaemon) -> float:
    """Eight prompts on eight adapters, from the first one sent to the last one's first token."""
    daemon, names = shared.serve(8, "--max-num-batched-tokens", 8 * PROMPT_TOKENS)
    times_s = []
    for _ in range(7):
        streams = run(daemon.socket, [Stream(name, PROMPT_TOKENS, 1) for name in names])
        times_s.append(max(stream.token_times_s[0] for stream in streams) - streams[0].sent_s)
    return median(times_s) * 1e3


def first_token_s(daemon: Daemon, name: str, tokens: int) -> float:
    streams = run(daemon.socket, [Stream(name, tokens, 1) for _ in range(3)], in_flight=1)
    return median(stream.first_token_s for stream in streams)


def measure_first_tokens(rig: Rig, daemon: Daemon, names: list[str]) -> Iterator[Figure]:
    for tokens, limit in ((2048, None), (8192, 1.15), (32000, 1.15)):
        taken_s, least_s = first_token_s(daemon, names[0], tokens), rig.arithmetic_s(tokens, 1)
        what = f"First token of {tokens:,} tokens on an adapter, over its arithmetic"
        yield Figure(
            what, f"{taken_s * 1e3:,.0f} ms, {least_s * 1e3:,.0f} ms", taken_s / least_s, limit
        )


def measure_long_prompt(daemon: Daemon, names: list[str]) -> list[Figure]:
    steady = [Stream(name, PROMPT_TOKENS, 256) for name in names[:32]]
    long, short = Stream(names[32], 32000, 1), Stream(names[33], 64, 1)

    def may_start(stream: Stream) -> bool:
        if stream is long:
            return all(other.token_times_s for other in steady)
        return stream is not short or steady[0].token_times_s[-1] > long.sent_s + 0.7

    run(daemon.socket, [*steady, long, short], may_start=may_start)
    start_s, end_s = long.sent_s, long.token_times_s[0]
    if not short.sent_s < end_s < min(stream.token_times_s[-1] for stream in steady):
        raise RuntimeError("the requests did not overlap the long prompt")
    gaps_ms = [
        (after - before) * 1e3
        for stream in steady
        for before, after in pairwise(stream.token_times_s)
        if start_s < after <= end_s
    ]
    return [
        Figure(
            "p99 gap between the tokens of 32 streams, while a 32,000-token prompt is read",
            f"the prompt takes {long.first_token_s:.1f} s",
            percentile(gaps_ms, 0.99),
            100,
            "ms",
        ),
        Figure("First token of a short prompt meanwhile", "", short.first_token_s * 1e3, 500, "ms"),
    ]
