"""Other models than Llama-3-8B: decode against its floor, and prefill against its arithmetic."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.bench.gpu.decode import time_together
from tests.bench.gpu.prefill import first_token_s
from tests.bench.rig import RANK, Figure, Rig, control
from tests.bench.shapes import Tensors, write_noise
from tests.support.daemon import BUILD, Daemon

PREFILL_TOKENS = 8192


@dataclass(frozen=True)
class Family:
    title: str
    # By requests and adapters: the most time over the floor on an H100, and on an H200.
    batches: dict[tuple[int, int], tuple[float | None, float]]
    prefill_limit: float | None = None
    workspace_gib: float | None = None


_QWEN_MIXTURE: Any = {(1, 1): (2, 2.4), (32, 4): (1.4, 1.55)}
_OTHER_MIXTURE: Any = {(1, 1): (2.2, 2.6), (32, 4): (1.5, 1.7)}
# By the name of the config.
FAMILIES = {
    "qwen3.5-9b": Family(
        "Qwen3.5-9B", dict.fromkeys([(1, 1), (32, 32), (128, 32)], (1.3, 1.45)), 1.3
    ),
    "qwen3-30b-a3b": Family("Qwen3-30B-A3B", _QWEN_MIXTURE, workspace_gib=1),
    "qwen3.5-35b-a3b-fp8": Family("Qwen3.5-35B-A3B in FP8", _QWEN_MIXTURE, workspace_gib=1),
    "gemma-3-27b": Family("Gemma 3 27B", dict.fromkeys([(1, 1), (16, 16)], (1.25, 1.4)), 1.3),
    "gemma-4-26b-a4b": Family("Gemma 4 26B-A4B", _OTHER_MIXTURE, 1.6),
    "gpt-oss-20b": Family("gpt-oss-20b in MXFP4", _OTHER_MIXTURE, 1.6),
    "qwen2.5-7b": Family("Qwen2.5-7B", {(1, 1): (None, 1.4)}),
    "qwen3-4b": Family("Qwen3-4B", {(1, 1): (None, 1.55)}),
    "qwen3-0.6b": Family("Qwen3-0.6B", {(1, 1): (None, 3)}),
}


def describe(config: Path, *batch: float) -> Any:
    command = [BUILD / "tests/bench/describe", config, *batch]
    return json.loads(subprocess.check_output(list(map(str, command))))


def write_adapter(modules: list[dict[str, Any]], folder: Path, seed: int) -> Path:
    """On every linear layer, as PEFT saves it under transformers 5."""
    tensors: Tensors = {}
    targets: dict[str, set[str]] = {"target_modules": set(), "target_parameters": set()}
    for module in modules:
        path, ranks = module["path"], RANK * module["copies"]
        kind = "target_parameters" if module["is_parameter"] else "target_modules"
        targets[kind].add(path.split(".", 3)[3])
        if module["is_parameter"]:
            # Of a holder's two parameters, the second one's wrapper has the first as its base.
            path, _, name = path.rpartition(".")
            path += ".base_layer" if name == "gate_up_proj" else ""
        tensors[f"base_model.model.{path}.lora_A.weight"] = (ranks, module["inputs"])
        tensors[f"base_model.model.{path}.lora_B.weight"] = (module["outputs"], ranks)
    folder.mkdir()
    write_noise(folder / "adapter_model.safetensors", tensors, seed)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    config |= {kind: sorted(names) for kind, names in targets.items() if names}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _add(daemon: Daemon, source: Path) -> str:
    control(daemon, "add", source.name, source)
    control(daemon, "preload", source.name)
    shutil.rmtree(source)
    return source.name


def _floor_ms(rig: Rig, requests: int, context: float, adapters: int) -> float:
    size_bytes = describe(rig.config, requests, 1, context - 1, adapters)["bytes"]
    return size_bytes / rig.card["read_bytes_per_s"] * 1e3


def _figures(rig: Rig, daemon: Daemon, family: Family, names: list[str]) -> Iterator[Figure]:
    card = rig.card
    for (requests, adapters), limits in family.batches.items():
        # Greedy requests could fall into the same loop, and then share all their experts.
        sampling = {"temperature": 1} if requests > 1 else {}
        models = [names[i % adapters] for i in range(requests)]
        token_ms, context = time_together(daemon, models, **sampling)
        floor_ms = _floor_ms(rig, requests, context, adapters)
        what = f"{family.title}, {requests} on {adapters}: time per token, over the floor"
        detail = f"{token_ms:.2f} ms, {floor_ms:.2f} ms"
        yield Figure(what, detail, token_ms / floor_ms, limits[rig.reads_like_an_h200])

    taken_s = first_token_s(daemon, names[0], PREFILL_TOKENS)
    cost = describe(rig.config, 1, PREFILL_TOKENS, 0, 0)
    least_s = cost["gemm_operations"] / card["bf16_flops"]
    least_s += cost["mixer_operations"] / card["attention_flops"]
    what = f"{family.title}, first token of {PREFILL_TOKENS:,} tokens, over its arithmetic"
    detail = f"{taken_s * 1e3:,.0f} ms, {least_s * 1e3:,.0f} ms"
    yield Figure(what, detail, taken_s / least_s, family.prefill_limit)

    if family.workspace_gib:
        size_bytes = daemon.status()["devices"][0]["memory"]["workspace"]
        what = f"{family.title}, workspace"
        yield Figure(what, "", size_bytes / 2**30, family.workspace_gib, "GiB")


def measure_family(rig: Rig, family: Family) -> Iterator[Figure]:
    modules, count = describe(rig.config), max(adapters for _, adapters in family.batches)
    with ThreadPoolExecutor(12) as threads:
        # They are written while the daemon starts.
        sources = threads.map(
            lambda seed: write_adapter(modules, rig.folder / f"adapter-{seed}", seed), range(count)
        )
        with rig.serve() as daemon:
            names = list(threads.map(lambda source: _add(daemon, source), sources))
            yield from _figures(rig, daemon, family, names)


def measure_delta_peer(rig: Rig, family: Family, python: str) -> Iterator[Figure]:
    """`python` has PyTorch, Triton and fla-core."""
    path, counts = rig.folder / "peer.json", [requests for requests, _ in family.batches]
    command = [python, "-m", "tests.bench.peer.delta_net", rig.config, path, *counts]
    subprocess.run(list(map(str, command)), check=True)
    for requests, (context, step_ms) in zip(counts, json.loads(path.read_text()), strict=True):
        floor_ms = _floor_ms(rig, requests, context, 0)
        what = f"{family.title} in PyTorch with flash-linear-attention, {requests} on none"
        yield Figure(what, f"{step_ms:.2f} ms, {floor_ms:.2f} ms", step_ms / floor_ms, None)
