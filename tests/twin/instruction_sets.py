"""The CPU back end's tables of inner loops, by their names in LORAD_CPU_ISA."""

import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.twin.case import Case
from tests.twin.driver import run_driver
from tests.twin.scenarios.sampling import sampling

EXACT = ("avx512", "avx2", "portable")  # fastest first
ROUNDING = ("amx",)  # in bf16, these round the inputs of base GEMMs


@cache
def is_available(isa: str) -> bool:
    """The driver is asked, since the system too has a say in AMX."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Case(sampling(13, 1)).write(folder / "case", 1)
        try:
            run_driver("cpu", folder / "case", folder / "out", isa=isa)
        except AssertionError as failure:
            if "which this machine lacks" not in str(failure):
                raise
            return False
    return True


def require(isa: str) -> str:
    if not is_available(isa):
        pytest.skip(f"this machine lacks {isa}")
    return isa


def fastest_exact() -> str:
    return next(filter(is_available, EXACT))
