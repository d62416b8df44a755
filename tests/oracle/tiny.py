"""Seeded tiny checkpoints and plain adapters, written when first asked for.

Weights are scaled so that every part of the model counts: attention is far from uniform, and
norms and biases are far from one and zero.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tests.oracle.families import CHECKPOINTS, Family
from tests.oracle.tensors import Tensors, seeded, write_json, write_tensors
from tests.oracle.tokenizer import BEGIN, END, write_tokenizer

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Lora:
    """A plain adapter. `strength` is the size of its change to a projection's output."""

    rank: int = 8
    targets: tuple[str, ...] = PROJECTIONS
    layers: tuple[int, ...] | None = None
    alpha: float = 16
    rslora: bool = False
    dtype: str = "F32"
    strength: float = 0.4

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)


def base_tensors(name: str) -> Tensors:
    family = CHECKPOINTS[name]
    hidden, vocabulary = family.config["hidden_size"], family.config["vocab_size"]
    tensors: Tensors = {}

    def add(path: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> None:
        tensors[path] = seeded(f"{name}/{path}", shape, deviation, mean)

    add("model.embed_tokens.weight", (vocabulary, hidden), 2 / hidden**0.5)
    for layer in range(family.layers):
        prefix = f"model.layers.{layer}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            add(f"{prefix}.{norm}.weight", (hidden,), 0.25, 1)
        if family.config["model_type"] in ("qwen3", "qwen3_moe"):
            for norm in ("q_norm", "k_norm"):
                add(f"{prefix}.self_attn.{norm}.weight", (family.head_dim,), 0.25, 1.25)
        for projection, (outputs, inputs) in family.projections.items():
            gain = 1.25 if projection.endswith(("q_proj", "k_proj")) else 0.7
            gain = 2 if projection.endswith(".gate") else gain
            add(f"{prefix}.{projection}.weight", (outputs, inputs), gain / inputs**0.5)
            if family.has_bias(projection):
                add(f"{prefix}.{projection}.bias", (outputs,), 0.1 * gain)
    add("model.norm.weight", (hidden,), 0.25, 1)
    if family.config.get("tie_word_embeddings"):
        # With all signs alike a tied head favours its own input, and repeats one token for ever.
        tensors["model.norm.weight"][::2] *= -1
    else:
        add("lm_head.weight", (vocabulary, hidden), 2 / hidden**0.5)
    return tensors


def _write_weights(folder: Path, family: Family, tensors: Tensors) -> None:
    if family.shards == 1:
        write_tensors(folder / "model.safetensors", tensors, family.dtype)
        return
    files = [f"model-{i + 1:05}-of-{family.shards:05}.safetensors" for i in range(family.shards)]
    weight_map = {name: files[i % family.shards] for i, name in enumerate(tensors)}
    for file in files:
        part = {name: values for name, values in tensors.items() if weight_map[name] == file}
        write_tensors(folder / file, part, family.dtype)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def write_checkpoint(folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", CHECKPOINTS[name].config)
    write_json(folder / "generation_config.json", {"bos_token_id": BEGIN, "eos_token_id": END})
    write_tokenizer(folder)
    _write_weights(folder, CHECKPOINTS[name], base_tensors(name))


def adapter_tensors(family: str, seed: str, lora: Lora) -> Tensors:
    tensors: Tensors = {}
    for layer in lora.layers or range(CHECKPOINTS[family].layers):
        for projection, (outputs, inputs) in CHECKPOINTS[family].projections.items():
            if not projection.endswith(lora.targets):
                continue
            path = f"base_model.model.model.layers.{layer}.{projection}"
            for factor, shape, deviation in (
                ("A", (lora.rank, inputs), inputs**-0.5),
                ("B", (outputs, lora.rank), lora.strength / lora.scale / lora.rank**0.5),
            ):
                name = f"{path}.lora_{factor}.weight"
                tensors[name] = seeded(f"{family}/{seed}/{name}", shape, deviation)
    return tensors


def write_adapter(folder: Path, family: str, seed: str, lora: Lora) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "use_rslora": lora.rslora,
        "target_modules": lora.targets,
        "layers_to_transform": lora.layers,
    }
    write_json(folder / "adapter_config.json", config)
    tensors = adapter_tensors(family, seed, lora)
    write_tensors(folder / "adapter_model.safetensors", tensors, lora.dtype)


class Tiny:
    """The folders of one test run. Tests share them, so copy one before changing it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._adapters: dict[tuple[str, str, Lora], Path] = {}

    def model(self, family: str = "llama3") -> Path:
        folder = self._root / family
        if not folder.exists():
            write_checkpoint(folder, family)
        return folder

    def adapter(self, seed: str, family: str = "llama3", lora: Lora | None = None) -> Path:
        """Adapters with different seeds have different weights."""
        key = (family, seed, lora or Lora())
        if key not in self._adapters:
            self._adapters[key] = self._root / f"adapter-{len(self._adapters)}"
            write_adapter(self._adapters[key], *key)
        return self._adapters[key]

    def adapters(
        self, names: Iterable[str], family: str = "llama3", lora: Lora | None = None
    ) -> dict[str, Path]:
        """One adapter for each name, which is also its seed."""
        return {name: self.adapter(name, family, lora) for name in names}
