"""Each CUDA kernel against its CPU twin, and under compute-sanitizer."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.daemon import has_fp8_gemms, runs_hopper_code
from tests.twin.case import Case
from tests.twin.compare import differences
from tests.twin.driver import Driver, run_driver
from tests.twin.instruction_sets import fastest_exact
from tests.twin.scenario import QWEN3, RANK_TERMS, decode
from tests.twin.scenarios import MEMCHECKED, RACECHECKED, SCENARIOS, SUBJECTS
from tests.twin.scenarios.gemms import in_fp8
from tests.twin.scenarios.mixtures import TINY_MIXTURE, alone

COMPARED = [name for name in SCENARIOS if not name.startswith("slice")]
SANITIZED = [("memcheck", name) for name in MEMCHECKED]
SANITIZED += [(tool, name) for tool in ("racecheck", "synccheck") for name in RACECHECKED]


def with_subject(name):
    """So that -k can choose a file of scenarios."""
    return f"{SUBJECTS[name]}:{name}" if name in SUBJECTS else name


@pytest.fixture(scope="module")
def gpu():
    with Driver("cuda") as driver:
        yield driver


@pytest.fixture
def folder(tmp_path):
    """Removed at once, since a case at real widths takes up to a gigabyte."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def need_fp8(scenario):
    m, rows = scenario.model, sum(sequence.rows for sequence in scenario.sequences)
    suits_cublas = rows > 384 and not (m.group or m.hidden % 16 or m.intermediate % 16)
    if not (runs_hopper_code() or has_fp8_gemms() and suits_cublas):
        pytest.skip("this GPU keeps 16-bit activations in such a step")


def compare(gpu, scenario, folder, wrapper=""):
    if scenario.model.fp8_activations:
        need_fp8(scenario)
    case = Case(scenario)
    case.write(folder / "case", threads=min(len(os.sched_getaffinity(0)), 4))
    with ThreadPoolExecutor() as both:
        cpu = both.submit(run_driver, "cpu", folder / "case", folder / "cpu", isa=fastest_exact())
        cuda = both.submit(gpu.run, folder / "case", folder / "cuda", wrapper)
    found = differences(case, cuda.result(), cpu.result(), scenario.dtype)
    if found:
        pytest.fail("\n".join(found[:12]), pytrace=False)


@pytest.mark.parametrize("name", COMPARED, ids=with_subject)
def test_cuda_kernels_match_their_cpu_twins(gpu, name, folder):
    compare(gpu, SCENARIOS[name], folder)


def run(kind, case, folder):
    case.write(folder / f"{kind}-case", threads=4)
    return run_driver(kind, folder / f"{kind}-case", folder / kind, isa=fastest_exact())


@pytest.mark.parametrize(("rows", "hidden"), [(20, 1024), (20, 5120), (300, 5120), (600, 1024)])
def test_a_norm_quantizes_what_it_stores(rows, hidden, folder):
    """The twin starts from the GPU's norm, since a last bit there can change an FP8 code."""
    scenario = in_fp8(replace(QWEN3, hidden=hidden), decode(rows, RANK_TERMS, [0]))
    need_fp8(scenario)
    chained = run("cuda", Case(replace(scenario, kernels=("chained",))), folder)
    case = Case(replace(scenario, kernels=("swiglu",)))
    case.arrays["normed"] = chained["chained.normed"]
    actual = {"swiglu.activated": chained["chained.activated"]}
    assert differences(case, actual, run("cpu", case, folder), "bf16") == []


def test_a_step_of_eight_rows_keeps_sixteen_bit_activations(folder):
    scenario = in_fp8(QWEN3, decode(8, RANK_TERMS))
    plain = Case(replace(scenario, model=replace(scenario.model, fp8_activations=False)))
    actual = run("cuda", Case(scenario), folder)
    assert differences(plain, actual, run("cpu", plain, folder), "bf16") == []


@pytest.mark.parametrize(("rows", "different"), [(1, 1), (1, 23), (5, 2), (5, 23)])
def test_the_lowest_experts_win_a_tie(rows, different, folder):
    case = Case(alone(TINY_MIXTURE, decode(rows, [()]), experts=70, active_experts=8))
    case.arrays["router"] = case.arrays["router"][[i % different for i in range(70)]]
    assert differences(case, run("cuda", case, folder), run("cpu", case, folder), "bf16") == []


@pytest.mark.parametrize(("tool", "name"), SANITIZED, ids=with_subject)
def test_compute_sanitizer_finds_nothing(gpu, tool, name, folder):
    wrapper = f"compute-sanitizer --tool {tool} --error-exitcode 9"
    compare(gpu, replace(SCENARIOS[name], runs=1), folder, wrapper)
