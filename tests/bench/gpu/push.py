"""A trainer's push: from the load of a new version to a token of it."""

import shutil
import time
from statistics import median

from tests.bench.rig import RANK, Figure, Rig, control
from tests.support.daemon import Daemon

PUSHES = 9


def _push_ms(rig: Rig, daemon: Daemon, seed: int) -> float:
    source = rig.shapes.write_adapter(rig.folder / "pushed", seed, RANK)
    body = {"model": "policy", "token_ids": [1] * 40, "sampling_params": {"max_tokens": 1}}
    started_s = time.perf_counter()
    load = {"lora_name": "policy", "lora_path": str(source)}
    version = daemon.post("/load_lora_adapter", load).ok()["version"]
    [choice] = daemon.post("/inference/v1/generate", body).ok()["choices"]
    taken_s = time.perf_counter() - started_s
    shutil.rmtree(source)
    if choice["weight_versions"][0]["version"] != version:
        raise RuntimeError(f"{version} was pushed, and another version answered")
    return taken_s * 1e3


def measure_push(rig: Rig, daemon: Daemon) -> list[Figure]:
    control(daemon, "keep", "policy", 3)
    times_ms = [_push_ms(rig, daemon, rig.new_seed()) for _ in range(PUSHES)]
    size = f"{rig.shapes.adapter_bytes(RANK) / 1e6:.0f} MB"
    what = f"From the push of an {size} adapter to its first token"
    return [
        Figure(what, f"{min(times_ms):.0f} to {max(times_ms):.0f} ms", median(times_ms), 250, "ms")
    ]
