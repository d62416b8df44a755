"""A model's sizes, and generated weights of those sizes."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ALL_PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
EXPERT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
ROUTER = "block_sparse_moe.gate"
ELEMENT_BYTES = 2
SCALE_BYTES = 4
Tensors = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shapes:
    layers: int
    head_elements: int
    projections: dict[str, tuple[int, int]]  # (outputs, inputs)
    kv_heads: int
    experts: int
    experts_per_token: int

    @classmethod
    def read(cls, path: Path) -> "Shapes":
        config = json.loads(path.read_text())
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        outputs = (hidden, keys, keys, hidden, inner, inner, hidden)
        inputs = (hidden,) * 6 + (inner,)
        projections = dict(zip(ALL_PROJECTIONS, zip(outputs, inputs, strict=True), strict=True))
        mixture = (config.get("num_local_experts", 0), config.get("num_experts_per_tok", 0))
        layers, kv_heads = config["num_hidden_layers"], config["num_key_value_heads"]
        return cls(layers, config["vocab_size"] * hidden, projections, kv_heads, *mixture)

    def modules(self, targets: tuple[str, ...], experts: int) -> Tensors:
        """Outputs and inputs by path, with that many of each layer's experts. In a mixture, the
        router goes with `gate`."""
        layer: Tensors = {}
        for target in targets:
            shape = self.projections[target]
            if target not in EXPERT_NAMES:
                layer[f"self_attn.{target}_proj"] = shape
            elif not self.experts:
                layer[f"mlp.{target}_proj"] = shape
            else:
                for expert in range(experts):
                    layer[f"block_sparse_moe.experts.{expert}.{EXPERT_NAMES[target]}"] = shape
                if target == "gate":
                    layer[ROUTER] = (self.experts, shape[1])
        return {
            f"model.layers.{index}.{path}": shape
            for index in range(self.layers)
            for path, shape in layer.items()
        }

    def weight_bytes(self, eight_bits: bool = False) -> int:
        """What one token reads: the projections and the head, but not the embedding table or the
        experts that it passes by. Eight bits have a scale for each row, and spare the router."""
        total = self.head_elements * ELEMENT_BYTES
        for path, (rows, columns) in self.modules(ALL_PROJECTIONS, self.experts_per_token).items():
            is_quantized = eight_bits and not path.endswith(ROUTER)
            total += rows * (columns + SCALE_BYTES if is_quantized else columns * ELEMENT_BYTES)
        return total

    @property
    def token_operations(self) -> int:
        """Of the layers' GEMMs."""
        modules = self.modules(ALL_PROJECTIONS, self.experts_per_token)
        return 2 * sum(map(math.prod, modules.values()))

    def attention_operations(self, tokens: int) -> int:
        return 2 * self.layers * self.projections["q"][0] * tokens**2

    def token_bytes(self, in_fp8: bool = False) -> int:
        """Of KV. In FP8 each head has a scale."""
        width = self.projections["k"][0]
        scale_bytes = self.kv_heads * ELEMENT_BYTES
        return self.layers * 2 * (width + scale_bytes if in_fp8 else width * ELEMENT_BYTES)

    def adapter_bytes(self, rank: int, targets: tuple[str, ...] = ALL_PROJECTIONS) -> int:
        """What one token reads of it: all, except in a mixture."""
        widths = sum(map(sum, self.modules(targets, self.experts_per_token).values()))
        return rank * widths * ELEMENT_BYTES

    def write_adapter(
        self,
        folder: Path,
        seed: int,
        rank: int,
        targets: tuple[str, ...] = ALL_PROJECTIONS,
        scale: int = 1,
        labels: int = 0,
    ) -> Path:
        tensors: Tensors = {}
        modules = self.modules(targets, self.experts)
        for path, (outputs, inputs) in modules.items():
            tensors[f"base_model.model.{path}.lora_A.weight"] = (rank, inputs)
            tensors[f"base_model.model.{path}.lora_B.weight"] = (outputs, rank)
        if labels:
            tensors["base_model.model.score.weight"] = (labels, self.projections["o"][0])
        folder.mkdir(parents=True)
        write_noise(folder / "adapter_model.safetensors", tensors, seed)
        names = sorted({path.rpartition(".")[2] for path in modules})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank}
        config |= {"task_type": "SEQ_CLS"} if labels else {}
        (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": names}))
        return folder

    def write_checkpoint(self, folder: Path) -> None:
        hidden = self.projections["o"][0]
        table = (self.head_elements // hidden, hidden)
        tensors: Tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table}
        tensors["model.norm.weight"] = (hidden,)
        for layer in range(self.layers):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                tensors[f"model.layers.{layer}.{norm}.weight"] = (hidden,)
        for path, shape in self.modules(ALL_PROJECTIONS, self.experts).items():
            tensors[f"{path}.weight"] = shape
        write_noise(folder / "model.safetensors", tensors, 0)


def write_noise(path: Path, tensors: Tensors, seed: int) -> None:
    """In bf16, with values of either sign between 1/128 and 1/64 that repeat every 64 MiB."""
    header, size_bytes = {}, 0
    for name, shape in tensors.items():
        end = size_bytes + math.prod(shape) * ELEMENT_BYTES
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (size_bytes, end)}
        size_bytes = end
    values = np.random.PCG64(seed).random_raw(min(size_bytes, 1 << 26) // 8).view(np.uint16)
    values &= 0x807F
    values |= 0x3C00

    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, size_bytes, values.nbytes):
            file.write(values[: (size_bytes - done) // ELEMENT_BYTES].data)
