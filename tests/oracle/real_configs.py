"""Adapters made of a published adapter_config.json and seeded tensors.

The configurations are other people's, so they lie outside the repository and may be absent.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from tests.oracle.tensors import seeded, write_tensors
from tests.support.real_data import REAL_DATA

REAL_CONFIGS = REAL_DATA / "adapter-configs"


def real_configs() -> dict[str, Any]:
    files = sorted(REAL_CONFIGS.glob("*.json"))
    return {file.stem: json.loads(file.read_text()) for file in files}


def base_for(config: dict[str, Any]) -> str:
    return "llama-deep" if "layers.31." in str(config.get("target_modules")) else "qwen2-window"


def _tensor(name: str, shape: tuple[int, ...], scale: float) -> np.ndarray:
    if "lora_magnitude_vector" in name:
        return seeded(name, shape, 0.25, 1)
    if name.endswith("bias"):
        return seeded(name, shape, 0.2)
    is_b = "lora_B" in name or "lora_embedding_B" in name
    return seeded(name, shape, (0.7 / scale if is_b else 1) / shape[-1] ** 0.5)


def write_real_adapter(folder: Path, name: str, shapes: dict[str, list[int]]) -> Path:
    """`shapes` lists the tensors that PEFT saves for this configuration."""
    folder.mkdir(parents=True)
    copy = shutil.copyfile(REAL_CONFIGS / f"{name}.json", folder / "adapter_config.json")
    config = json.loads(copy.read_text())
    rank = config["r"]
    scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
    tensors = {key: _tensor(key, tuple(shape), scale) for key, shape in shapes.items()}
    write_tensors(folder / "adapter_model.safetensors", tensors, "BF16")
    return folder
