"""What the GPU benchmarks share: the card, the model's folder, adapters and daemons."""

import json
import shutil
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.bench.shapes import ALL_PROJECTIONS, Shapes
from tests.e2e.daemon import BUILD, Daemon

CONFIG = Path(__file__).with_name("llama-3-8b.json")
RANK = 16
PROMPT_TOKENS = 1024


@dataclass
class Figure:
    """One measurement against its target: at most `limit`, or at least that if `is_least`."""

    what: str
    detail: str
    value: float
    limit: float
    unit: str = "×"
    is_least: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.is_least else self.value <= self.limit


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shapes = Shapes.read(CONFIG)
        self.card = json.loads(subprocess.check_output([BUILD / "tests/bench/bandwidth"]))
        self._seeds = 0

    def model(self, name: str = "model") -> Path:
        (self.folder / name).mkdir(exist_ok=True)
        shutil.copy(CONFIG, self.folder / name / "config.json")
        return self.folder / name

    def serve(self, *flags: object, model: Path | None = None) -> Daemon:
        """With the defaults that a user gets, and seeded weights unless a model is given."""
        flags += ("--device", "cuda:0", "--log-level", "warning")
        if model is None:
            flags += ("--load-format", "dummy")
        return Daemon(
            model or self.model(), *flags, without=("--dtype", "--pool-size", "--threads")
        )

    def add(
        self, daemon: Daemon, count: int, rank: int, targets: tuple[str, ...] = ALL_PROJECTIONS
    ) -> list[str]:
        """Imports that many new adapters, and returns their names."""

        def add_one(seed: int) -> str:
            name = f"rank{rank}-{seed}"
            source = self.shapes.write_adapter(self.folder / name, seed, rank, targets)
            control(daemon, "add", name, source)
            shutil.rmtree(source)
            return name

        seeds = range(self._seeds, self._seeds + count)
        self._seeds += count
        with ThreadPoolExecutor(12) as threads:
            return list(threads.map(add_one, seeds))


def control(daemon: Daemon, *words: object) -> None:
    command = [BUILD / "loractl", "--socket", daemon.socket, *words]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"loractl {words[0]}: {done.stderr}")


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(int(share * len(ordered)), len(ordered) - 1)]
