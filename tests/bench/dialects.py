"""The daemon's own share of a step with 256 streams of text, in each dialect.

It times the gap between steps as overhead.py does. Every token is spelled, and in the dialects that
have them, it passes through the parsers of reasoning and calls. That work overlaps the next step
and so is not in the gap. The event loop's own time shows whether it keeps up.

    make bench-dialects
"""

import json
import random
import re
import shutil
import string
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from tests.bench.overhead import CONFIG, STEPS, THREADS, serving
from tests.bench.rig import PROMPT_TOKENS
from tests.bench.streams import Stream, run
from tests.oracle.tokenizer import write_byte_level
from tests.support.daemon import BASE, BUILD, Daemon

STREAMS = 256
ROUNDS = 3
STEP_US = 10_000  # null_worker.c's
TOKENS = STEPS + STREAMS
COMMON = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
TARGET = 0.03

# It teaches a syntax for reasoning and one for calls, so both are looked for in each byte.
TEMPLATE = "{# <think> <tool_call> #}{{ tools[0].function.name }}{{ messages[0].content }}"
TOOL = {"name": "order", "parameters": {"type": "object"}}


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


BODIES: dict[str, Callable[[str], dict[str, Any]]] = {
    "/v1/completions": lambda text: COMMON | {"prompt": text},
    "/v1/chat/completions": lambda text: (
        COMMON | {"messages": user(text), "tools": [{"type": "function", "function": TOOL}]}
    ),
    "/v1/responses": lambda text: COMMON | {"input": text, "tools": [TOOL | {"type": "function"}]},
    "/v1/messages": lambda text: (
        COMMON | {"messages": user(text), "tools": [{"name": "order", "input_schema": {}}]}
    ),
    "/generate_stream": lambda text: {
        "inputs": text,
        "parameters": {"max_new_tokens": TOKENS, "ignore_eos_token": True},
    },
}


@dataclass
class TextStream(Stream):
    path: str = ""
    frames: int = 0

    def __post_init__(self) -> None:
        text = "".join(random.choices(string.digits, k=self.prompt_tokens))
        body = json.dumps(BODIES[self.path](text)).encode()
        head = f"POST {self.path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        self.request = head.encode() + body

    def take(self, data: bytes, now_s: float) -> bool:
        """In HTTP/1.0 a stream ends with its connection."""
        self.frames += data.count(b"}\n\n")
        if not data and self.frames < self.output_tokens:
            raise RuntimeError(f"{self.path}: {self.frames} frames for {self.output_tokens} tokens")
        return not data


def write_model(folder: Path) -> None:
    """The worker's tokens count up from the prompt's length, and each of those is two letters."""
    shutil.copy(CONFIG, folder / "config.json")
    write_byte_level(folder, [list(pair) for pair in product(string.ascii_letters, repeat=2)], [])
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


@dataclass
class Measured:
    gap_us: float  # the median before a step of all the streams
    loop_us: float  # the event loop's processor time for as many tokens, with requests and endings


def loop_time_us(daemon: Daemon) -> float:
    """The event loop is the daemon's first thread."""
    return int(Path(f"/proc/{daemon.process.pid}/schedstat").read_text().split()[0]) / 1000


def measure(folder: Path, path: str, threads: int) -> Measured:
    streams: list[Stream] = [
        TextStream(BASE, PROMPT_TOKENS, TOKENS, path=path) for _ in range(STREAMS)
    ]
    with serving(folder, "--threads", str(threads), "--host-cache", "16M") as daemon:
        before_us = loop_time_us(daemon)
        run(daemon.socket, streams)
        loop_us = (loop_time_us(daemon) - before_us) / TOKENS
        daemon.stop()
        gaps = [int(gap) for gap in re.findall(rf"^gap {STREAMS} (\d+)$", daemon.log, re.M)]
    if len(gaps) < STEPS / 2:
        raise RuntimeError(f"{path}: only {len(gaps)} steps had all {STREAMS} streams")
    return Measured(median(gaps), loop_us)


def table_row(path: str, waiting: str, rounds: list[Measured]) -> str:
    gap_us = median(each.gap_us for each in rounds)
    share = gap_us / (STEP_US + gap_us)
    gaps = ", ".join(f"{each.gap_us:.0f}" for each in rounds)
    target = f"≤ {TARGET:.0%}" + (", **missed**" if share > TARGET else "")
    loop_us = median(each.loop_us for each in rounds)
    return f"| `{path}` | {waiting} | {gaps} | {share:.1%} | {target} | {loop_us:,.0f} |"


def main() -> None:
    print(
        f"| Route | Waiting by | Median gap in each round, us | Of a {STEP_US // 1000} ms step "
        "| Target | Event loop's work in a step, us |"
    )
    print("|---|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder)
        shutil.copy(BUILD / "lorad", folder)
        shutil.copy(BUILD / "tests/bench/null_worker", folder / "lorad-cuda")
        for waiting, threads in THREADS.items():
            rounds = [
                {path: measure(folder, path, threads) for path in BODIES} for _ in range(ROUNDS)
            ]
            for path in BODIES:
                print(table_row(path, waiting, [each[path] for each in rounds]), flush=True)


if __name__ == "__main__":
    main()
