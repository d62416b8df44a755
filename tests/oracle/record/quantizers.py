"""Has each format's own library pack the tiny checkpoints of quantized.py, and unpack them again.

python -m tests.oracle.record.quantizers FOLDER

It writes the packed projections to quantized/, and a dequantized f32 checkpoint for each scheme
into FOLDER. It is a process of its own since PEFT changes its ways when it finds these libraries.
"""

import shutil
import sys
import types
from importlib import import_module
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from safetensors.torch import load_file, save_file

from tests.oracle.quantized import PACKED, SCHEMES, Scheme, quantized_paths
from tests.oracle.tiny import Tiny

# A projection's tensors by the ends of their names, and the weights that they stand for.
Packed = tuple[dict[str, torch.Tensor], torch.Tensor]


def _import_alone(name: str) -> Any:
    """Skips the packages' own start-up, which needs an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        folder = next(Path(root, package) for root in sys.path if Path(root, package).is_dir())
        for inner in ("", "utils", "modules", "modules.linear"):
            module = types.ModuleType(f"{package}.{inner}".rstrip("."))
            module.__path__ = [str(folder.joinpath(*inner.split(".")))]
            sys.modules[module.__name__] = module
    return import_module(name)


def _on_a_grid(
    weight: torch.Tensor, groups: torch.Tensor, reach_zero: bool = False
) -> tuple[Any, Any, Any]:
    """A linear layer rounded to 4 bits, with its scales and zeros as [outputs, groups]."""
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    lowest = torch.stack([part.amin(1) for part in parts], 1)
    highest = torch.stack([part.amax(1) for part in parts], 1)
    scales = ((highest - lowest) / 15).half().float()
    zeros = (-lowest / scales).round() + torch.randint(-2, 3, scales.shape)
    if reach_zero:
        zeros[torch.rand(zeros.shape) < 0.05] = 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def _as_gptqmodel(layer: Any, weight: torch.Tensor, groups: torch.Tensor) -> Packed:
    """GPTQModel packs zeros as they are, and lowers whole words to save the first format.

    AutoGPTQ lowers each zero before it packs them, and cannot store a 0. So it gets higher ones.
    """
    linear, scales, zeros = _on_a_grid(weight, groups, reach_zero=True)
    layer.pack(linear, scales, zeros + 1, groups.int())
    lowered = layer.qzeros - 0x11111111
    layer.pack(linear, scales, zeros, groups.int())
    tensors = dict(layer.state_dict()) | {"scales": layer.scales.half(), "qzeros": lowered}
    return tensors, linear.weight.data


def _gptq(weight: torch.Tensor, config: dict[str, Any], seed: int) -> Packed:
    rows, columns = weight.shape
    library = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = library.QuantLinear(4, config["group_size"], columns, rows, False)
    groups = layer.g_idx.long()
    if config.get("desc_act"):
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    if "meta" in config:
        return _as_gptqmodel(layer, weight, groups)
    layer.pack(*_on_a_grid(weight, groups), groups.int())
    layer.autogptq_cuda_available = False
    tensors = dict(layer.state_dict()) | {"scales": layer.scales.half()}
    if config.get("checkpoint_format") == "gptq_v2":
        tensors["qzeros"] = tensors["qzeros"] + 0x11111111
    return tensors, layer(torch.eye(columns)).T


def _awq(weight: torch.Tensor, config: dict[str, Any], _: int) -> Packed:
    library, size = _import_alone("awq.modules.linear.gemm"), config["group_size"]
    linear, scales, zeros = _on_a_grid(weight, torch.arange(weight.shape[1]) // size)
    layer = library.WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
    unpacked = library.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
    return dict(layer.state_dict()), unpacked.T


def _bitsandbytes(weight: torch.Tensor, config: dict[str, Any], _: int) -> Packed:
    if config.get("load_in_8bit"):
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
        tensors = {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0).byte()}
        return tensors, bnb.int8_vectorwise_dequant(codes, scales)
    codes, state = bnb.quantize_4bit(
        weight,
        blocksize=64,
        quant_type="nf4",
        compress_statistics=config.get("bnb_4bit_use_double_quant", False),
        quant_storage=getattr(torch, config.get("bnb_4bit_quant_storage", "uint8")),
    )
    tensors = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    return tensors | {"weight": codes}, bnb.dequantize_4bit(codes, state)


def _bytes(weight: torch.Tensor, settings: dict[str, Any]) -> Packed:
    """compressed-tensors does the arithmetic for every format of scaled bytes."""
    arguments = QuantizationArgs(**{"num_bits": 8, "type": "float"} | settings)
    tile = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[settings["strategy"]]
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], tuple(tile), ceil_mode=True)[0]
    scales = largest / (448 if arguments.type == "float" else 127)
    codes = quantize(weight, scales, None, arguments, dtype=arguments.pytorch_dtype())
    unpacked = dequantize(codes, scales, args=arguments, dtype=torch.float32)
    return {"weight": codes, "weight_scale": scales}, unpacked


def _fp8(weight: torch.Tensor, config: dict[str, Any], _: int) -> Packed:
    if tile := config.get("weight_block_size"):
        tensors, unpacked = _bytes(weight, {"strategy": "block", "block_structure": tile})
        return {"weight_scale_inv": tensors.pop("weight_scale")} | tensors, unpacked
    tensors, unpacked = _bytes(weight, {"strategy": "tensor"})
    scalars = {"weight_scale": tensors["weight_scale"].squeeze(), "input_scale": torch.tensor(0.5)}
    return tensors | scalars, unpacked


METHODS = {
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "fbgemm_fp8": lambda weight, *_: _bytes(weight, {"strategy": "channel"}),
    "compressed-tensors": lambda weight, config, _: _bytes(
        weight, config["config_groups"]["group_0"]["weights"]
    ),
}


def _at_load(weight: torch.Tensor, flag: str | None) -> torch.Tensor:
    if flag != "nf4":
        kind = "int" if flag == "int8" else "float"
        return _bytes(weight, {"strategy": "channel", "type": kind})[1]
    # lorad's blocks end with the row, which padding makes bitsandbytes' do too.
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 64))
    return _bitsandbytes(padded, {}, 0)[1][:, : weight.shape[1]]


def write_scheme(tiny: Tiny, name: str, scheme: Scheme, folder: Path) -> None:
    torch.manual_seed(0)
    shutil.copytree(tiny.model(scheme.family), folder)
    file = folder / "model.safetensors"
    weights = {key: tensor.float() for key, tensor in load_file(file).items()}
    packed: dict[str, torch.Tensor] = {}
    for path in quantized_paths(scheme):
        weight = weights[f"{path}.weight"]
        if scheme.config:
            # Act-order follows the input, so projections that share one share their order.
            seed = sum(path[:-1].encode()) + path.endswith("w2") if "experts" in path else 0
            seed += 1 + path.endswith(("o_proj", "down_proj"))
            seed += path.endswith(scheme.reordered)
            tensors, unpacked = METHODS[scheme.config["quant_method"]](weight, scheme.config, seed)
            packed |= {f"{path}.{key}": part.contiguous().clone() for key, part in tensors.items()}
        else:
            unpacked = _at_load(weight, scheme.flag)
        assert 0 < (unpacked - weight).norm() < 0.25 * weight.norm(), (name, path)
        weights[f"{path}.weight"] = unpacked.float().contiguous()
    save_file(weights, file, {"format": "pt"})
    if packed:
        save_file(packed, PACKED / f"{name}.safetensors")


@torch.no_grad()
def main() -> None:
    root = Path(sys.argv[1])
    shutil.rmtree(PACKED, ignore_errors=True)
    PACKED.mkdir()
    for name, scheme in SCHEMES.items():
        write_scheme(Tiny(root / "plain"), name, scheme, root / name)


if __name__ == "__main__":
    main()
