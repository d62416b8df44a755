"""Has a real model and four adapters take one prompt in one batch. `make demo` runs this.

python3 docs/demo/demo.py build/lorad
"""

import http.client
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent / "adapters"
ADAPTERS = {name: FOLDER / name for name in ("sql", "json", "pirate")}
CLASSIFIER = "intent"
PROMPT = "How many lamps did Maria order in Lisbon?"
MAX_TOKENS = 64

BOLD, DIM = "1", "2"
COLOURS = {"base": "1", "sql": "1;36", "json": "1;32", "pirate": "1;33", CLASSIFIER: "1;35"}


class DemoError(Exception):
    pass


def request(path: Path, route: str, body: Any = None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(path))
        if body is None:
            connection.request("GET", route)
        else:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", route, json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read()


def call(path: Path, route: str, body: Any = None) -> Any:
    status, reply = request(path, route, body)
    if status != 200:
        raise DemoError(f"{route} answered {status}: {reply.decode(errors='replace')}")
    return json.loads(reply)


def is_ready(path: Path) -> bool:
    try:
        return request(path, "/health")[0] == 200
    except (FileNotFoundError, ConnectionError):
        return False


def serving_options() -> list[str]:
    modules = [
        f"{name}={min(os.path.relpath(folder), str(folder), key=len)}"
        for name, folder in (ADAPTERS | {CLASSIFIER: FOLDER / CLASSIFIER}).items()
    ]
    return ["--model", MODEL, "--lora-modules", *modules]


@contextmanager
def running(lorad: str, options: list[str]) -> Iterator[Path]:
    """Yields the socket of a ready daemon. Its log and download progress go to the terminal."""
    with tempfile.TemporaryDirectory(prefix="lorad-demo-") as folder:
        path = Path(folder) / "lorad.sock"
        places = ["--socket", str(path), "--state", f"{folder}/state"]
        with subprocess.Popen([lorad, *places, *options]) as daemon:
            try:
                while not is_ready(path):
                    if daemon.poll() is not None:
                        raise DemoError("lorad did not start; its log above says why")
                    time.sleep(0.05)
                yield path
            finally:
                daemon.terminate()


def chat_body(model: str) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": PROMPT}], "temperature": 0}


def classify_body() -> dict[str, Any]:
    return {"model": CLASSIFIER, "input": PROMPT}


def ask(path: Path, name: str) -> Any:
    if name == CLASSIFIER:
        return call(path, "/classify", classify_body())
    body = chat_body(name if name in ADAPTERS else MODEL) | {"max_tokens": MAX_TOKENS}
    return call(path, "/v1/chat/completions", body)


def styled(text: str, style: str) -> str:
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR")
    return text if plain else f"\033[{style}m{text}\033[0m"


def show_row(label: str, text: str, style: str) -> None:
    width = max(min(shutil.get_terminal_size().columns, 110) - 12, 20)
    lines = textwrap.wrap(text, width, break_on_hyphens=False)
    print(f"  {styled(label.ljust(8), style)}" + f"\n{'':10}".join(lines) + "\n")


def answer_text(reply: Any) -> str:
    if "data" in reply:
        (row,) = reply["data"]
        return f"{row['label']} (a classifier's label, with probability {max(row['probs']):.2f})"
    choice = reply["choices"][0]
    return choice["message"]["content"] + (" ..." if choice["finish_reason"] == "length" else "")


def show_answers(replies: dict[str, Any]) -> None:
    print()
    show_row("prompt", PROMPT, DIM)
    for name, reply in replies.items():
        show_row(name, answer_text(reply), COLOURS[name])


def show_batch(status: Any, seconds: float) -> None:
    totals = status["totals"]
    show_row(
        "batch",
        f"One step held {totals['max_step_sequences']} requests and "
        f"{totals['max_step_adapters']} adapters. {totals['generated_tokens']} tokens took "
        f"{totals['steps']} steps and {seconds:.1f} s on {status['devices'][0]['name']}.",
        DIM,
    )


def show_commands(lorad: str) -> None:
    print(styled("To try it by hand, start the daemon:", BOLD))
    print(f"\n  {shlex.join([lorad, '--socket', 'lorad.sock', *serving_options()])}\n")
    print(styled("and in another terminal ask any of sql, json and pirate:", BOLD))
    print("\n  curl --unix-socket lorad.sock http://localhost/v1/chat/completions \\")
    print(f"    -d {shlex.quote(json.dumps(chat_body('pirate')))}\n")
    print(styled("or the classifier:", BOLD))
    print("\n  curl --unix-socket lorad.sock http://localhost/classify \\")
    print(f"    -d {shlex.quote(json.dumps(classify_body()))}\n")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: demo.py PATH-TO-LORAD")
    lorad = sys.argv[1]
    print(styled(f"Starting lorad with {MODEL}; the first run downloads 270 MB.", BOLD), flush=True)
    with running(lorad, serving_options()) as path, ThreadPoolExecutor(len(COLOURS)) as threads:
        start = time.monotonic()
        replies = dict(zip(COLOURS, threads.map(partial(ask, path), COLOURS), strict=True))
        seconds = time.monotonic() - start
        status = call(path, "/admin/status")
    show_answers(replies)
    show_batch(status, seconds)
    show_commands(lorad)


if __name__ == "__main__":
    try:
        main()
    except (DemoError, OSError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
