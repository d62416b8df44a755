"""Converts the demo's model, and adapters for it, to llama.cpp's GGUF files with 16-bit weights."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray
from tokenizers.decoders import ByteLevel

Weights = NDArray[np.float32]

WEIGHT_TYPES = {"f16": gguf.GGMLQuantizationType.F16, "bf16": gguf.GGMLQuantizationType.BF16}


def _read_bf16(path: Path) -> dict[str, Weights]:
    tensors = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} in {path} is {tensor['dtype']}, not BF16")
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        tensors[name] = bits.view(np.float32).reshape(tensor["shape"])
    return tensors


class Converter:
    def __init__(self, model: Path, weight_type: str) -> None:
        self.model = model
        self.type = WEIGHT_TYPES[weight_type]
        self.config = json.loads((model / "config.json").read_text())
        self.head_width = self.config["hidden_size"] // self.config["num_attention_heads"]
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.config["num_hidden_layers"])
        self.names = {source: target for source, (_, target) in names.mapping.items()}

    def _pair_rows(self, module: str, weights: Weights) -> Weights:
        """llama.cpp rotates a head's neighbouring elements, and transformers its two halves."""
        if not module.endswith(("q_proj", "k_proj")):
            return weights
        halves = weights.reshape(-1, 2, self.head_width // 2, weights.shape[1])
        return halves.swapaxes(1, 2).reshape(weights.shape)

    def _finish(self, writer: Any, tensors: dict[str, Weights]) -> None:
        for name, weights in tensors.items():
            kind = self.type if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _add_shapes(self, writer: Any) -> None:
        config = self.config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_rope_dimension_count(self.head_width)

    def _add_tokenizer(self, writer: Any) -> None:
        """Parts of characters get no text, since llama-server fails an answer that isn't UTF-8."""
        tokenizer = json.loads((self.model / "tokenizer.json").read_text())
        ids = tokenizer["model"]["vocab"]
        tokens = sorted(ids, key=ids.get)
        types = [
            gguf.TokenType.UNUSED
            if "\ufffd" in ByteLevel().decode([text])
            else gguf.TokenType.NORMAL
            for text in tokens
        ]
        for token in tokenizer["added_tokens"]:
            types[token["id"]] = gguf.TokenType.CONTROL
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_token_merges(tokenizer["model"]["merges"])
        writer.add_bos_token_id(self.config["bos_token_id"])
        writer.add_eos_token_id(self.config["eos_token_id"])

    def write_model(self, path: Path) -> Path:
        writer = gguf.GGUFWriter(path, "llama")
        self._add_shapes(writer)
        self._add_tokenizer(writer)
        tensors = {}
        for name, weights in _read_bf16(self.model / "model.safetensors").items():
            module = name.removesuffix(".weight")
            tensors[f"{self.names[module]}.weight"] = self._pair_rows(module, weights)
        self._finish(writer, tensors)
        return path

    def write_adapter(self, folder: Path, path: Path) -> Path:
        config = json.loads((folder / "adapter_config.json").read_text())
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, config["lora_alpha"])
        tensors = {}
        for name, weights in _read_bf16(folder / "adapter_model.safetensors").items():
            module, factor, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
            paired = self._pair_rows(module, weights) if factor == "lora_B" else weights
            tensors[f"{self.names[module]}.weight.{factor.lower()}"] = paired
        self._finish(writer, tensors)
        return path
