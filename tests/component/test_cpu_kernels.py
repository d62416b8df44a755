"""Each CPU kernel against its formula, and the tolerances that the GPU's twin test relies on."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.twin.case import Case
from tests.twin.compare import differences
from tests.twin.driver import run_driver
from tests.twin.instruction_sets import EXACT, ROUNDING, require
from tests.twin.reference import Reference, kept_in_fp8
from tests.twin.scenarios import CPU_SCENARIOS, SCENARIOS, SMALL

ALL = {name: SCENARIOS[name] for name in SMALL} | CPU_SCENARIOS


@pytest.fixture(params=EXACT + ROUNDING)
def isa(request):
    return require(request.param)


def run(case, folder, isa, threads=3):
    case.write(folder / "case", threads)
    return run_driver("cpu", folder / "case", folder / "out", isa=isa)


@cache
def solved(name):
    """A case, and what the formulas make of it."""
    case = Case(ALL[name])
    return case, Reference(case).outputs()


@pytest.mark.parametrize("name", ALL)
def test_kernels_follow_the_formulas(name, isa, tmp_path):
    case, expected = solved(name)
    all_bf16 = case.scenario.dtype == "bf16" and case.scenario.weight_dtype in ("", "bf16")
    precision = "bf16" if all_bf16 and isa in ROUNDING else "f32"
    assert differences(case, run(case, tmp_path, isa), expected, precision) == []


@pytest.mark.parametrize(
    "name",
    ["small-base-decode-1", "small-features-mixed", "small-sampling", "delta-net-odd-widths"],
)
def test_thread_count_changes_no_bit(name, isa, tmp_path):
    case = Case(ALL[name])
    one, many = (run(case, tmp_path / str(threads), isa, threads) for threads in (1, 7))
    assert [name for name in one if one[name].tobytes() != many[name].tobytes()] == []


@pytest.mark.parametrize("name", ["small-features-mixed", "odd-widths-two-dtypes"])
def test_a_row_gets_the_same_bits_alone_as_in_a_batch(name, isa, tmp_path):
    batch = Case(ALL[name])
    together = run(batch, tmp_path / "batch", isa)
    for index in (0, 2, 8, 11):
        sequence, row = batch.scenario.sequences[index], batch.first_rows[index + 1] - 1
        last = replace(sequence, position=sequence.position + sequence.rows - 1, rows=1, outputs=1)
        alone = Case(replace(batch.scenario, sequences=[last]))
        alone.arrays["history"] = batch.history(index)
        for array in ("tokens", "residual", "normed", "queries", "attended", "activated"):
            alone.arrays[array] = batch.arrays[array][row : row + 1]
        output = batch.arrays["outputs"]["row"].tolist().index(row)
        for array, values in run(alone, tmp_path / str(index), isa).items():
            at = output if array == "logits.logits" else row
            assert np.array_equal(values, together[array].reshape(-1, len(values))[at]), array


def test_kv_in_fp8_is_exactly_the_rounding_of_kv_in_f32(tmp_path):
    """The formulas' tolerance for FP8 is too wide to show a wrong code."""
    scenario = replace(ALL["fp8-kv-head-128"], dtype="f32", kernels=("qkv",))
    narrow, wide = Case(scenario), Case(scenario)
    wide.model = replace(wide.model, fp8_kv=False)
    found, exact = (
        run(case, tmp_path / str(i), "portable")["qkv.kv"].reshape(-1, scenario.model.head_dim)
        for i, case in enumerate((narrow, wide))
    )
    assert np.array_equal(found, kept_in_fp8(exact))


def test_a_recurrent_row_gets_the_same_bits_however_its_sequence_is_cut(isa, tmp_path):
    cut = ALL["delta-net-odd-widths"]
    whole = replace(cut, sequences=[replace(sequence, cuts=()) for sequence in cut.sequences])
    first, second = (run(Case(s), tmp_path / str(i), isa) for i, s in enumerate((cut, whole)))
    assert np.array_equal(first["delta.attended"], second["delta.attended"])


@pytest.mark.parametrize("name", [name for name in SMALL if "sample" not in ALL[name].kernels])
def test_tolerance_admits_sixteen_bit_rounding(name):
    case, expected = solved(name)
    dtype = case.scenario.dtype
    assert differences(case, Reference(case, dtype).outputs(), expected, dtype) == []


@pytest.mark.parametrize(
    "module, output",
    [("q", "qkv.queries"), ("k", "qkv.kv"), ("v", "qkv.kv"), ("o", "o.residual")]
    + [("gate", "swiglu.activated"), ("up", "swiglu.activated"), ("down", "down.residual")],
)
def test_tolerance_catches_one_lost_band_of_rank_256(module, output):
    case = Case(ALL["small-ranks-decode"])
    expected = Reference(case).outputs()
    (factors,) = [a[module] for a in case.adapters if module in a and a[module].rank == 256]
    factors.arrays["b"][-16:] = 0
    found = differences(case, Reference(case).outputs(), expected, "bf16")
    assert any(line.startswith(output) for line in found)


def test_tolerance_catches_a_window_one_token_off():
    case = Case(ALL["small-window-head-64"])
    expected = Reference(case).outputs()
    case.model = replace(case.model, window=case.model.window + 1)
    (found,) = differences(case, Reference(case).outputs(), expected, "bf16")
    assert found.startswith("attend.attended")
