"""Runs each cmocka program, so that one runner schedules and counts all tests."""

import subprocess
from pathlib import Path

import pytest

from tests.e2e.daemon import BUILD, ROOT

PROGRAMS = sorted(path.stem for path in Path(__file__).parent.glob("test_*.c"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_passes(program):
    if (program, BUILD.name) == ("test_simulation", "tsan"):
        pytest.skip("it has one thread, and takes minutes under TSan")
    run = subprocess.run(
        [BUILD / "tests" / "unit" / program],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert run.returncode == 0 and "[  PASSED  ]" in run.stdout, run.stdout
    if "[  PASSED  ] 0 test" in run.stdout:
        pytest.skip(f"{program} skipped all its tests on this machine")
