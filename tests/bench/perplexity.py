"""The demo model's perplexity under each `--quantize` mode, on the CPU in f32.

    make bench-perplexity

The text, perplexity.txt, is model-written and short, so compare the modes with each other and not
with published figures.
"""

import argparse
import math
from pathlib import Path

from tests.oracle.cases import DEMO_MODEL
from tests.support.daemon import Daemon

TEXT = Path(__file__).with_suffix(".txt")
MODES = ("none", "int8", "fp8", "nf4")


def logprobs(model: str, mode: str) -> list[float]:
    """Of each token but the first, given all before it."""
    body = {"model": "base", "prompt": TEXT.read_text(), "max_tokens": 1}
    with Daemon(
        model, "--quantize", mode, "--log-level", "warning", without=["--threads", "--pool-size"]
    ) as daemon:
        reply = daemon.post("/v1/completions", body | {"echo": True, "logprobs": 0}).ok()
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEMO_MODEL)
    model = parser.parse_args().model
    results = {mode: logprobs(model, mode) for mode in MODES}
    print("| `--quantize` | Tokens | Perplexity |\n|---|---|---|")
    for mode, values in results.items():
        perplexity = math.exp(-sum(values) / len(values))
        print(f"| `{mode}` | {len(values)} | {perplexity:.2f} |")


if __name__ == "__main__":
    main()
