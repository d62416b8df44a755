"""The tiny mixtures' adapters, and their checkpoints with fused experts. Needs only numpy.

No rank equals the number of experts, so that taking one axis of a fused factor for the other shows.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from tests.oracle.families import CHECKPOINTS
from tests.oracle.tensors import Tensors, seeded, write_json, write_tensors
from tests.oracle.tinker import tinker_and_peft
from tests.oracle.tiny import PROJECTIONS, Lora, Tiny, adapter_tensors, base_tensors

MIXTURES = ("mixtral", "qwen3-moe")
MANY_EXPERTS = "qwen3-moe-128"
EXPERT = 3


def all_targets(family: str) -> tuple[str, ...]:
    return (*PROJECTIONS[:4], "gate", *sorted(CHECKPOINTS[family].expert_projections))


def saved_by_peft(family: str) -> Path:
    """PEFT turns all_targets into target_parameters."""
    return Path(__file__).parent / f"saved/{family}-adapter"


def fused_model(tiny: Tiny, family: str) -> Path:
    """The same weights, under the names and in the stacks that transformers has in memory."""
    described, tensors = CHECKPOINTS[family], base_tensors(family)
    for layer in range(described.layers):
        old, new = (f"model.layers.{layer}.{block}" for block in (described.expert_block, "mlp"))
        gate, up, down = (
            np.stack(
                [tensors.pop(f"{old}.experts.{i}.{name}.weight") for i in range(described.experts)]
            )
            for name in described.expert_projections
        )
        tensors[f"{new}.gate.weight"] = tensors.pop(f"{old}.gate.weight")
        tensors[f"{new}.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{new}.experts.down_proj"] = down
    folder = tiny.model(family).with_name(f"fused-{family}")
    shutil.copytree(tiny.model(family), folder, dirs_exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors, described.dtype)
    return folder


def _write(tiny: Tiny, family: str, name: str, tensors: Tensors, **config: Any) -> Path:
    folder = tiny.model(family).with_name(f"{family}-adapter-{name}")
    folder.mkdir(exist_ok=True)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "lora_alpha": 16} | config)
    write_tensors(folder / "adapter_model.safetensors", tensors, "F32")
    return folder


def _fused(tiny: Tiny, family: str, parameter: str, rank: int, only: int | None = None) -> Path:
    described, tensors = CHECKPOINTS[family], {}
    experts, hidden, inner = described.experts, described.config["hidden_size"], described.inner
    outputs, inputs = (hidden, inner) if parameter == "down_proj" else (2 * inner, hidden)
    for layer in range(described.layers):
        path = f"base_model.model.model.layers.{layer}.mlp.experts"
        b = seeded(f"{path}/{parameter}/B", (outputs, rank, experts), rank**0.5 / 16)
        if only is not None:
            b[:, :, [expert != only for expert in range(experts)]] = 0
        tensors[f"{path}.lora_A.weight"] = seeded(path, (experts * rank, inputs), inputs**-0.5)
        tensors[f"{path}.lora_B.weight"] = b.reshape(outputs, -1)
    targets = {"target_modules": [], "target_parameters": [f"mlp.experts.{parameter}"]}
    return _write(tiny, family, parameter, tensors, r=rank, **targets)


def one_expert(tiny: Tiny, family: str, padded: bool = False) -> Path:
    """PEFT loads factors for all experts or for none, so it gets this one padded with zeros."""
    names = sorted(CHECKPOINTS[family].expert_projections)
    tensors = adapter_tensors(family, "one", Lora(rank=3, targets=tuple(names), strength=1.5))
    own = {name: values for name, values in tensors.items() if f".experts.{EXPERT}." in name}
    if padded:
        tensors = {name: values * (name in own) for name, values in tensors.items()}
        return _write(tiny, family, "padded", tensors, r=3, target_modules=names)
    targets = [f"experts.{EXPERT}.{name}" for name in names]
    return _write(tiny, family, "one", own, r=3, target_modules=targets)


def _dora(tiny: Tiny, family: str) -> Path:
    targets = all_targets(family)
    tensors = adapter_tensors(family, "dora", Lora(rank=4, targets=targets))
    for name in [name for name in tensors if name.endswith("lora_B.weight")]:
        magnitude = name.replace("lora_B.weight", "lora_magnitude_vector")
        tensors[magnitude] = seeded(magnitude, tensors[name].shape[:1], 0.2, 1)
    return _write(tiny, family, "dora", tensors, r=4, target_modules=targets, use_dora=True)


def mixture_adapters(tiny: Tiny, family: str) -> dict[str, Path]:
    if family == MANY_EXPERTS:
        return {"per-expert": tiny.adapter("all", family, Lora(targets=all_targets(family)))}
    adapters = {
        "per-expert": tiny.adapter("all", family, Lora(rank=17, targets=all_targets(family))),
        "router": tiny.adapter("router", family, Lora(rank=2, targets=("gate",), strength=3)),
        "one-expert": one_expert(tiny, family),
        "fused": saved_by_peft(family),
        "fused-down": _fused(tiny, family, "down_proj", 4),
        "fused-one-expert": _fused(tiny, family, "gate_up_proj", 3, only=EXPERT),
        "dora": _dora(tiny, family),
    }
    if family == "qwen3-moe":
        adapters["tinker"] = tinker_and_peft(tiny, family)[0]
    return adapters
