"""Runs lorad for commands that end by themselves, and tells what a process has cost."""

import ctypes
import json
import os
import subprocess
import time
from pathlib import Path

from tests.support.daemon import BUILD, SANITIZER_REPORT, TIMEOUT_S


def run_lorad(*arguments, environment=None, program=BUILD / "lorad"):
    """None of the caller's own LORAD_* variables reach it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LORAD_")}
    result = subprocess.run(
        [program, *map(str, arguments)],
        env=inherited | (environment or {}),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert not SANITIZER_REPORT.search(result.stderr), result.stderr
    return result


def processor_seconds(pid):
    """Of all its threads. Unlike the time that passes, it hardly depends on the machine's load."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def plan(model, *flags, **options):
    result = run_lorad("plan", "--json", "--model", model, *flags, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
