"""`make sanitize-long`: long prompts on an adapter under compute-sanitizer, whole and sharded.

The models have their real widths, two layers and seeded weights. `planted` is the control: a wild
page in a step, which the sanitizer has to report. A sharded set-up that is run without its whole
one takes the values to compare with from a run without the sanitizer.
"""

import argparse
import io
import json
import random
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from statistics import mean, median
from typing import Any

from tests.bench.shapes import Shapes
from tests.gpu.watched import MEMCHECK, Fault, WatchedDaemon
from tests.oracle.cases import ERROR_RATIO, F32_TOLERANCE, read_unchecked
from tests.support.answers import WORST_RATIO, cached_tokens
from tests.support.daemon import BASE, BUILD, ROOT, wait_until

SETUPS = ("planted", "mistral", "mistral-sharded", "mixtral", "mixtral-sharded")
LENGTHS = (4096, 8192, 16384, 32768, 65536)
ADAPTER = "rank16"
ADAPTER_SCALE = 8
OUTPUT_TOKENS = 32
# In 16 bits a near tie in a router gives a token other experts, and so quite another value.
MOST_REROUTED = 0.1


def tolerances(device: str) -> tuple[float, float]:
    """For the median difference and for a single one. In bf16 they are what the tests allow
    the tiny Mistral, which also has two layers, from PEFT's own error."""
    if device == "cpu":
        return F32_TOLERANCE, F32_TOLERANCE
    peft = read_unchecked("mistral")["models"][BASE]["errors"]["bf16"]["prompt"]
    return ERROR_RATIO * peft["rms"], WORST_RATIO * peft["worst"]


