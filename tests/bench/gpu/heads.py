"""Classifiers: how close many of them come to reading prompts with no adapter."""

import random
import time
from statistics import median

from tests.bench.rig import RANK, Figure, Rig, control
from tests.support.daemon import Daemon, concurrently

CLASSIFIERS = 64
TEXT_TOKENS = 256
TEXTS_EACH = 4
OUTPUTS = 8


def _tokens_a_second(daemon: Daemon, route: str, field: str, bodies: list[dict]) -> float:
    def fresh_texts() -> list[list[int]]:
        return [random.choices(range(256), k=TEXT_TOKENS) for _ in range(TEXTS_EACH)]

    times_s = []
    for _ in range(3):
        filled = [body | {field: fresh_texts()} for body in bodies]
        started_s = time.perf_counter()
        concurrently(lambda body: daemon.post(route, body).ok(), filled)
        times_s.append(time.perf_counter() - started_s)
    return len(bodies) * TEXTS_EACH * TEXT_TOKENS / median(times_s)


def measure_classifiers(rig: Rig, daemon: Daemon) -> list[Figure]:
    names = rig.add(daemon, CLASSIFIERS, RANK, outputs=OUTPUTS)
    control(daemon, "preload", *names)
    plain = _tokens_a_second(daemon, "/v1/completions", "prompt", [{"max_tokens": 1}] * len(names))
    own = _tokens_a_second(daemon, "/classify", "input", [{"model": name} for name in names])
    control(daemon, "evict", *names)
    what = f"{TEXT_TOKENS}-token texts on {CLASSIFIERS} classifiers, over prefill with no adapter"
    return [Figure(what, f"{own:,.0f} and {plain:,.0f} tokens/s", own / plain, 0.9, is_least=True)]
