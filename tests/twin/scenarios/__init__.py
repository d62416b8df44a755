"""What the kernels are tried on, with a file for each subject. A file may have:

SCENARIOS      where the GPU is held to the CPU. Those named "small..." also hold the CPU to the
               formulas in CI, and run under memcheck.
CPU_SCENARIOS  what only the CPU back end takes: f32, two dtypes at once, and odd widths.
MEMCHECKED     the names of further scenarios for memcheck.
RACECHECKED    those for racecheck and synccheck, which are slow.
"""

from tests.twin.scenario import Scenario
from tests.twin.scenarios import (
    decode_attention,
    delta,
    ends,
    epilogues,
    gemms,
    layers,
    mixtures,
    prefill_attention,
    sampling,
)

_FILES = (
    layers,
    decode_attention,
    prefill_attention,
    epilogues,
    delta,
    mixtures,
    gemms,
    ends,
    sampling,
)


def _gathered(table: str) -> dict[str, Scenario]:
    pairs = [pair for file in _FILES for pair in getattr(file, table, {}).items()]
    assert len(dict(pairs)) == len(pairs), "two scenarios have one name"
    return dict(pairs)


SCENARIOS, CPU_SCENARIOS = _gathered("SCENARIOS"), _gathered("CPU_SCENARIOS")
SUBJECTS = {name: file.__name__.split(".")[-1] for file in _FILES for name in file.SCENARIOS}
SMALL = [name for name in SCENARIOS if name.startswith("small")]
MEMCHECKED = SMALL + [name for file in _FILES for name in getattr(file, "MEMCHECKED", ())]
RACECHECKED = [name for file in _FILES for name in getattr(file, "RACECHECKED", ())]
