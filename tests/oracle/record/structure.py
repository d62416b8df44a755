"""Records the model that transformers builds from a config.json, without any weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def _window(config: Any, attention: Any) -> int:
    if config.model_type == "llama":
        return 0
    return getattr(attention, "sliding_window", config.sliding_window) or 0


def record_structure(file: Path) -> dict[str, Any]:
    """`shapes` holds the first layer's tensors only, since the layers are alike."""
    config = AutoConfig.from_pretrained(file)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    rotary = type(model.model.rotary_emb)(config)
    return {
        "shapes": {
            name: list(tensor.shape)
            for name, tensor in model.state_dict().items()
            if ".layers." not in name or ".layers.0." in name
        },
        "windows": [_window(config, layer.self_attn) for layer in model.model.layers],
        "tied": model.lm_head.weight is model.model.embed_tokens.weight,
        "epsilon": config.rms_norm_eps,
        "frequencies": [float(str(value)) for value in rotary.inv_freq.numpy()],
        "rope_scale": rotary.attention_scaling,
    }
