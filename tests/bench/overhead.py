"""The daemon's own share: how long a GPU would stand idle between two steps, and how much longer
the first token takes from an adapter on disk, before any copy to the device.

It needs no GPU. A copy of lorad runs beside null_worker.c, which it takes for lorad-cuda.

    make build/lorad build/tests/bench/null_worker && python -m tests.bench.overhead
"""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import product
from pathlib import Path
from statistics import mean, median, quantiles

from tests.bench.rig import PROMPT_TOKENS
from tests.bench.shapes import Shapes
from tests.bench.streams import Stream, run
from tests.support.daemon import BASE, BUILD, Daemon

CONFIG = Path(__file__).parent / "configs/llama-3-8b.json"
BATCHES = (1, 32, 256)
THREADS = {"sleeping": 1, "polling": 4}
STEPS = 200
COLD_ADAPTERS = 5
RANK = 16


@contextmanager
def serving(folder: Path, *flags: str, adapters: dict[str, Path] | None = None) -> Iterator[Daemon]:
    flags += ("--device", "cuda:0", "--load-format", "dummy")
    daemon = Daemon(folder, *flags, adapters=adapters, without=("--dtype", "--pool-size"))
    daemon.command[0] = str(folder / "lorad")
    with redirect_stdout(io.StringIO()), daemon:
        yield daemon


def measure_gaps_us(folder: Path, requests: int, threads: int) -> list[int]:
    """The gap before each step in which all the requests decoded."""
    with serving(folder, "--threads", str(threads), "--host-cache", "16M") as daemon:
        run(daemon.socket, [Stream(BASE, PROMPT_TOKENS, STEPS + requests) for _ in range(requests)])
        daemon.stop()
        return [int(gap) for gap in re.findall(rf"^gap {requests} (\d+)$", daemon.log, re.M)]


def measure_cold_ms(folder: Path) -> float:
    """The first token's time from disk, less that when resident: the median over adapters."""
    shapes = Shapes.read(CONFIG)
    paths = [shapes.write_adapter(folder / f"a{i}", i, RANK) for i in range(COLD_ADAPTERS)]
    extras_s = []
    with serving(folder, adapters={path.name: path for path in paths}) as daemon:
        run(daemon.socket, [Stream(BASE, 1, STEPS)])  # The daemon is past its start by then.
        for path in paths:
            cold, warm = run(daemon.socket, [Stream(path.name, 1, 10) for _ in range(2)], 1)
            extras_s.append(cold.first_token_s - warm.first_token_s)
    return median(extras_s) * 1e3


def main() -> None:
    print("| Streams | Waiting by | Steps | Median gap, us | Mean, us | p90, us |")
    print("|---:|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(CONFIG, folder / "config.json")
        shutil.copy(BUILD / "lorad", folder)
        shutil.copy(BUILD / "tests/bench/null_worker", folder / "lorad-cuda")
        for requests, waiting in product(BATCHES, THREADS):
            gaps = measure_gaps_us(folder, requests, THREADS[waiting])
            tenths = quantiles(gaps, n=10)
            print(
                f"| {requests} | {waiting} | {len(gaps)} | {tenths[4]:.0f} | {mean(gaps):.0f} "
                f"| {tenths[8]:.0f} |",
                flush=True,
            )
        print(f"\nAn adapter of rank {RANK} on disk adds {measure_cold_ms(folder):.1f} ms.")


if __name__ == "__main__":
    main()
