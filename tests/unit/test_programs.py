"""Runs each cmocka program, so that one runner schedules and counts all tests."""

import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import BUILD, ROOT

UNIT = Path(__file__).parent
PROGRAMS = sorted(str(path.relative_to(UNIT).with_suffix("")) for path in UNIT.rglob("test_*.c"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_passes(program):
    if (program, BUILD.name) == ("scheduler/test_simulation", "tsan"):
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
