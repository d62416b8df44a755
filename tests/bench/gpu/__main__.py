"""`make bench-gpu`: lorad on a GPU with seeded weights of real shapes, through its socket.

It needs an 80 GB card, and about 70 GB each of RAM and of room in TMPDIR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from tests.bench.gpu import (
    decode,
    heads,
    mixtral,
    prefill,
    push,
    quantized,
    report,
    start,
    swaps,
    traffic,
)
from tests.bench.gpu.families import FAMILIES, measure_delta_peer, measure_family
from tests.bench.gpu.notebook import Notebook
from tests.bench.gpu.shared import SharedDaemon
from tests.bench.rig import CONFIG, CONFIGS, Figure, Rig, measure_card, measure_rates
from tests.support.daemon import BUILD

NEEDING_RATES = {"first", "traffic", "fp8-traffic", "nf4-traffic", "saturated", *FAMILIES}


def measure(folder: Path, arguments: argparse.Namespace, notebook: Notebook) -> None:
    @cache
    def rig_for(name: str) -> Rig:
        config = arguments.configs / f"{name}.json"
        return Rig(folder / name, config, arguments.device, notebook.results["card"])

    rig = rig_for(CONFIG.stem)
    shared = SharedDaemon(rig, rig.model())
    short = traffic.ShortTraffic(shared)

    def many_small() -> list[Figure]:
        with rig.serve() as daemon:
            small = rig.add(daemon, 2000, 8, ("q", "v"))
            return swaps.measure_churn(daemon, small, 200, "rank-8 q/v adapters")

    def peer() -> Any:
        path = rig.folder / "peer.json"
        command = [arguments.peer_python, "-m", "tests.bench.peer.run", "--json", path]
        subprocess.run(command, check=True)
        return json.loads(path.read_text())

    sharing: dict[str, Callable[[], Any]] = {
        "decode": lambda: decode.measure_batches(rig, *shared.serve(128), "peer" in arguments.only),
        "first": lambda: prefill.measure_first_tokens(rig, *shared.serve(1)),
        "traffic": lambda: traffic.measure_traffic(rig, *shared.serve(128)),
        "ranks": lambda: decode.measure_mixed_ranks(rig, *shared.serve(24)),
        "swap": lambda: swaps.measure_one_swap(rig, *shared.serve(15)),
        "long": lambda: prefill.measure_long_prompt(*shared.serve(34)),
        "churn": lambda: swaps.measure_churn(*shared.serve(200), 80, "adapters"),
        "heads": lambda: heads.measure_classifiers(rig, shared.serve(0)[0]),
        "push": lambda: push.measure_push(rig, shared.serve(0)[0]),
        "prefill": lambda: prefill.measure_prefill_ms(shared),
        "quantized": lambda: quantized.measure_quantized(shared),
        "fp8-traffic": lambda: short.measure_against_bf16(traffic.IN_FP8, 1.5),
        "nf4-traffic": lambda: short.measure_against_bf16(("--quantize", "nf4"), 0.95),
        "saturated": short.measure_saturated,
    }
    alone: dict[str, Callable[[], Any]] = {
        "grammar": lambda: decode.measure_grammar(rig),
        "drafts": lambda: decode.measure_drafts(rig),
        "start": lambda: start.measure_start(rig),
        "peer": peer,
        "delta-peer": lambda: measure_delta_peer(
            rig_for("qwen3.5-9b"), FAMILIES["qwen3.5-9b"], arguments.peer_python
        ),
        "many": many_small,
        "mixtral": lambda: mixtral.measure_mixtral(
            rig_for("mixtral-8x7b"), arguments.pipeline_tokens
        ),
    }
    alone |= {name: partial(measure_family, rig_for(name), own) for name, own in FAMILIES.items()}
    with shared:
        for part in arguments.only:
            if part in alone:
                shared.close()
            notebook.take(part, (sharing | alone)[part], shared.check)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=report.PARTS, default=report.PARTS)
    parser.add_argument("--json", type=Path, default=BUILD / "bench.json", help="where to write")
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch and Triton")
    parser.add_argument("--device", default="cuda:0", help="or cpu, to try a part on small configs")
    parser.add_argument("--configs", type=Path, default=CONFIGS, help="a folder of other configs")
    parser.add_argument("--pipeline-tokens", type=int, default=32000, help="of Mixtral's prompts")
    arguments = parser.parse_args()

    card = measure_card(arguments.device)
    if NEEDING_RATES.intersection(arguments.only):
        card |= measure_rates(arguments.device, arguments.peer_python)
    notebook = Notebook(arguments.json, card)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), arguments, notebook)
    is_trial = arguments.device == "cpu" or arguments.configs != CONFIGS
    if notebook.failed or is_trial:
        print(report.tables([notebook.results]))
    else:
        report.publish([notebook.results])
    if notebook.failed:
        sys.exit(f"These parts failed: {', '.join(notebook.failed)}")


if __name__ == "__main__":
    main()
