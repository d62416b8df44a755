"""The demo model's perplexity under each kind of quantization, bare and adapted, on the CPU in f32.

    make bench-perplexity BENCH_FLAGS='fp8 fp8-kv'

The text, perplexity.txt, is model-written and short, so compare the modes with each other and not
with published figures. What is added to FP8 weights is shown as a change from them, with its
standard error over the tokens. perplexity-long.txt, an excerpt of the manual, nearly halves that.
"""

import argparse
from pathlib import Path

import numpy as np

from tests.oracle.cases import DEMO_ADAPTERS, DEMO_MODEL
from tests.support.daemon import Daemon

TEXT = Path(__file__).with_suffix(".txt")
BASELINE = "fp8"
MODES = {
    "none": "--quantize none",
    "int8": "--quantize int8",
    BASELINE: "--quantize fp8",
    "fp8-activations": "--quantize fp8 --fp8-activations on",
    "fp8-kv": "--quantize fp8 --kv-cache-dtype fp8",
    "fp8-both": "--quantize fp8 --fp8-activations on --kv-cache-dtype fp8",
    "nf4": "--quantize nf4",
}
ADAPTER = "pirate"


def losses(mode: str, text: str) -> np.ndarray:
    """[bare, adapted][token]: of each token but the first, given all before it."""
    body = {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 0}
    flags = (*MODES[mode].split(), "--log-level", "warning")
    adapters = {ADAPTER: DEMO_ADAPTERS[ADAPTER]}
    with Daemon(
        DEMO_MODEL, *flags, adapters=adapters, without=["--threads", "--pool-size"]
    ) as daemon:
        replies = [
            daemon.post("/v1/completions", body | {"model": m}).ok() for m in ("base", ADAPTER)
        ]
    return -np.array([r["choices"][0]["logprobs"]["token_logprobs"][1:-1] for r in replies])


def cell(own: np.ndarray, baseline: np.ndarray | None) -> str:
    perplexity = f"{np.exp(own.mean()):.2f}"
    if baseline is None:
        return perplexity
    changes = own - baseline
    error = changes.std(ddof=1) / len(changes) ** 0.5
    return f"{perplexity} ({np.expm1(changes.mean()):+.1%} ± {error:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", help=f"some of {', '.join(MODES)}; all by default")
    parser.add_argument("--text", type=Path, default=TEXT, help="a file to score in its place")
    options = parser.parse_args()
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"no mode is called {', '.join(sorted(unknown))}")
    print(f"| Flags | Perplexity | With `{ADAPTER}` |\n|---|---|---|")
    found = {}
    for mode in [mode for mode in MODES if mode in (options.modes or MODES)]:
        found[mode] = losses(mode, options.text.read_text(encoding="utf-8-sig"))
        baselines = found.get(BASELINE if mode.startswith(f"{BASELINE}-") else "", [None, None])
        cells = " | ".join(map(cell, found[mode], baselines))
        print(f"| `{MODES[mode]}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
