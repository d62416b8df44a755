"""What the GPU benchmarks share: the card, the model's folder, adapters and daemons."""

import itertools
import json
import shutil
import subprocess
import timeit
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tests.bench.shapes import ALL_PROJECTIONS, Shapes
from tests.support.daemon import BUILD, Daemon

CONFIGS = Path(__file__).parent / "configs"
CONFIG = CONFIGS / "llama-3-8b.json"
RANK = 16
PROMPT_TOKENS = 1024
# In a CPU's small steps, a batch's first requests would end before its last prompts are read.
CPU_STEP_TOKENS = 16384


@dataclass
class Figure:
    """One measurement against its target, if any: at most `limit`, or at least if `is_least`."""

    what: str
    detail: str
    value: float
    limit: float | None
    unit: str = "×"
    is_least: bool = False

    @property
    def met(self) -> bool:
        if self.limit is None:
            return True
        return self.value >= self.limit if self.is_least else self.value <= self.limit


def measure_rates(device: str, python: str) -> dict[str, float]:
    """`python` has PyTorch."""
    if device != "cpu":
        return json.loads(subprocess.check_output([python, "-m", "tests.bench.gpu.rates"]))
    square = np.ones((512, 512), np.float32)
    flops = 2 * 512**3 / min(timeit.repeat(lambda: square @ square, number=1))
    return dict.fromkeys(("bf16_flops", "fp8_flops", "attention_flops"), flops)


def measure_card(device: str) -> dict[str, Any]:
    if device != "cpu":
        return json.loads(subprocess.check_output([BUILD / "tests/bench/bandwidth"]))
    block = np.ones(1 << 23, np.int64)
    read_s, copy_s = (min(timeit.repeat(work, number=1)) for work in (block.sum, block.copy))
    rates = {"read_bytes_per_s": block.nbytes / read_s, "copy_bytes_per_s": block.nbytes / copy_s}
    return {"name": "One CPU core"} | rates


class UnbrokenDaemon(Daemon):
    """Requests outlive a worker, so without this its death would only look like slowness."""

    @property
    def deaths(self) -> int:
        return self.log.count("the worker died")

    def stop(self) -> None:
        super().stop()
        if self.deaths:
            raise RuntimeError(f"the worker died {self.deaths} times")


class Rig:
    def __init__(self, folder: Path, config: Path, device: str, card: dict[str, Any]) -> None:
        folder.mkdir()
        self.folder = folder
        self.config = config
        self.device = device
        self.card = card
        self.new_seed = itertools.count().__next__

    @cached_property
    def shapes(self) -> Shapes:
        """Only for models with Llama's or Mixtral's layers."""
        return Shapes.read(self.config)

    @property
    def reads_like_an_h200(self) -> bool:
        """With faster memory a step's fixed costs count for more, so its targets are wider."""
        return self.card["read_bytes_per_s"] > 4e12

    def arithmetic_s(self, prompt_tokens: int, output_tokens: int, in_fp8: bool = False) -> float:
        """A request's GEMMs at cuBLAS's rate, and its prompt's attention at cuDNN's."""
        shapes, card = self.shapes, self.card
        layers = (prompt_tokens + output_tokens - 1) * shapes.token_operations
        return (
            layers / card["fp8_flops" if in_fp8 else "bf16_flops"]
            + 2 * output_tokens * shapes.head_elements / card["bf16_flops"]
            + shapes.attention_operations(prompt_tokens) / card["attention_flops"]
        )

    def model(self, name: str = "model") -> Path:
        (self.folder / name).mkdir(exist_ok=True)
        shutil.copy(self.config, self.folder / name / "config.json")
        return self.folder / name

    def serve(self, *flags: object, model: Path | None = None) -> UnbrokenDaemon:
        """With the defaults that a user gets, and seeded weights unless a model is given."""
        flags += ("--device", self.device, "--log-level", "warning")
        if model is None:
            flags += ("--load-format", "dummy")
        if self.device == "cpu" and "--max-num-batched-tokens" not in flags:
            flags += ("--max-num-batched-tokens", CPU_STEP_TOKENS)
        defaults = ("--dtype", "--pool-size", "--threads")
        return UnbrokenDaemon(model or self.model(), *flags, without=defaults)

    def add(
        self,
        daemon: Daemon,
        count: int,
        rank: int,
        targets: tuple[str, ...] = ALL_PROJECTIONS,
        outputs: int = 0,
    ) -> list[str]:
        """Imports that many new adapters, and returns their names. With outputs, they classify."""

        def add_one(seed: int) -> str:
            name = f"rank{rank}-{seed}"
            source = self.shapes.write_adapter(
                self.folder / name, seed, rank, targets, labels=outputs
            )
            control(daemon, "add", name, source)
            shutil.rmtree(source)
            return name

        seeds = [self.new_seed() for _ in range(count)]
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
