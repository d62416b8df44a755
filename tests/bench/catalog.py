"""What a large catalog costs: start-up, listing, importing and the step. Runs on the CPU.

Two daemons serve the same tiny model and the same 100 adapters, and one of them has thousands more.
Their runs alternate, so that a busy machine slows both alike, and each figure is a median.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.oracle.tiny import Lora, Tiny, write_adapter
from tests.support.daemon import BUILD, Daemon

FAMILY = "llama3"
SMALL = Lora(rank=1, targets=("q_proj",), layers=(0,))
SMALL_CATALOG = 100
LOOKUPS = 100
IMPORT_THREADS = 4
TOKENS = 200
SEQUENCES = 8

Measure = Callable[[Daemon], float]


def timed_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def add(daemon: Daemon, name: str) -> float:
    """Imports an adapter that no other equals, and returns how long the daemon took."""
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), FAMILY, name, SMALL)
        start = time.perf_counter()
        job = daemon.post("/admin/imports", {"name": name, "path": folder}).ok()
        job = daemon.get(f"/admin/import?id={job['id']}&wait_s=60").ok()
        elapsed_ms = 1000 * (time.perf_counter() - start)
    assert job["state"] == "done", job
    return elapsed_ms


def import_one(daemon: Daemon) -> float:
    elapsed_ms = add(daemon, f"extra-{time.time_ns()}")
    (extra,) = daemon.get("/admin/adapters?glob=extra-*").ok()["adapters"]
    daemon.post("/admin/remove", {"name": extra["name"]}).ok()
    return elapsed_ms


def start_up(daemon: Daemon) -> float:
    daemon.stop()
    return timed_ms(daemon.start)


def loractl(*arguments: str) -> Measure:
    def measure(daemon: Daemon) -> float:
        command = [str(BUILD / "loractl"), "--socket", str(daemon.socket), *arguments]
        return timed_ms(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    return measure


def console_page(daemon: Daemon) -> float:
    query = "filter=team&sort=requests&reverse=true&limit=60"
    return timed_ms(lambda: daemon.get(f"/admin/adapters?{query}").ok())


def lookup(daemon: Daemon) -> float:
    """Each of these resolves the name, and needs no step."""
    body = {"model": "used", "prompt": "a"}
    return timed_ms(lambda: [daemon.post("/tokenize", body).ok() for _ in range(LOOKUPS)]) / LOOKUPS


def step(daemon: Daemon) -> float:
    fields = {"model": "used", "max_tokens": TOKENS, "ignore_eos": True}
    return timed_ms(lambda: daemon.complete([[5, 6, 7]] * SEQUENCES, **fields)) / TOKENS


MEASURES: dict[str, tuple[str, Measure]] = {
    "start_up_ms": ("Start-up, until `/health` says ready", start_up),
    "ls_ms": ("`loractl ls`", loractl("ls")),
    "ls_json_ms": ("`loractl --json ls`", loractl("--json", "ls")),
    "page_ms": ("A filtered, sorted page of 60 rows", console_page),
    "import_ms": ("One import", import_one),
    "lookup_ms": ("A request that only looks a name up", lookup),
    "step_ms": (f"A step of {SEQUENCES} sequences on one adapter", step),
}


def compare(small: Daemon, large: Daemon, measure: Measure, runs: int) -> dict[str, float]:
    pairs = [(measure(small), measure(large)) for _ in range(runs)]
    return {
        "small": statistics.median(pair[0] for pair in pairs),
        "large": statistics.median(pair[1] for pair in pairs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=10_000, help="in the large catalog")
    parser.add_argument("--runs", type=int, default=11, help="of each measure")
    parser.add_argument("--json", type=Path, default=BUILD / "bench-catalog.json")
    arguments = parser.parse_args()

    figures = {}
    flags = ("--device", "cpu", "--dtype", "f32", "--log-level", "warning")
    with tempfile.TemporaryDirectory() as scratch:
        model = Tiny(Path(scratch)).model(FAMILY)
        with Daemon(model, *flags) as small, Daemon(model, *flags) as large:
            names = ["used", *(f"team-{i % 100}/adapter-{i}" for i in range(1, arguments.adapters))]
            with ThreadPoolExecutor(IMPORT_THREADS) as threads:
                list(threads.map(lambda name: add(small, name), names[:SMALL_CATALOG]))
                list(threads.map(lambda name: add(large, name), names))
            assert large.status()["adapters"] == arguments.adapters

            print(f"| Milliseconds | {SMALL_CATALOG} adapters | {arguments.adapters:,} adapters |")
            print("|---|---:|---:|")
            for key, (label, measure) in MEASURES.items():
                figures[key] = row = compare(small, large, measure, arguments.runs)
                print(f"| {label} | {row['small']:.2f} | {row['large']:.2f} |", flush=True)
    report = {"adapters": arguments.adapters, "runs": arguments.runs} | figures
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
