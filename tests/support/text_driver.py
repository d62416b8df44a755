"""The program in tests/drivers/text.c, through which tests reach tokenizers and chat templates."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from tests.support.real_data import REAL_DATA

ROOT = Path(__file__).resolve().parents[2]


class Refused(Exception):
    """The command failed, with this message."""


class TextDriver:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process

    def __call__(self, command: str, **fields: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps({"do": command, **fields}, default=str), file=self.process.stdin)
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver ended with status {self.process.wait()}"
        reply = json.loads(line)
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]


@contextmanager
def text_driver() -> Iterator[TextDriver]:
    program = ROOT / os.environ.get("LORAD_BUILD", "build") / "tests/drivers/text"
    pipe = subprocess.PIPE
    with subprocess.Popen([program], stdin=pipe, stdout=pipe, encoding="utf-8") as process:
        try:
            yield TextDriver(process)
        except BaseException:
            process.kill()
            raise
    assert process.returncode == 0, "the driver failed at exit, as it does on a leak"


def real_path(name: str) -> Path:
    """A file or folder of third-party data. Without it, the test is skipped."""
    path = REAL_DATA / name
    if not path.exists():
        pytest.skip(f"no third-party data at {path}")
    return path
