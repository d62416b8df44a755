"""lorad against llama.cpp on the CPU: the demo's model, 16-bit weights and the same threads.

    make && pip install gguf && python -m tests.bench.cpu --llama-cpp DIR [--json FILE]

DIR holds llama-server. The servers take turns and are timed alike, from outside; the best run of
each counts, and llama.cpp gets the better of f16 and bf16 in each row. Prompts are random and
distinct, and the adapters have rank 16 on all seven projections.
"""

import argparse
import io
import json
import os
import random
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from tests.bench.cpu.convert import WEIGHT_TYPES, Converter
from tests.bench.cpu.servers import Llama, Lorad, Server, serve_llama
from tests.bench.rig import RANK, control
from tests.bench.shapes import Shapes
from tests.oracle.cases import DEMO_MODEL
from tests.support.daemon import Daemon, concurrently

ADAPTERS = 8
ALPHA = 64 * RANK  # large enough for noise to move the logits, so that a missing adapter shows
PREFILL_TOKENS = 512
PROMPT_TOKENS = 32
OUTPUT_TOKENS = 64
PROBE = "The harbour library will close for repairs in March, and readers can return books at the"

_prompts = random.Random(1)


def seconds(server: Server, adapters: list[int | None], prompt_tokens: int, tokens: int) -> float:
    """For one request on each of the adapters, all at once."""
    prompts = {
        adapter: _prompts.choices(range(1000, 9000), k=prompt_tokens) for adapter in adapters
    }
    started_s = time.perf_counter()
    concurrently(lambda adapter: server.generate(prompts[adapter], tokens, adapter), adapters)
    return time.perf_counter() - started_s


# Each gives the seconds of one run. Decode's are those of a whole request, less the next one's.
RUNS: dict[str, Callable[[Server], float]] = {
    "answer": lambda server: seconds(server, [None], PROMPT_TOKENS, 1 + OUTPUT_TOKENS),
    "first token": lambda server: seconds(server, [None], PROMPT_TOKENS, 1),
    "prefill": lambda server: seconds(server, [None], PREFILL_TOKENS, 1),
    "adapters": lambda server: seconds(server, [*range(ADAPTERS)], PROMPT_TOKENS, OUTPUT_TOKENS),
}

# Tokens a second, from the best seconds of each run.
ROWS: dict[str, Callable[[dict[str, float]], float]] = {
    "Decode, one request": lambda best: OUTPUT_TOKENS / (best["answer"] - best["first token"]),
    f"Prefill of {PREFILL_TOKENS} tokens": lambda best: PREFILL_TOKENS / best["prefill"],
    f"{ADAPTERS} requests on {ADAPTERS} adapters": (
        lambda best: ADAPTERS * OUTPUT_TOKENS / best["adapters"]
    ),
}


def write_adapter(shapes: Shapes, folder: Path, seed: int) -> Path:
    config = shapes.write_adapter(folder, seed, RANK) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": ALPHA}))
    return folder


def start_servers(
    running: ExitStack, folder: Path, arguments: argparse.Namespace
) -> tuple[Lorad, dict[str, Llama]]:
    threads = str(arguments.threads)
    flags = ("--device", "cpu", "--threads", threads, "--pool-size", "512M")
    daemon = running.enter_context(Daemon(DEMO_MODEL, *flags, without=("--dtype",)))
    commit = daemon.status()["commit"]
    config = Path(hf_hub_download(DEMO_MODEL, "config.json", revision=commit))
    shapes = Shapes.read(config)
    adapters = [write_adapter(shapes, folder / f"adapter-{i}", i) for i in range(ADAPTERS)]
    for adapter in adapters:
        control(daemon, "add", adapter.name, adapter)

    llama_flags = [
        *("--threads", threads, "--threads-batch", threads, "--device", "none", "--cache-ram", "0"),
        *("--parallel", str(ADAPTERS), "--ctx-size", str(ADAPTERS * 2 * PREFILL_TOKENS)),
        *shlex.split(arguments.llama_flags),
    ]
    llamas = {}
    for kind in WEIGHT_TYPES:
        converter = Converter(config.parent, kind)
        model = converter.write_model(folder / f"{kind}.gguf")
        files = [converter.write_adapter(a, a / f"{kind}.gguf") for a in adapters]
        program = arguments.llama_cpp / "llama-server"
        llamas[kind] = running.enter_context(serve_llama(program, model, files, *llama_flags))
    return Lorad(daemon, [adapter.name for adapter in adapters]), llamas


def distance(ours: dict[int, float], theirs: dict[int, float]) -> float:
    shared = ours.keys() & theirs.keys()
    if len(shared) < len(ours) / 2:
        return float("inf")
    return sum(abs(ours[token] - theirs[token]) for token in shared) / len(shared)


def check_agreement(lorad: Lorad, llamas: dict[str, Llama]) -> None:
    """With the base and with each adapter, llama.cpp has to be nearest to lorad with the same."""
    prompt = lorad.daemon.post("/tokenize", {"prompt": PROBE}).ok()["tokens"]
    ours = {adapter: lorad.likeliest(prompt, adapter) for adapter in (None, *range(ADAPTERS))}
    for kind, llama in llamas.items():
        for adapter in ours:
            theirs = llama.likeliest(prompt, adapter)
            distances = {other: distance(ours[other], theirs) for other in ours}
            if not distances.pop(adapter) < min(distances.values()) / 2:
                sys.exit(f"llama.cpp in {kind} and lorad disagree on adapter {adapter}")


def measure(servers: dict[str, Server], repeats: int) -> list[dict[str, Any]]:
    best = {name: dict.fromkeys(RUNS, float("inf")) for name in servers}
    for _ in range(repeats):
        for run, timed in RUNS.items():
            for name, server in servers.items():
                best[name][run] = min(best[name][run], timed(server))
    rows = []
    for what, rate in ROWS.items():
        rates = {name: rate(best[name]) for name in servers}
        ours = rates.pop("lorad")
        ratio = ours / max(rates.values())
        rows.append({"what": what, "lorad": ours, "llama_cpp": rates, "ratio": ratio})
    return rows


def show(results: dict[str, Any]) -> None:
    kinds = " | ".join(f"llama.cpp, {kind}" for kind in WEIGHT_TYPES)
    print(f"| Tokens a second | lorad | {kinds} | lorad over the better |")
    print("|---|" + "---:|" * (len(WEIGHT_TYPES) + 2))
    for row in results["rows"]:
        rates = " | ".join(f"{rate:.1f}" for rate in (row["lorad"], *row["llama_cpp"].values()))
        print(f"| {row['what']} | {rates} | {row['ratio']:.2f} |")
    build = results["llama_cpp"]
    print(f"\n{results['threads']} threads each.")
    print(f"llama.cpp {build['version']} uses {', '.join(build['features'])}.")
    if not {"FMA", "NEON"} & set(build["features"]):
        print("This build has no FMA. One made for this processor is likely to be much faster.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="DIR")
    parser.add_argument("--llama-flags", default="", help="more options for llama-server")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where the results go")
    arguments = parser.parse_args()
    if not (arguments.llama_cpp / "llama-server").exists():
        parser.error(f"{arguments.llama_cpp} has no llama-server")
    if arguments.repeats < 1:
        parser.error("--repeats is at least 1")
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        ExitStack() as running,
    ):
        lorad, llamas = start_servers(running, Path(folder), arguments)
        check_agreement(lorad, llamas)
        results = {
            "threads": arguments.threads,
            "llama_cpp": llamas["f16"].build(),
            "rows": measure({"lorad": lorad, **llamas}, arguments.repeats),
        }
    show(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
