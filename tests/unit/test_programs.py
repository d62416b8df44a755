"""Runs each cmocka program, so that one runner schedules and counts all tests."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import BUILD, ROOT

UNIT = Path(__file__).parent
PROGRAMS = sorted(str(path.relative_to(UNIT).with_suffix("")) for path in UNIT.rglob("test_*.c"))


def run_program(program, **environment):
    run = subprocess.run(
        [BUILD / "tests" / "unit" / program],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert run.returncode == 0 and "[  PASSED  ]" in run.stdout, run.stdout
    if "[  PASSED  ] 0 test" in run.stdout:
        pytest.skip(f"{program} skipped all its tests on this machine")


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_passes(program):
    """Sanitizers slow the simulation fivefold, so only the next test runs all its worlds."""
    run_program(program, LORAD_SIMULATION_SEEDS="6")


@pytest.mark.plain_build
@pytest.mark.skipif(BUILD.name == "tsan", reason="it has one thread, and takes minutes under TSan")
def test_the_whole_simulation_passes():
    run_program("scheduler/test_simulation")
