"""Adapters as Tinker saves them, each beside the same one as PEFT would. Needs only numpy.

The pairs follow the converter in Tinker's cookbook, build_lora_adapter, at its version 0.8.1.
"""

from pathlib import Path

import numpy as np

from tests.oracle.families import CHECKPOINTS
from tests.oracle.tensors import Tensors, seeded, write_json, write_tensors
from tests.oracle.tiny import PROJECTIONS, Lora, Tiny, adapter_tensors

RANK = 4
_PREFIX = "base_model.model."
# Tinker's name for each projection of the experts, and the factor that they share.
_EXPERTS = {"gate_proj": ("w1", "A"), "up_proj": ("w3", "A"), "down_proj": ("w2", "B")}


def _write(folder: Path, tensors: Tensors, targets: str | list[str]) -> Path:
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 16, "target_modules": targets}
    write_json(folder / "adapter_config.json", config)
    write_tensors(folder / "adapter_model.safetensors", tensors, "F32")
    return folder


def tinker_and_peft(
    tiny: Tiny, family: str, targets: tuple[str, ...] = PROJECTIONS
) -> tuple[Path, Path]:
    """Both adapt the head too, as Tinker does by default."""
    described = CHECKPOINTS[family]
    peft = adapter_tensors(family, "tinker", Lora(rank=RANK, targets=targets))
    tinker = {name: values for name, values in peft.items() if ".experts." not in name}
    for first in [name for name in peft if ".experts.0." in name]:
        projection, factor = first.split(".")[-3:-1]
        own_name, shared = _EXPERTS[projection]
        names = [first.replace("experts.0", f"experts.{i}") for i in range(described.experts)]
        if factor.endswith(shared):
            peft |= dict.fromkeys(names, peft[first])
            names = [first]
        tinker[first.replace(f"0.{projection}", own_name)] = np.stack([peft[n] for n in names])
    hidden, vocabulary = described.config["hidden_size"], described.config["vocab_size"]
    for factor, shape in (("A", (RANK, hidden)), ("B", (vocabulary, RANK))):
        values = seeded(f"tinker/head/{factor}", shape, 0.08)
        peft[f"{_PREFIX}lm_head.lora_{factor}.weight"] = values
        tinker[f"{_PREFIX}model.unembed_tokens.lora_{factor}.weight"] = values
    stem = f"{family}-{'-'.join(targets)}"
    return (
        _write(tiny.model(family).with_name(f"tinker-{stem}"), tinker, "all-linear"),
        _write(tiny.model(family).with_name(f"converted-{stem}"), peft, [*targets, "lm_head"]),
    )
