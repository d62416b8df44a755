"""Has transformers and PEFT save a model and its adapters, to learn what they name each tensor."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.oracle.architectures import Shapes
from tests.oracle.record.reference import load_base, model_class
from tests.oracle.tensors import write_json


def _shapes(file: Path) -> Shapes:
    return {name: list(tensor.shape) for name, tensor in sorted(load_file(file).items())}


def saved_model(settings: dict[str, Any]) -> dict[str, Any]:
    """With the settings whose defaults a tiny model's answers would not show."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), settings)
        config = AutoConfig.from_pretrained(folder)
        model_class(config).from_config(config).save_pretrained(folder)
        text = config.get_text_config()
        return {
            "shapes": _shapes(Path(folder, "model.safetensors")),
            "epsilon": text.rms_norm_eps,
            "max_positions": text.max_position_embeddings,
        }


def saved_adapter(base: Path, settings: dict[str, Any]) -> dict[str, Any]:
    config = LoraConfig(task_type="CAUSAL_LM", lora_alpha=2 * settings["r"], **settings)
    with tempfile.TemporaryDirectory() as folder:
        model = get_peft_model(load_base(base, torch.float32), config)
        model.save_pretrained(folder, save_embedding_layers=False)
        saved = json.loads(Path(folder, "adapter_config.json").read_text())
        if isinstance(saved["target_modules"], list):
            saved["target_modules"].sort()  # It is a set.
        return {
            "config": {key: saved[key] for key in ("peft_type", "lora_alpha", *settings)},
            "shapes": _shapes(Path(folder, "adapter_model.safetensors")),
        }
