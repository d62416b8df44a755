"""A trainer pushes a thousand versions of one adapter, beside steady traffic on others.

Afterwards memory and disk must be flat, no other adapter may have left the device, and a push must
reach its first token as fast as at the start. The pool is too small for ten of the versions.

A machine's speed drifts. So "the start" is a fresh daemon with the same traffic, whose pushes
alternate with the last ones of the old.
"""

import argparse
import itertools
import math
import sqlite3
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from tests.oracle.tiny import Lora, Tiny, write_adapter
from tests.soak.soak import NO_THREAD_CACHES
from tests.support.daemon import Daemon
from tests.support.loractl import admin, check_ledger, memory_bytes, show

KEPT = 3
OTHERS = "abcd"
POLICY = Lora(rank=16)
COMPARED = 100  # pushes to each daemon
SLOWER = 1.25
SETTLED = 300  # pushes, after which the list of ended imports is full

# What a push may leave behind, of the 400,000 bytes that it brings. The catalog keeps its number,
# which is never reused. History stops growing only at 50,000 rows of a kind, so it is just shown.
BYTES_PER_PUSH = 512
OTHER_BOUNDS = {"adapters in the pool": 0, "adapters' files": 0, "history": math.inf}
HISTORY = ("events", "swaps", "memory_samples")


@contextmanager
def busy_daemon(tiny: Tiny) -> Iterator[Daemon]:
    flags = ["--pool-size", "12M", "--log-level", "warning"]
    stop = threading.Event()

    def traffic() -> None:
        for name in itertools.cycle(OTHERS):
            daemon.complete([1, 2, 3], model=name, max_tokens=4)
            if stop.wait(0.02):
                return

    with Daemon(
        tiny.model(), *flags, adapters=tiny.adapters(OTHERS), environment=NO_THREAD_CACHES
    ) as daemon:
        admin(daemon, "retention", rules={"policy": KEPT})
        admin(daemon, "preload", names=list(OTHERS))
        with ThreadPoolExecutor(1) as threads:
            running = threads.submit(traffic)
            try:
                yield daemon
            finally:
                stop.set()
            running.result()
        check_ledger(daemon)


def push(daemon: Daemon, number: int) -> float:
    """Returns the milliseconds from the pause to a token of the new version."""
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), "llama3", f"policy-{number}", POLICY)
        body = {"model": "policy", "token_ids": [1] * 40, "sampling_params": {"max_tokens": 1}}
        start = time.perf_counter()
        daemon.post("/pause?mode=keep").ok()
        loaded = daemon.post(
            "/load_lora_adapter", {"lora_name": "policy", "lora_path": folder}
        ).ok()
        daemon.post("/resume").ok()
        [choice] = daemon.post("/inference/v1/generate", body).ok()["choices"]
        elapsed_ms = 1000 * (time.perf_counter() - start)
    assert choice["weight_versions"][0]["version"] == loaded["version"] == f"policy@{number}"
    return elapsed_ms


def footprint(daemon: Daemon) -> dict[str, int]:
    status = daemon.status()
    [device] = status["devices"]
    files = [path for path in daemon.state.rglob("*") if path.is_file()]
    with closing(sqlite3.connect(f"file:{daemon.state}/catalog.db?mode=ro", uri=True)) as catalog:
        tables = catalog.execute("SELECT name, sum(pgsize) FROM dbstat GROUP BY name").fetchall()
    return {
        "daemon's heap": memory_bytes(daemon.process.pid, "RssAnon"),
        "worker's heap": memory_bytes(device["pid"], "RssAnon"),
        "shared memory": memory_bytes(daemon.process.pid, "RssShmem"),
        "adapters in the pool": device["memory"]["adapters"],
        "adapters' files": sum(
            path.stat().st_size for path in files if path.parent != daemon.state
        ),
        "catalog": sum(size for name, size in tables if not name.startswith(HISTORY)),
        "catalog's journal": (daemon.state / "catalog.db-wal").stat().st_size,
        "history": sum(size for name, size in tables if name.startswith(HISTORY)),
    }


def last_swap(daemon: Daemon, name: str) -> tuple[str, float]:
    """Another load would not take the same time to the microsecond."""
    shown = show(daemon, name)
    return shown["tier"], shown["last_swap_ms"]


def faults_in_growth(before: dict[str, int], after: dict[str, int], pushes: int) -> Iterator[str]:
    for name in before:
        growth = (after[name] - before[name]) / pushes
        print(f"{name:22}{before[name]:12,} {after[name]:12,} {growth:8.0f} bytes a push")
        if growth > OTHER_BOUNDS.get(name, BYTES_PER_PUSH):
            yield f"{name} grew"


def faults(tiny: Tiny, pushes: int) -> Iterator[str]:
    last = pushes - COMPARED
    with busy_daemon(tiny) as old:
        swaps = {name: last_swap(old, name) for name in OTHERS}
        for number in range(1, last + 1):
            push(old, number)
            if number == SETTLED:
                before = footprint(old)
        with busy_daemon(tiny) as fresh:
            pairs = [(push(fresh, n), push(old, last + n)) for n in range(1, COMPARED + 1)]
        print(f"{'After push':22}{SETTLED:12,} {pushes:12,}")
        yield from faults_in_growth(before, footprint(old), pushes - SETTLED)
        if len(show(old, "policy")["versions"]) != KEPT:
            yield "too many versions are kept"
        for name in OTHERS:
            if last_swap(old, name) != swaps[name] or swaps[name][0] != "device":
                yield f"{name} was evicted"

    first_ms, last_ms = map(statistics.median, zip(*pairs, strict=True))
    print(f"Push to first token: {first_ms:.1f} ms at the start, {last_ms:.1f} ms at the end")
    if last_ms > SLOWER * first_ms:
        yield "pushes have become slower"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=1000)
    pushes = parser.parse_args().pushes
    if pushes < 2 * SETTLED:
        parser.error(f"--pushes must be at least {2 * SETTLED}")
    with tempfile.TemporaryDirectory() as folder:
        found = list(faults(Tiny(Path(folder)), pushes))
    sys.exit("; ".join(found) or None)


if __name__ == "__main__":
    main()
