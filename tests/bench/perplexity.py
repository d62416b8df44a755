"""The demo model's perplexity under each `--quantize` mode, bare and adapted, on the CPU in f32.

    make bench-perplexity

The text, perplexity.txt, is model-written and short, so compare the modes with each other and not
with published figures.
"""

import argparse
import math
from pathlib import Path
from statistics import mean

from tests.oracle.cases import DEMO_ADAPTERS, DEMO_MODEL
from tests.support.daemon import Daemon

TEXT = Path(__file__).with_suffix(".txt")
MODES = ("none", "int8", "fp8", "fp8 --fp8-activations on", "nf4")
ADAPTER = "pirate"


def perplexities(mode: str) -> list[float]:
    """Over each token but the first, given all before it."""
    body = {"prompt": TEXT.read_text(), "max_tokens": 1, "echo": True, "logprobs": 0}
    flags = ("--quantize", *mode.split(), "--log-level", "warning")
    adapters = {ADAPTER: DEMO_ADAPTERS[ADAPTER]}
    with Daemon(
        DEMO_MODEL, *flags, adapters=adapters, without=["--threads", "--pool-size"]
    ) as daemon:
        replies = [
            daemon.post("/v1/completions", body | {"model": m}).ok() for m in ("base", ADAPTER)
        ]
    return [math.exp(-mean(r["choices"][0]["logprobs"]["token_logprobs"][1:-1])) for r in replies]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"| `--quantize` | Perplexity | With `{ADAPTER}` |\n|---|---|---|")
    for mode in MODES:
        bare, adapted = perplexities(mode)
        print(f"| `{mode}` | {bare:.2f} | {adapted:.2f} |", flush=True)


if __name__ == "__main__":
    main()
