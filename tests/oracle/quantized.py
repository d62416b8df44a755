"""The quantized tiny checkpoints and their adapters. Needs only numpy.

The projections of each are kept in quantized/, as quantizers.py had the format's library pack them.
The rest is the seeded checkpoint's.
"""

import json
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.oracle.families import CHECKPOINTS
from tests.oracle.mixtures import all_targets
from tests.oracle.tensors import seeded, write_json, write_tensors
from tests.oracle.tiny import PROJECTIONS, Lora, Tiny, adapter_tensors, base_tensors, write_adapter

PACKED = Path(__file__).parent / "saved/quantized"


@dataclass(frozen=True)
class Scheme:
    """`config` is the quantization_config, or else `flag` is the value of --quantize."""

    config: dict[str, Any] | None = None
    flag: str | None = None
    family: str = "qwen2-quantized"
    skipped: tuple[str, ...] = ("gate",)
    reordered: tuple[str, ...] = ()  # These get an act-order of their own.


def _gptq(**settings: Any) -> dict[str, Any]:
    return {"quant_method": "gptq", "bits": 4, "group_size": 48, "sym": False} | settings


def _nf4(**settings: Any) -> dict[str, Any]:
    nf4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return nf4 | settings


def _compressed(kind: str, **weights: Any) -> dict[str, Any]:
    weights |= {"num_bits": 8, "type": kind, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    method = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
    return method | {"config_groups": groups}


# Groups of 48 and tiles of 48 leave a short one at the end of a row.
SCHEMES = {
    "gptq-act-order": Scheme(_gptq(desc_act=True)),
    "gptq-v2": Scheme(_gptq(group_size=-1, checkpoint_format="gptq_v2")),
    "gptq-zero-points": Scheme(_gptq(meta={"quantizer": ["gptqmodel:7.7.0"]})),
    "gptq-partial": Scheme(_gptq(desc_act=True), skipped=("k_proj",), reordered=("up_proj",)),
    "awq": Scheme({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "nf4-double": Scheme(_nf4(bnb_4bit_use_double_quant=True)),
    "nf4-partial": Scheme(_nf4(bnb_4bit_quant_storage="bfloat16"), skipped=("down_proj",)),
    "bnb-int8": Scheme({"quant_method": "bitsandbytes", "load_in_8bit": True}),
    "fp8-tiles": Scheme({"quant_method": "fp8", "weight_block_size": [24, 48]}),
    "fp8-tensor": Scheme({"quant_method": "fp8", "activation_scheme": "static"}),
    "fbgemm": Scheme({"quant_method": "fbgemm_fp8"}),
    "compressed-fp8": Scheme(_compressed("float", strategy="channel")),
    "compressed-int8": Scheme(_compressed("int", strategy="group", group_size=32)),
    "load-int8": Scheme(flag="int8", family="llama-biased"),
    "load-fp8": Scheme(flag="fp8", family="llama-biased"),
    "load-nf4": Scheme(flag="nf4", family="llama-biased"),
    "mixtral-gptq": Scheme(_gptq(desc_act=True), family="mixtral-quantized"),
    "mixtral-nf4": Scheme(_nf4(), family="mixtral-quantized", skipped=()),
    "mixtral-partial": Scheme(
        _gptq(desc_act=True), family="mixtral-quantized", skipped=("gate", "1.w2", "q_proj")
    ),
    "mixtral-load-int8": Scheme(flag="int8", family="mixtral"),
    "qwen3-moe-fp8": Scheme(
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
        family="qwen3-moe-quantized",
    ),
    "qwen3-moe-gptq": Scheme(_gptq(group_size=32), family="qwen3-moe-quantized"),
    "qwen3-moe-load-nf4": Scheme(flag="nf4", family="qwen3-moe-quantized"),
}


def quantized_paths(scheme: Scheme) -> list[str]:
    family = CHECKPOINTS[scheme.family]
    return [
        f"model.layers.{layer}.{projection}"
        for layer in range(family.layers)
        for projection in family.projections
        if not projection.endswith(scheme.skipped)
    ]


def _tensor_names(file: Path) -> list[str]:
    data = file.read_bytes()
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    return [name for name in header if name != "__metadata__"]


def quantized_model(tiny: Tiny, name: str) -> Path:
    scheme = SCHEMES[name]
    plain = tiny.model(scheme.family)
    folder = plain.with_name(f"quantized-{name}")
    if not scheme.config:
        return plain
    if folder.exists():
        return folder
    family = CHECKPOINTS[scheme.family]
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    write_json(folder / "config.json", family.config | {"quantization_config": scheme.config})
    rest = base_tensors(scheme.family)
    for path in quantized_paths(scheme):
        del rest[f"{path}.weight"]
    write_tensors(folder / "rest.safetensors", rest, family.dtype)
    shutil.copy(PACKED / f"{name}.safetensors", folder / "packed.safetensors")
    files = sorted(folder.glob("*.safetensors"))
    weight_map = {tensor: file.name for file in files for tensor in _tensor_names(file)}
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    return folder


def dora_adapter(tiny: Tiny, family: str) -> Path:
    """PEFT has no DoRA for a mixture's experts, so there it is on attention only."""
    folder = tiny.model(family).with_name(f"dora-{family}")
    targets = PROJECTIONS[:4] if CHECKPOINTS[family].experts else PROJECTIONS
    lora = Lora(rank=4, targets=targets, strength=1)
    write_adapter(folder, family, "dora", lora)
    tensors = adapter_tensors(family, "dora", lora)
    for name in [name for name in tensors if name.endswith("lora_B.weight")]:
        magnitude = name.replace("lora_B.weight", "lora_magnitude_vector")
        tensors[magnitude] = seeded(magnitude, tensors[name].shape[:1], 0.2, 1)
    write_tensors(folder / "adapter_model.safetensors", tensors, "F32")
    config = json.loads((folder / "adapter_config.json").read_text())
    write_json(folder / "adapter_config.json", config | {"use_dora": True})
    return folder


def quantized_adapters(tiny: Tiny, name: str) -> dict[str, Path]:
    family = SCHEMES[name].family
    targets = all_targets(family) if CHECKPOINTS[family].experts else PROJECTIONS
    plain = tiny.adapter("plain", family, Lora(rank=5, targets=targets, strength=0.6))
    return {"plain": plain, "dora": dora_adapter(tiny, family)}
