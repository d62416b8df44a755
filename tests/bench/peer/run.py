"""The peer of the GPU benchmark: a PyTorch step under a CUDA graph, without LoRA and with it.

    python -m tests.bench.peer.run --json FILE

It needs PyTorch and Triton. These are the LoRA kernels of SGLang and vLLM and not their whole
servers: nothing is scheduled, paged or streamed. Each batch gets the fastest attention and the
faster peer, and a peer is timed only after its results have agreed with plain PyTorch.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tests.bench.gpu.decode import BATCHES as DECODES
from tests.bench.peer import lora as peer_lora
from tests.bench.peer import source as peer_source
from tests.bench.peer.lora import KERNELS, Adapters
from tests.bench.peer.model import ATTENTIONS, Attention, Batch, Model, Step, random, random_layer
from tests.bench.rig import CONFIG, PROMPT_TOKENS
from tests.bench.shapes import Shapes


def mean_context(requests: int) -> int:
    """As in lorad's batch of this size, rounded down to a length that suits the peer."""
    return (PROMPT_TOKENS + (128 + requests) // 2) // 16 * 16


BATCHES = [
    *(Batch(requests, adapters, 1, mean_context(requests)) for requests, adapters in DECODES),
    Batch(8, 8, PROMPT_TOKENS, PROMPT_TOKENS),
]

# Rounding to bf16 costs about 1% of a delta. A missing or misplaced one is off by 100% or more.
TOLERANCE = 0.03


def set_up(source: Path) -> None:
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    torch.manual_seed(0)
    peer_lora.prepare(source, torch.cuda.get_device_capability())


def capture(work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph, and the tensors that its replays fill."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        result = work()
    return graph, result


def lora_error(name: str, batch: Batch) -> float:
    """Of one layer's GEMMs, from a graph that is replayed on other inputs than it captured."""
    gemms = random_layer(Shapes.read(CONFIG))
    adapters = Adapters(gemms, batch)
    kernels = KERNELS[name](adapters)
    inputs = [random(1, batch.rows, gemm.weight.shape[1]) for gemm in gemms]

    def work() -> list[torch.Tensor]:
        kernels.begin_step()
        return list(map(kernels, gemms, inputs))

    graph, results = capture(work)
    for x in inputs:
        x.normal_()
    graph.replay()
    errors = list(map(adapters.error, gemms, inputs, results))
    if not all(error <= TOLERANCE for error in errors):
        raise ValueError(f"its deltas differ from PyTorch's by these shares: {errors}")
    return max(errors)


def attempt(what: str, variants: dict[str, Callable[[], float]]) -> dict[str, float]:
    """The figure of each variant that works here. At least one has to."""
    figures = {}
    for name, variant in variants.items():
        try:
            figures[name] = round(variant(), 4)
            print(f"{what}, {name}: {figures[name]}", flush=True)
        except Exception as error:
            print(f"{what}, {name} failed: {error!r}", file=sys.stderr, flush=True)
    if not figures:
        sys.exit(f"{what}: no variant works")
    return figures


def label(batch: Batch) -> str:
    return f"{batch.requests} x {batch.rows_each} rows on {batch.adapters}"


def check_kernels(source: Path) -> dict[Batch, dict[str, float]]:
    """In many processes, because this is also when Triton compiles the kernels into its cache."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(BATCHES) * len(KERNELS), spawn, set_up, (source,)) as pool:
        checks = {
            batch: {name: pool.submit(lora_error, name, batch).result for name in KERNELS}
            for batch in BATCHES
        }
        return {batch: attempt(f"{label(batch)}, error", dict(checks[batch])) for batch in BATCHES}


def step_ms(batch: Batch, logits: Callable[[], torch.Tensor]) -> float:
    """The median of replays that follow each other without a pause."""

    def work() -> tuple[torch.Tensor, torch.Tensor]:
        scores = logits()
        return scores, scores.argmax(dim=1)

    graph, (scores, _) = capture(work)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6 if batch.rows_each > 1 else 22)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    if not scores.isfinite().all():
        raise ValueError("the logits are not finite")
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def lora_step_ms(step: Step, attention: Attention, adapters: Adapters, name: str) -> float:
    kernels = KERNELS[name](adapters)

    def logits() -> torch.Tensor:
        kernels.begin_step()
        return step.logits(attention, kernels)

    return step_ms(step.batch, logits)


def measure(model: Model, batch: Batch, errors: dict[str, float]) -> dict[str, Any]:
    torch.cuda.empty_cache()
    step = Step(model, batch)
    base_ms = attempt(
        f"{label(batch)}, ms without LoRA",
        {
            name: partial(step_ms, batch, partial(step.logits, attention))
            for name, attention in ATTENTIONS.items()
            if batch.rows_each == 1 or not attention.folded
        },
    )
    attention = min(base_ms, key=base_ms.__getitem__)
    adapters = Adapters(model.gemms, batch)
    lora_ms = attempt(
        f"{label(batch)}, ms with LoRA",
        {
            name: partial(lora_step_ms, step, ATTENTIONS[attention], adapters, name)
            for name in errors
        },
    )
    kernels = min(lora_ms, key=lora_ms.__getitem__)
    return {
        "requests": batch.requests,
        "adapters": batch.adapters,
        "rows_each": batch.rows_each,
        "base_ms": base_ms[attention],
        "lora_ms": lora_ms[kernels],
        "attention": attention,
        "kernels": kernels,
        "base_ms_by_attention": base_ms,
        "lora_ms_by_kernels": lora_ms,
        "error_by_kernels": errors,
    }


def winners(steps: list[dict[str, Any]], key: str) -> str:
    names = sorted({step[key] for step in steps})
    return " or ".join(names) + (", whichever is faster for the batch" if len(names) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True, help="where the results go")
    parser.add_argument(
        "--source", type=Path, default=peer_source.FOLDER, help="of the peers' files"
    )
    arguments = parser.parse_args()
    started_s = time.monotonic()
    peer_source.install(arguments.source)
    errors = check_kernels(arguments.source)
    print(f"checked after {time.monotonic() - started_s:.0f} s", flush=True)
    set_up(arguments.source)
    model = Model(CONFIG)
    steps = [measure(model, batch, errors[batch]) for batch in BATCHES]
    results = {
        "kernels": winners(steps, "kernels"),
        "attention": f"PyTorch {torch.__version__} SDPA, {winners(steps, 'attention')}",
        "device": torch.cuda.get_device_name(),
        "steps": steps,
    }
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    print(f"done after {time.monotonic() - started_s:.0f} s")


if __name__ == "__main__":
    main()
