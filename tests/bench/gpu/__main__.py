"""`make bench-gpu`: lorad on a GPU with Llama-3-8B and Mixtral shapes, through its socket.

It needs an 80 GB card, and about 70 GB each of RAM and of room in TMPDIR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tests.bench.gpu import (
    decode,
    heads,
    mixtral,
    prefill,
    quantized,
    report,
    start,
    swaps,
    traffic,
)
from tests.bench.rig import CONFIG, MIXTRAL_CONFIG, RANK, Figure, Rig, measure_card, measure_rates
from tests.support.daemon import BUILD

SHARING_A_DAEMON = {"decode", "ranks", "swap", "long", "churn", "first", "traffic"}
NEEDING_RATES = {"first", "traffic", "quantized-traffic"}


class Notebook:
    """Prints and saves each finding at once, so that a failure or a kill keeps those before it."""

    def __init__(self, path: Path, parts: list[str], card: dict[str, Any]) -> None:
        self.path = path
        self.parts = parts
        self.results: report.Results = {"card": card}
        self.failed: list[str] = []
        self.started_s = time.perf_counter()

    def _note(self, part: str, text: object) -> None:
        self.path.write_text(json.dumps(self.results, indent=1) + "\n")
        print(f"{time.perf_counter() - self.started_s:4.0f} s  {part}: {text}", file=sys.stderr)

    def take(self, part: str, work: Callable[[], Any]) -> None:
        """The work gives dataclasses one by one, or its whole result as JSON."""
        if part not in self.parts:
            return
        try:
            found = work()
            if isinstance(found, dict | float):
                self.results[part] = found
                return self._note(part, "done")
            for item in found:
                self.results.setdefault(part, []).append(asdict(item))
                self._note(part, item)
        except Exception:
            self.failed.append(part)
            self._note(part, traceback.format_exc())


def measure(folder: Path, arguments: argparse.Namespace, notebook: Notebook) -> None:
    take, card = notebook.take, notebook.results["card"]
    rig = Rig(folder / "dense", arguments.config, arguments.device, card)
    mixture = Rig(folder / "mixture", arguments.mixtral_config, arguments.device, card)

    def many_small() -> list[Figure]:
        with rig.serve() as daemon:
            small = rig.add(daemon, 2000, 8, ("q", "v"))
            return swaps.measure_churn(daemon, small, 200, "rank-8 q/v adapters")

    def peer() -> Any:
        path = rig.folder / "peer.json"
        command = [arguments.peer_python, "-m", "tests.bench.peer.run", "--json", path]
        subprocess.run(command, check=True)
        return json.loads(path.read_text())

    if SHARING_A_DAEMON.intersection(arguments.only):
        with rig.serve() as daemon:
            names = rig.add(daemon, 200 if "churn" in arguments.only else 128, RANK)
            take("decode", lambda: decode.measure_batches(rig, daemon, names))
            take("first", lambda: prefill.measure_first_tokens(rig, daemon, names[0]))
            take("traffic", lambda: traffic.measure_traffic(rig, daemon, names))
            take("ranks", lambda: decode.measure_mixed_ranks(rig, daemon, names))
            take("swap", lambda: swaps.measure_one_swap(rig, daemon, names))
            take("long", lambda: prefill.measure_long_prompt(daemon, names))
            take("churn", lambda: swaps.measure_churn(daemon, names, 80, "adapters"))
    take("grammar", lambda: decode.measure_grammar(rig))
    take("drafts", lambda: decode.measure_drafts(rig))
    take("prefill", lambda: prefill.measure_prefill_ms(rig))
    take("heads", lambda: heads.measure_classifiers(rig))
    take("start", lambda: start.measure_start(rig))
    take("peer", peer)
    take("many", many_small)
    take("quantized", lambda: quantized.measure_quantized(rig))
    take("quantized-traffic", lambda: traffic.measure_quantized_traffic(rig))
    take("mixtral", lambda: mixtral.measure_mixtral(mixture, arguments.pipeline_tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=report.PARTS, default=report.PARTS)
    parser.add_argument("--json", type=Path, default=BUILD / "bench.json", help="where to write")
    parser.add_argument("--peer-python", default=sys.executable, help="one with PyTorch and Triton")
    parser.add_argument("--device", default="cuda:0", help="or cpu, to try a part on small configs")
    parser.add_argument("--config", type=Path, default=CONFIG, help="the dense model's config.json")
    parser.add_argument("--mixtral-config", type=Path, default=MIXTRAL_CONFIG)
    parser.add_argument("--pipeline-tokens", type=int, default=32000, help="of Mixtral's prompts")
    arguments = parser.parse_args()

    card = measure_card(arguments.device)
    if NEEDING_RATES.intersection(arguments.only):
        card |= measure_rates(arguments.device, arguments.peer_python)
    notebook = Notebook(arguments.json, arguments.only, card)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), arguments, notebook)
    configs = (arguments.config, arguments.mixtral_config)
    is_trial = arguments.device == "cpu" or configs != (CONFIG, MIXTRAL_CONFIG)
    if notebook.failed or is_trial:
        print(report.tables([notebook.results]))
    else:
        report.publish([notebook.results])
    if notebook.failed:
        sys.exit(f"These parts failed: {', '.join(notebook.failed)}")


if __name__ == "__main__":
    main()
