"""What is compared with transformers and PEFT, and where the expected values are kept."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tests.oracle.tiny import PROJECTIONS, Lora, Tiny

EXPECTED = Path(__file__).parent / "expected"
BASE = "base"

NEW_TOKENS = 20  # Enough for every continuation to cross the edge of a 16-token page.
TOP_TOKENS = 3
F32_TOLERANCE = 1e-3
# In 16 bits, the root mean square error against f32 may be this many times that of PEFT.
ERROR_RATIO = 2

# Models take turns at these: lengths on either side of 16-token pages and 32-token chunks.
PROMPT_LENGTHS = ((1, 16, 33, 63, 257), (2, 15, 32, 65, 191), (5, 17, 31, 64, 129))

# Every family has these three. They are alike in size, so a pool can hold any one but not all.
COMMON_ADAPTERS = {
    "r5": Lora(rank=5, alpha=7.5),
    "r8-rslora": Lora(rank=8, alpha=32, rslora=True, targets=PROJECTIONS[:5], dtype="BF16"),
    "r17-part": Lora(rank=17, targets=("v_proj", "up_proj", "down_proj"), layers=(1,), strength=1),
}
_FURTHER_ADAPTERS = {
    "llama3": {
        "r1": Lora(rank=1),
        "r16": Lora(rank=16, alpha=32, dtype="F16"),
        "r64": Lora(rank=64, layers=(0, 2)),
    },
    "llama-biased": {"r512": Lora(rank=512, alpha=256)},
    "qwen3": {"r16-qk": Lora(rank=16, targets=("q_proj", "k_proj"))},
}

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_ADAPTERS = {
    name: Path(__file__).parents[2] / "docs/demo/adapters" / name
    for name in ("sql", "json", "pirate")
}


def plain_loras(family: str) -> dict[str, Lora]:
    return COMMON_ADAPTERS | _FURTHER_ADAPTERS.get(family, {})


def plain_adapters(tiny: Tiny, family: str) -> dict[str, Path]:
    return {name: tiny.adapter(name, family, lora) for name, lora in plain_loras(family).items()}


def checksum(folders: Iterable[Path]) -> str:
    """Ties expected values to the files that they were computed from."""
    digest = hashlib.sha256()
    for folder in folders:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def read_unchecked(name: str) -> dict[str, Any]:
    return json.loads((EXPECTED / f"{name}.json").read_text())


def read_expected(name: str, folders: Iterable[Path]) -> dict[str, Any]:
    """The expected values of each model. reference.py describes their fields."""
    expected = read_unchecked(name)
    assert expected["checksum"] == checksum(folders), f"{name}'s inputs changed: run `make oracle`"
    return expected["models"]
