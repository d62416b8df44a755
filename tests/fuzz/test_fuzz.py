"""A short run of each fuzz target, starting with its seeds and each input that once broke it."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.fuzz.run import REGRESSIONS, TARGETS, command, prepare
from tests.support.daemon import BUILD

RUNS = 1000


@pytest.mark.parametrize("name", TARGETS)
def test_a_seeded_run_finds_nothing(tmp_path: Path, name: str) -> None:
    prepare(name, tmp_path)
    corpus = [tmp_path / "seeds", *REGRESSIONS.glob(name)]
    # There is no coverage in this build, so libFuzzer would drop every seed as uninteresting.
    fixed = ["-seed=1", f"-runs={RUNS}", "-keep_seed=1", "-use_cmp=0", "-reload=0"]
    run = subprocess.run(
        command(BUILD, name, tmp_path, *fixed, *corpus), capture_output=True, errors="replace"
    )
    assert run.returncode == 0, run.stderr[-8000:]
    inputs = sum(len(list(folder.iterdir())) for folder in corpus)
    assert re.search(rf"INITED .*corp: {inputs}/", run.stderr), run.stderr
    assert f"number_of_executed_units: {RUNS}\n" in run.stderr
