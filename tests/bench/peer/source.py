"""Fetches the peers' LoRA kernels, and makes them importable without the servers around them.

    python -m tests.bench.peer.source [FOLDER]

The files are used as released and stay out of the repository. What they import from the rest of
their projects is replaced by the stand-ins below.
"""

import dataclasses
import enum
import subprocess
import sys
import tempfile
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import Mock

FOLDER = Path(__file__).resolve().parents[3] / ".peer"
VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}

# The starts of paths. Without the packages' __init__.py, importing one file imports no others.
WANTED = (
    "vllm/lora/ops/triton_ops/kernel_utils.py",
    "vllm/lora/ops/triton_ops/lora_expand_op.py",
    "vllm/lora/ops/triton_ops/lora_kernel_metadata.py",
    "vllm/lora/ops/triton_ops/lora_shrink_op.py",
    "vllm/lora/ops/triton_ops/utils.py",
    "sglang/kernels/ops/lora/common/",
    "sglang/srt/lora/dense/",
    "sglang/srt/lora/workspace.py",
)

# Only Python files are taken, so any wheel will do, whatever this machine is.
ANY_WHEEL = (
    *("--no-deps", "--only-binary=:all:", "--python-version=3.12"),
    *("--platform=manylinux_2_28_x86_64", "--platform=manylinux_2_34_x86_64"),
)


def install(folder: Path) -> None:
    releases = [f"{name}=={version}" for name, version in VERSIONS.items()]
    record = folder / "releases"
    if record.exists() and record.read_text().split() == releases:
        return
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels]
        subprocess.run([*download, *ANY_WHEEL, *releases], check=True)
        for path in Path(wheels).iterdir():
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith(WANTED)])
    (folder / ".gitignore").write_text("*\n")
    record.write_text("\n".join(releases) + "\n")


def _stand_in(name: str, **members: Any) -> None:
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


def prepare_vllm(folder: Path, capability: tuple[int, int]) -> None:
    """With vLLM's default settings."""
    import torch
    import triton

    sys.path.insert(0, str(folder))
    _stand_in(
        "vllm.envs",
        VLLM_BATCH_INVARIANT=False,
        VLLM_LORA_DISABLE_PDL=False,
        VLLM_LORA_ENABLE_DUAL_STREAM=False,
        VLLM_TUNED_CONFIG_FOLDER=None,
    )
    number = capability[0] * 10 + capability[1]
    platform = types.SimpleNamespace(
        is_cuda=lambda: True,
        has_device_capability=lambda wanted: number >= wanted,
        is_device_capability=lambda wanted: number == wanted,
    )
    _stand_in("vllm.platforms", current_platform=platform)
    _stand_in("vllm.logger", init_logger=Mock())
    _stand_in("vllm.triton_utils", triton=triton, tl=triton.language)
    _stand_in("vllm.utils.math_utils", next_power_of_2=triton.next_power_of_2)
    _stand_in(
        "vllm.utils.torch_utils", direct_register_custom_op=Mock(), async_tensor_h2d=torch.tensor
    )


class Phase(enum.StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"


class _Struct:
    def __init_subclass__(cls, **options: bool) -> None:
        dataclasses.dataclass(**options)(cls)


def prepare_sglang(folder: Path, capability: tuple[int, int]) -> None:
    """With the table of plans that SGLang ships for this card."""
    sys.path.insert(0, str(folder))
    architecture = {9: "sm90"}.get(capability[0], "sm100" if capability[0] > 9 else "default")
    no_folder = types.SimpleNamespace(get=lambda: None)
    _stand_in("sglang.srt.environ", envs=Mock(SGLANG_LORA_DENSE_CONFIG_DIR=no_folder))
    _stand_in(
        "sglang.srt.lora.utils", Phase=Phase, architecture_for_capability=lambda _: architecture
    )
    _stand_in("sglang.kernels.jit.utils", is_arch_support_pdl=lambda: capability[0] >= 9)
    _stand_in("sglang.kernels.ops.lora.moe.virtual_experts", _align_block_size_jit=None)
    _stand_in("msgspec", Struct=_Struct)
    _stand_in("pydantic", BaseModel=object, ConfigDict=dict, Field=Mock(), model_validator=Mock())

    from sglang.kernels.ops.lora.common import routing
    from sglang.srt.lora.dense import plan

    # Rows are sorted by adapter once a step. Between its two Triton kernels for that, SGLang has
    # one in CUDA for middling batches; the one for large batches takes those too.
    routing._LARGE_ROUTE_MIN_PAIRS = routing._SMALL_ROUTE_MAX_PAIRS + 1
    plan._PlansFileModel.model_validate = lambda table: types.SimpleNamespace(
        rows=[_plan_row(plan, row) for row in table["rows"]]
    )


def _plan_row(plan: Any, fields: dict[str, Any]) -> Any:
    """What pydantic would make of one row of the table."""
    enums: dict[str, Callable[[str], Any]] = {
        "a_family": plan.AFamily,
        "b_family": plan.BFamily,
        "overlap": plan.Overlap,
    }
    spec = dict(fields.get("spec", {}))
    spec |= {key: convert(spec[key]) for key, convert in enums.items() if key in spec}
    row = plan._PlanRowModel()
    vars(row).update(fields, spec=types.SimpleNamespace(model_dump=spec.copy))
    row.phase = row.phase and Phase(row.phase)
    return row


if __name__ == "__main__":
    install(Path(sys.argv[1]) if len(sys.argv) > 1 else FOLDER)
