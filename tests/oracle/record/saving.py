"""Has PEFT build and save the adapters of features.py, with seeded values in place of training."""

import shutil
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from tests.oracle.features import ADDED_END, ADDED_TEMPLATE, ADDED_TOKENS, Feature
from tests.oracle.record.reference import load_base
from tests.oracle.tensors import seeded


def trained(seed: str, name: str, weight: torch.Tensor) -> torch.Tensor:
    """A value far enough from the initial one that ignoring it would show even in 16 bits."""

    def noise(deviation: float, mean: float = 0.0) -> torch.Tensor:
        return torch.from_numpy(seeded(f"{seed}/{name}", tuple(weight.shape), deviation, mean))

    columns = weight.shape[-1]
    if "lora_magnitude_vector" in name or "norm." in name:
        return weight * noise(0.25, 1)
    if name.endswith("bias"):
        return weight + noise(0.2)
    if "lora_B" in name or "lora_embedding_B" in name:
        return noise(0.3 / columns**0.5)
    if "lora_embedding_A" in name:
        return noise(0.25)
    if "lora_A" in name:
        return noise(columns**-0.5)
    return 0.7 * weight + noise(1.5 / columns**0.5)  # Rows of the embeddings or the head.


def _save_tokenizer(base: Path, folder: Path) -> None:
    # Not AutoTokenizer, which for Qwen2 would rebuild the file and add a token of its own.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.add_tokens(ADDED_TOKENS[:3], special_tokens=True)
    tokenizer.add_tokens(ADDED_TOKENS[3:])
    tokenizer.eos_token = ADDED_END
    tokenizer.chat_template = ADDED_TEMPLATE
    tokenizer.save_pretrained(folder)


def sort_sets(config: Any) -> None:
    """PEFT writes sets in an order that changes from run to run."""
    for key, value in vars(config).items():
        if isinstance(value, set):
            setattr(config, key, sorted(value))


def save_feature(feature: Feature, base: Path, folder: Path) -> None:
    # A bf16 base halves the saved embeddings. But PEFT then widens its factors one by one, which
    # parts those that ensure_weight_tying had joined.
    base_dtype = torch.bfloat16 if feature.saves_embeddings else torch.float32
    # PEFT records the base's path, so load it by a relative one.
    with chdir(base.parent):
        model = load_base(base.name, base_dtype, feature.vocabulary)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **feature.lora_config))
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.data.copy_(trained(folder.name, name, weight.data))
            if "lora_" in name:
                weight.data = weight.data.to(getattr(torch, feature.dtype))
        sort_sets(model.peft_config["default"])
        model.save_pretrained(
            folder,
            safe_serialization=not feature.pickled,
            save_embedding_layers=feature.saves_embeddings,
        )
    (folder / "README.md").unlink()  # An empty model card.
    if feature.adds_tokens:
        _save_tokenizer(base, folder)


def save_merged(base: Path, adapter: Path) -> Path:
    """Has PEFT merge an adapter into plain linear layers that have a checkpoint's names.

    That is how transformers 4 held a router and experts. PEFT has no DoRA for transformers 5's.
    """
    weights = {key: value.float() for key, value in load_file(base / "model.safetensors").items()}
    layers = torch.nn.ModuleDict()
    for name, weight in weights.items():
        if ".layers." in name and weight.ndim == 2:
            *steps, last, _ = name.split(".")
            holder: Any = layers
            for step in steps:
                holder.update({} if step in holder else {step: torch.nn.ModuleDict()})
                holder = holder[step]
            holder[last] = torch.nn.Linear(*reversed(weight.shape), bias=False)
            holder[last].weight.data = weight
    merged = PeftModel.from_pretrained(layers, adapter).merge_and_unload()
    folder = shutil.copytree(base, adapter.with_name(f"{adapter.name}-merged"))
    save_file(weights | merged.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return folder


def saved_shapes(config_folder: Path, base: Path) -> dict[str, list[int]]:
    """The tensors that PEFT would save for a configuration."""
    config = PeftConfig.from_pretrained(config_folder)
    model = get_peft_model(load_base(base, torch.float32), config)
    return {name: list(tensor.shape) for name, tensor in get_peft_model_state_dict(model).items()}
