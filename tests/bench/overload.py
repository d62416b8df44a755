"""`make overload-gpu`: far more requests at once than a step holds, at Llama-3-8B shapes.

All must finish, no step may exceed its budget, and the memory that the driver reports must match
the plan and never rise. Nothing else may use the card meanwhile. test_overload.py runs
the same code small, on the CPU.
"""

import argparse
import json
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

from tests.bench import streams
from tests.bench.rig import CONFIG, control
from tests.bench.shapes import Shapes
from tests.bench.streams import Stream
from tests.support.daemon import BASE, Daemon
from tests.support.programs import run_lorad

MIB = 1 << 20
SAMPLE_S = 0.25
PLAN_TOLERANCE = 0.01
LOCKING_S = 3
MOST_PAGE_TABLE_BYTES = 4 * MIB
# Every model here has these token ids.
VOCABULARY = range(3, 256)


def make_streams(models: Sequence[str], lengths: Sequence[tuple[int, int]]) -> list[Stream]:
    """One for each pair of prompt and output lengths. The models take turns."""
    draw = random.Random(1)
    return [
        Stream(model, prompt, output, {"prompt": draw.choices(VOCABULARY, k=prompt)})
        for model, (prompt, output) in zip(cycle(models), lengths)
    ]


def uneven_lengths(
    count: int, longest_prompt: int, outputs: Sequence[int]
) -> list[tuple[int, int]]:
    draw = random.Random(2)
    prompts = [longest_prompt, *(draw.randint(1, longest_prompt) for _ in range(count - 1))]
    return [(prompt, draw.choice(outputs)) for prompt in prompts]


@dataclass
class Outcome:
    streams: list[Stream]
    # Seconds into the run and bytes: the first sample, and each that exceeded all before it.
    memory_peaks: list[tuple[float, int]]
    samples: int = 1
    duration_s: float = 0
    error: BaseException | None = None
    status: dict[str, Any] = field(default_factory=dict)

    @property
    def finished(self) -> int:
        return sum(len(stream.token_times_s) == stream.output_tokens for stream in self.streams)

    def failures(self, step_tokens: int, step_sequences: int) -> list[str]:
        totals, (device,) = self.status["totals"], self.status["devices"]
        checks = {
            f"the run ended with: {self.error}": self.error is None,
            "not all requests finished": self.finished == len(self.streams),
            "a step had too many tokens": totals["max_step_tokens"] <= step_tokens,
            "a step had too many sequences": totals["max_step_sequences"] <= step_sequences,
            "memory rose after start": len(self.memory_peaks) == 1,
            "the worker was replaced": device["restarts"] == 0,
            "KV pages are still held": device["memory"]["kv"] == 0,
        }
        return [failure for failure, holds in checks.items() if not holds]


def overload(
    daemon: Daemon,
    requests: list[Stream],
    memory_bytes: Callable[[], int],
    meanwhile: Callable[[], None] = lambda: None,
) -> Outcome:
    """Has all requests arrive before the first step ends, and watches memory until they finish."""
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    outcome = Outcome(requests, [(0, memory_bytes())])
    with ThreadPoolExecutor(1) as thread:
        with daemon.workers_paused(until_requests=len(requests)):
            running = thread.submit(streams.run, daemon.socket, requests)
        started_s, is_over = time.perf_counter(), False
        while not is_over:
            meanwhile()
            is_over = bool(wait([running], SAMPLE_S).done)
            outcome.duration_s = time.perf_counter() - started_s
            outcome.samples += 1
            if (used := memory_bytes()) > outcome.memory_peaks[-1][1]:
                outcome.memory_peaks.append((outcome.duration_s, used))
    outcome.error, outcome.status = running.exception(), daemon.status()
    return outcome


# ---- On a GPU


