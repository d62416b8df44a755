"""The daemon's own share of a step with 256 streams of text, in each dialect.

It times the gap between steps as overhead.py does, with a tokenizer so that every token is spelled.

    make build/lorad build/tests/bench/null_worker && python -m tests.bench.dialects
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
from tests.support.daemon import BASE, BUILD

STREAMS = 256
ROUNDS = 3
STEP_US = 10_000  # null_worker.c's
TOKENS = STEPS + STREAMS
COMMON = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}

BODIES: dict[str, Callable[[str], dict[str, Any]]] = {
    "/v1/completions": lambda text: COMMON | {"prompt": text},
    "/v1/chat/completions": lambda text: COMMON | {"messages": [{"role": "user", "content": text}]},
    "/v1/responses": lambda text: COMMON | {"input": text},
    "/v1/messages": lambda text: COMMON | {"messages": [{"role": "user", "content": text}]},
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
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def measure_gap_us(folder: Path, path: str, threads: int) -> float:
    with serving(folder, "--threads", str(threads), "--host-cache", "16M") as daemon:
        run(
            daemon.socket,
            [TextStream(BASE, PROMPT_TOKENS, TOKENS, path=path) for _ in range(STREAMS)],
        )
        daemon.stop()
        return median(int(gap) for gap in re.findall(rf"^gap {STREAMS} (\d+)$", daemon.log, re.M))


def main() -> None:
    print(f"| Route | Waiting by | Median gap in each round, us | Of a {STEP_US // 1000} ms step |")
    print("|---|---|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder)
        shutil.copy(BUILD / "lorad", folder)
        shutil.copy(BUILD / "tests/bench/null_worker", folder / "lorad-cuda")
        for waiting, threads in THREADS.items():
            rounds = [
                {path: measure_gap_us(folder, path, threads) for path in BODIES}
                for _ in range(ROUNDS)
            ]
            for path in BODIES:
                gaps = [each[path] for each in rounds]
                listed = ", ".join(f"{gap:.0f}" for gap in gaps)
                share = median(gaps) / (STEP_US + median(gaps))
                print(f"| `{path}` | {waiting} | {listed} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
