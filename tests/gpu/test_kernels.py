"""Each CUDA kernel against its CPU twin, and under compute-sanitizer."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.twin.case import Case
from tests.twin.compare import differences, run_driver
from tests.twin.instruction_sets import fastest_exact
from tests.twin.scenarios import SCENARIOS

SMALL = [name for name in SCENARIOS if name.startswith("small")]
SANITIZED = [("memcheck", name) for name in [*SMALL, "llama-decode-1", "llama-decode-32-on-32"]]
SANITIZED += [("memcheck", name) for name in SCENARIOS if name.startswith(("slice", "experts"))]
SANITIZED += [
    (tool, name)
    for tool in ("racecheck", "synccheck")
    for name in (
        "small-features-mixed",
        "small-group-16",
        "small-sampling-few-tokens",
        "small-sampling-filtered-few-tokens",
        "small-few-deep-rows",
        "small-nf4-decode",
        "small-experts-int4",
    )
]


@pytest.fixture
def folder(tmp_path):
    """Removed at once, since a case at real widths takes up to a gigabyte."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def compare(scenario, folder, wrapper=""):
    case = Case(scenario)
    case.write(folder / "case", threads=min(len(os.sched_getaffinity(0)), 4))
    with ThreadPoolExecutor() as both:
        cpu = both.submit(run_driver, "cpu", folder / "case", folder / "cpu", isa=fastest_exact())
        cuda = both.submit(run_driver, "cuda", folder / "case", folder / "cuda", wrapper)
    if found := differences(case, cuda.result(), cpu.result(), case.scenario.dtype):
        pytest.fail("\n".join(found[:12]), pytrace=False)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if not name.startswith("slice")])
def test_cuda_kernels_match_their_cpu_twins(name, folder):
    compare(SCENARIOS[name], folder)


@pytest.mark.parametrize(("tool", "name"), SANITIZED)
def test_compute_sanitizer_finds_nothing(tool, name, folder):
    wrapper = f"compute-sanitizer --tool {tool} --error-exitcode 9"
    compare(replace(SCENARIOS[name], runs=1), folder, wrapper)
