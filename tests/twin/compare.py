"""Runs a back end on a case, and judges its outputs against another's.

Rounding to a dtype moves a value by at most its unit roundoff u, and by about 0.4 u on average.
A GPU kernel rounds a few times on the way (the base GEMM, A x, attention's weights, the
output), which adds up to about 1 u of a row's size, or 2 u in a narrow row after SwiGLU. So a row
may be off by 3 u of its size. One value may be off by 12 u of its own size plus the row's, since
it can be the small sum of parts several times the row's size. Leaving out one band of a rank-256
adapter costs over 20 u even in bf16. tests/component/test_cpu_kernels.py checks both ends of this.
"""

import numpy as np

from tests.twin import sampling
from tests.twin.case import Case
from tests.twin.driver import Outputs

# An f32 sum of some hundred terms gathers far more than one rounding of 2^-24.
ROUNDOFF = {"f32": 2.0**-19, "f16": 2.0**-11, "bf16": 2.0**-8, "fp8": 2.0**-4}
ROW_ROUNDOFFS, VALUE_ROUNDOFFS = 3, 12


def _in_parts(case: Case, name: str, values: np.ndarray) -> np.ndarray:
    """[row][part][value]. Heads are judged apart, since their sizes differ in attention."""
    if name.endswith(".logits"):
        exists = np.arange(case.vocab_limit) < case.arrays["outputs"]["vocab"][:, None]
        return np.where(exists, values.reshape(exists.shape), 0)[:, None]
    if name == "delta.states":
        return values.reshape(len(case.arrays["states"]), 1, -1)
    parts = {"attend.attended": case.model.heads, "qkv.kv": 2}.get(name, 1)
    return values.reshape(case.rows, parts, -1)


def _size(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(values), axis=-1, keepdims=True))


def _fault(case: Case, name: str, actual: np.ndarray, expected: np.ndarray, dtype: str) -> str:
    actual, expected = _in_parts(case, name, actual), _in_parts(case, name, expected)
    assert np.isfinite(expected).all(), f"the expected {name} is not finite"
    kv_dtype = "fp8" if case.model.fp8_kv else case.scenario.dtype
    roundoff = max(ROUNDOFF[dtype], ROUNDOFF[kv_dtype] if name == "qkv.kv" else 0)
    error, size = np.nan_to_num(abs(actual - expected), nan=1e9, posinf=1e9), _size(expected)
    by_row = (_size(error) / size / roundoff).max(axis=(1, 2))
    by_value = error / (abs(expected) + size) / roundoff
    rows = np.flatnonzero((by_row > ROW_ROUNDOFFS) | (by_value.max(axis=(1, 2)) > VALUE_ROUNDOFFS))
    if not len(rows):
        return ""
    worst = tuple(map(int, np.unravel_index(by_value.argmax(), by_value.shape)))
    return (
        f"{name}: {len(rows)} of {len(actual)} rows differ, first {rows[:12].tolist()}, by up to "
        f"{by_row.max():.3g} u; (row, part, value) {worst} is {actual[worst]:.6g}, not "
        f"{expected[worst]:.6g} ({by_value.max():.3g} u); {np.isnan(actual).sum()} are NaN"
    )


def differences(case: Case, actual: Outputs, expected: Outputs, dtype: str) -> list[str]:
    """`dtype` is the narrower of the two sides' activations. Tokens are held to the definition."""
    assert {name.split(".")[0] for name in actual} == set(case.scenario.kernels)
    found = []
    for name, values in actual.items():
        if name == "sample.results":
            found += sampling.faults(case.arrays, values)
        elif fault := _fault(case, name, values, expected[name], dtype):
            found.append(fault)
    return found