def distances(ours: list[float], theirs: list[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(ours, theirs, strict=True)]


class Run:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments = arguments
        self.folder = folder
        self.wrapper = shlex.split(arguments.sanitizer)
        self.typical, self.worst = tolerances(arguments.device)
        self.whole: dict[tuple[str, int], list[float]] = {}
        self.failures: list[str] = []
        self.setup = ""
        self.started_s = time.perf_counter()

    def say(self, text: str) -> None:
        at_s = time.perf_counter() - self.started_s
        print(f"{at_s:5.0f} s  {self.setup}: {text}", file=sys.stderr, flush=True)

    def check(self, holds: object, failure: str) -> None:
        if not holds:
            self.failures.append(f"{self.setup}: {failure}")
            self.say(f"FAILED: {failure}")

    def model(self, family: str) -> Path:
        folder = self.folder / family
        if not folder.exists():
            config = json.loads(getattr(self.arguments, family).read_text())
            config["num_hidden_layers"] = self.arguments.layers
            config["max_position_embeddings"] = max(self.arguments.lengths) + OUTPUT_TOKENS
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config))
            shapes = Shapes.read(folder / "config.json")
            shapes.write_adapter(folder / ADAPTER, seed=1, rank=16, scale=ADAPTER_SCALE)
        return folder

    @contextmanager
    def serve(
        self, family: str, shards: int, wrapper: list[str], **options: Any
    ) -> Iterator[WatchedDaemon]:
        """Shows the daemon's log only if something fails."""
        device, model = self.arguments.device, self.model(family)
        flags = ["--device", device if device == "cpu" else ",".join([device] * shards)]
        flags += ["--dtype", "f32" if device == "cpu" else "bf16", "--load-format", "dummy"]
        flags += ["--num-shard", shards, "--max-num-seqs", 2, "--host-cache", "256M"]
        flags += ["--pool-size", "2G", "--max-num-batched-tokens", self.arguments.step_tokens]
        flags += shlex.split(self.arguments.lorad_flags)
        adapters = {ADAPTER: model / ADAPTER}
        failures, log = len(self.failures), io.StringIO()
        with (
            redirect_stdout(log),
            WatchedDaemon(wrapper, model, *flags, adapters=adapters, **options) as daemon,
        ):
            self.check(len(set(daemon.workers)) == shards, f"the workers are {daemon.workers}")
            if wrapper and (unwatched := daemon.unwatched_workers()):
                self.check(False, f"the sanitizer is not in the workers {unwatched}")
            else:
                self.say(f"ready; {shards} worker(s) {'with' if wrapper else 'without'} sanitizer")
            yield daemon
            if len(self.failures) > failures:
                self.say(f"the log begins:\n{daemon.log[:4000]}")

    def logprobs(self, daemon: WatchedDaemon, model: str, length: int) -> list[float]:
        """Of the outputs, which are drawn so hot that the seed alone decides them. Asking for the
        prompt's too would cut it into small steps."""
        prompt = random.Random(length).choices(range(256), k=length)
        body = {"model": model, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
        reply = daemon.answer(body | {"logprobs": 0, "temperature": 1e4, "seed": 1})
        values = reply["choices"][0]["logprobs"]["token_logprobs"]
        self.check(cached_tokens(reply) == 0, "the prefix cache served a part of the prompt")
        if len(values) != OUTPUT_TOKENS or not all(-100 < x < 0 for x in values):
            raise Fault(f"{length} tokens: log-probabilities are missing or absurd")
        return values

    def check_effect(self, daemon: WatchedDaemon, length: int, adapted: list[float]) -> None:
        """The comparison has to be able to notice a missing adapter."""
        effect = median(distances(self.logprobs(daemon, BASE, length), adapted))
        self.say(f"the adapter moves the median token by {effect:.3f}")
        self.check(effect > 2 * self.typical, "the adapter has too little effect")

    def compare(self, family: str, length: int, sharded: list[float]) -> None:
        found = distances(sharded, self.whole[family, length])
        typical, beyond = median(found), mean(x > self.worst for x in found)
        self.say(
            f"{length} tokens, against the whole model: the median difference is {typical:.2g} "
            f"(at most {self.typical:.2g}) and the largest {max(found):.2g}; {beyond:.0%} exceed "
            f"{self.worst:.2g}"
        )
        may_reroute = family == "mixtral" and self.arguments.device != "cpu"
        is_close = typical <= self.typical and beyond <= (MOST_REROUTED if may_reroute else 0)
        self.check(is_close, f"{length} tokens: the shards differ from the whole model")

    def read_prompts(self, family: str, shards: int, wrapper: list[str]) -> None:
        with self.serve(family, shards, wrapper) as daemon:
            try:
                for length in self.arguments.lengths:
                    started_s = time.perf_counter()
                    values = self.logprobs(daemon, ADAPTER, length)
                    self.say(
                        f"{length} tokens in {time.perf_counter() - started_s:.1f} s, "
                        f"{daemon.reports().total()} sanitizer reports so far"
                    )
                    if shards == 1:
                        self.whole[family, length] = values
                    elif (family, length) in self.whole:
                        self.compare(family, length, values)
                    else:
                        self.check(False, f"{length} tokens: nothing to compare with")
                    if length == self.arguments.lengths[0]:
                        self.check_effect(daemon, length, values)
            except Fault as fault:
                self.check(False, str(fault))
            restarts = daemon.status()["devices"][0]["restarts"]
            status, reports = daemon.finish(), daemon.reports()
            self.say(f"exit status {status}, {restarts} restarts, {reports.total()} reports")
            self.check(status == 0 and restarts == 0, "lorad did not run and end cleanly")
            self.check(not reports, f"the sanitizer reports {reports.most_common(8)}")
            if wrapper:
                self.check(daemon.summary_agrees(), "its summary is missing, or counts more")

    def plant_fault(self) -> None:
        trigger, preload = self.folder / "now", BUILD / "tests/preload/wild_page.so"
        environment = {"LD_PRELOAD": str(preload), "WILD_PAGE_FILE": str(trigger)}
        with self.serve("mistral", 1, self.wrapper, environment=environment) as daemon:
            trigger.touch()
            with suppress(Fault):
                self.logprobs(daemon, ADAPTER, 2)
                self.check(False, "the worker survived the wild page")
            if self.wrapper:
                with suppress(AssertionError):
                    wait_until(daemon.reports, "a report", timeout_s=10)
                reports = daemon.reports()
                self.say(f"the sanitizer reports {reports.most_common(3)}")
                self.check(any("Invalid __global__" in line for line in reports), "it was missed")

    def run_setup(self, setup: str) -> None:
        self.setup = setup
        family, _, sharded = setup.partition("-")
        try:
            if setup == "planted":
                return self.plant_fault()
            if sharded and family not in self.arguments.only:
                self.read_prompts(family, 1, [])
            self.read_prompts(family, self.arguments.shards if sharded else 1, self.wrapper)
        except (AssertionError, OSError) as error:
            self.check(False, str(error)[:4000])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=SETUPS, help="these set-ups")
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS, help="of the prompts")
    parser.add_argument("--device", default="cuda:0", help="or cpu; all shards share it")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--step-tokens", type=int, default=4096, help="a step's budget")
    parser.add_argument("--sanitizer", default=MEMCHECK, help="the command around lorad, or ''")
    parser.add_argument("--lorad-flags", default="", help="as in --lorad-flags='--quantize int8'")
    for family, name in ("mistral", "mistral-7b"), ("mixtral", "mixtral-8x7b"):
        config = ROOT / f"tests/bench/configs/{name}.json"
        parser.add_argument(f"--{family}", type=Path, default=config, help="its config.json")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        run = Run(arguments, Path(scratch))
        for setup in SETUPS:
            if setup in arguments.only:
                run.run_setup(setup)
    print("\n".join(f"FAILED {failure[:300]}" for failure in run.failures) or "passed")
    sys.exit(bool(run.failures))


if __name__ == "__main__":
    main()