def card_used_bytes() -> int:
    """Of the whole card, because in a container the driver may not list processes."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) * MIB


def settle_host_cache(daemon: Daemon, names: list[str]) -> int:
    """Returns what the card's use grew by while the adapters' part of the host cache was being
    page-locked. The driver keeps page tables for that on the card: 2 MiB for each GiB."""
    ready_bytes = card_used_bytes()
    control(daemon, "preload", *names)
    time.sleep(LOCKING_S)
    return card_used_bytes() - ready_bytes


def describe(outcome: Outcome, plan: dict[str, int], idle_bytes: int) -> str:
    totals, memory = outcome.status["totals"], outcome.status["devices"][0]["memory"]
    (_, start_bytes), *rises = outcome.memory_peaks
    used, planned = start_bytes - idle_bytes, planned_bytes(plan)
    counted = memory["weights"] + memory["workspace"] + memory["pool"]
    steps = [f"+{(size - start_bytes) / MIB:.0f} MiB at {at_s:.1f} s" for at_s, size in rises]
    lines = [
        f"{outcome.finished} of {len(outcome.streams)} requests finished in "
        f"{outcome.duration_s:.1f} s: {totals['prompt_tokens']} prompt tokens, "
        f"{totals['generated_tokens']} generated, {totals['preemptions']} preemptions",
        f"the largest of {totals['steps']} steps: {totals['max_step_tokens']} tokens, "
        f"{totals['max_step_sequences']} sequences, {totals['max_step_adapters']} adapters",
        f"the plan has {planned / MIB:.0f} MiB and the driver {used / MIB:.0f} MiB "
        f"({used / planned - 1:+.2%}), beyond the {idle_bytes / MIB:.0f} MiB in use before",
        f"weights, workspace and pool are {counted / MIB:.0f} MiB of that",
        f"rises in {outcome.samples} samples: {', '.join(steps) or 'none'}",
    ]
    return "\n".join(f"  {line}" for line in lines)


def planned_bytes(plan: dict[str, int]) -> int:
    return sum(plan[part] for part in ("weights", "workspace", "runtime", "pool"))


def try_limit(folder: Path, sequences: int, arguments: argparse.Namespace) -> bool:
    context = arguments.prompt_tokens + arguments.output_tokens
    flags = ["--device", arguments.device, "--load-format", "dummy", "--log-level", "warning"]
    flags += ["--max-num-seqs", sequences, "--max-model-len", context]
    flags += ["--max-num-batched-tokens", arguments.step_tokens]
    plan = json.loads(run_lorad("plan", "--json", "--model", folder, *flags).stdout)
    adapters = {name: folder / name for name in ("first", "second")}
    outputs = (1, arguments.output_tokens)
    lengths = uneven_lengths(arguments.requests, arguments.prompt_tokens, outputs)

    idle_bytes = card_used_bytes()
    defaults = ("--dtype", "--pool-size", "--threads")
    with Daemon(folder, *flags, adapters=adapters, without=defaults) as daemon:
        tables_bytes = settle_host_cache(daemon, list(adapters))
        outcome = overload(daemon, make_streams([BASE, *adapters], lengths), card_used_bytes)
        failures = outcome.failures(arguments.step_tokens, sequences)
        used = outcome.memory_peaks[0][1] - idle_bytes
        if abs(planned_bytes(plan) - used) > PLAN_TOLERANCE * used:
            failures.append(f"the plan is not within {PLAN_TOLERANCE:.0%} of the driver's figure")
        if tables_bytes > MOST_PAGE_TABLE_BYTES:
            failures.append("loading the adapters took more than page tables explain")
        print(f"--max-num-seqs {sequences}\n{describe(outcome, plan, idle_bytes)}")
        print(f"  before that, locking the host cache took {tables_bytes / MIB:.0f} MiB")
        print("\n".join(f"  FAILED: {failure}" for failure in failures) or "  passed", flush=True)
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-num-seqs", type=int, nargs="+", default=[128, 256])
    parser.add_argument("--requests", type=int, default=1024)
    parser.add_argument("--prompt-tokens", type=int, default=2048, help="the longest prompt")
    parser.add_argument("--output-tokens", type=int, default=1024, help="of half; the rest have 1")
    parser.add_argument("--step-tokens", type=int, default=2048, help="a step's budget")
    parser.add_argument("--config", type=Path, default=CONFIG, help="the model's config.json")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(arguments.config, folder / "config.json")
        shapes = Shapes.read(arguments.config)
        shapes.write_adapter(folder / "first", seed=1, rank=8)
        shapes.write_adapter(folder / "second", seed=2, rank=16)
        passed = [try_limit(folder, sequences, arguments) for sequences in arguments.max_num_seqs]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
