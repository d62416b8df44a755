"""Many steps in a row, for faults that show only once in thousands of launches."""

import subprocess

from tests.bench.rig import CONFIG
from tests.support.daemon import BUILD


def test_blocks_that_share_their_inputs_outlast_each_others_signals():
    """With no adapter and hardly any attention, nearly all the time goes to GEMMs in pairs. Without
    await_releases, an H100 failed within 7 s of such steps."""
    shrunk = ["--layers", "4", "--set", "vocab_size=1024", "--context", "16"]
    cases = ["65:0", "96:0", "128:0"]
    command = [BUILD / "tests/bench/step", CONFIG, *shrunk, "--runs", "4000", *cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the floor") == len(cases)
    assert "NOT FINITE" not in done.stdout
