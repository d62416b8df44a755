"""Random adapters, applied by each peer's kernels as its server calls them, and by plain PyTorch.

Each pool has exactly as many slots as the batch has adapters, which is the peers' best case.
"""

from itertools import accumulate
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tests.bench.peer import source as peer_source
from tests.bench.peer.model import Batch, Gemm, random
from tests.bench.rig import RANK


class Adapters:
    """For each GEMM, A is [slot, projections x rank, inputs] and B is [slot, outputs, rank].

    The scale is 1, and a delta is about as large as the base's GEMM.
    """

    def __init__(self, gemms: list[Gemm], batch: Batch) -> None:
        self.batch = batch
        slots = torch.arange(batch.requests, dtype=torch.int32) % batch.adapters
        self.row_slots = slots.repeat_interleave(batch.rows_each)
        self.a, self.b = {}, {}
        for gemm in gemms:
            outputs, inputs = gemm.weight.shape
            self.a[gemm] = random(inputs**-0.5, batch.adapters, len(gemm.widths) * RANK, inputs)
            self.b[gemm] = random(RANK**-0.5, batch.adapters, outputs, RANK)

    def factors(self, gemm: Gemm) -> tuple[list[Tensor], list[Tensor]]:
        """A and B of each projection apart."""
        a, b = self.a[gemm].split(RANK, dim=1), self.b[gemm].split(gemm.widths, dim=1)
        return [part.contiguous() for part in a], [part.contiguous() for part in b]

    def error(self, gemm: Gemm, x: Tensor, result: Tensor) -> float:
        """The worst row's distance from plain PyTorch in any projection, over its delta."""
        errors = []
        factors = list(zip(*self.factors(gemm), strict=True))
        for slot in range(self.batch.adapters):
            rows = self.row_slots == slot
            inputs = x[rows].float()
            added = result[rows].float() - inputs @ gemm.weight.float().T
            for found, (a, b) in zip(added.split(gemm.widths, dim=1), factors, strict=True):
                delta = inputs @ a[slot].float().T @ b[slot].float().T
                errors.append((found - delta).norm(dim=1) / delta.norm(dim=1))
        return float(torch.cat(errors).max())


class Kernels(Protocol):
    def __init__(self, adapters: Adapters) -> None: ...

    def begin_step(self) -> None: ...

    def __call__(self, gemm: Gemm, x: Tensor) -> Tensor: ...


class Vllm:
    """Shrink and expand, after the base's GEMM."""

    def __init__(self, adapters: Adapters) -> None:
        from vllm.lora.ops.triton_ops import lora_expand_op, lora_shrink_op, utils
        from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta

        # These are keyed by address, and an earlier batch's addresses may be in use again.
        utils._LORA_A_PTR_DICT.clear()
        utils._LORA_B_PTR_DICT.clear()
        self.shrink, self.expand = lora_shrink_op._lora_shrink, lora_expand_op._lora_expand
        self.factors = {gemm: adapters.factors(gemm) for gemm in adapters.a}
        batch = adapters.batch
        routing = LoRAKernelMeta.make(batch.adapters, batch.rows, adapters.row_slots.device)
        routing.prepare_tensors(adapters.row_slots)
        self.routing = routing.meta_args(batch.rows, specialize_active_lora=True)

    def begin_step(self) -> None:
        """vLLM sorts the rows outside its graph."""

    def __call__(self, gemm: Gemm, x: Tensor) -> Tensor:
        a, b = self.factors[gemm]
        result = gemm(x)
        low = torch.empty(len(a), len(x), RANK, dtype=torch.float32)
        self.shrink(x, a, low, *self.routing, 1.0)
        self.expand(low, b, result, *self.routing, add_inputs=True)
        return result


class Sglang:
    """`--lora-backend triton_v2`: tuned plans, some with the shrink on a second stream."""

    def __init__(self, adapters: Adapters) -> None:
        from sglang.srt.lora.dense.plan import DenseLoraKind
        from sglang.srt.lora.dense.runner import DenseLoraRunner
        from sglang.srt.lora.workspace import LoraWorkspace

        batch, slots = adapters.batch, adapters.row_slots
        self.adapters, self.kind = adapters, DenseLoraKind.LINEAR
        self.runner = DenseLoraRunner(
            LoraWorkspace(), max_loras=batch.adapters, device=slots.device
        )
        self.runner.begin_batch(
            token_slots=slots,
            lora_ranks=torch.full((batch.adapters,), RANK, dtype=torch.int32),
            scalings=torch.ones(batch.adapters, dtype=torch.float32),
            num_tokens=batch.rows,
            phase=peer_source.Phase("prefill" if batch.rows_each > 1 else "decode"),
            graph_mode=True,
            is_prefill_graph=batch.rows_each > 1,
        )

    def begin_step(self) -> None:
        self.runner.reset_routes()

    def __call__(self, gemm: Gemm, x: Tensor) -> Tensor:
        offsets = (0, *accumulate(gemm.widths))
        plan = self.runner.plan_for(self.kind, RANK, x.shape[1], offsets[-1], num_tokens=len(x))
        a, b = self.adapters.a[gemm], self.adapters.b[gemm]
        return self.runner.apply(x, lambda: gemm(x), plan, a=a, b=b, offsets=offsets)


KERNELS: dict[str, type[Kernels]] = {
    f"SGLang {peer_source.VERSIONS['sglang']} (triton_v2)": Sglang,
    f"vLLM {peer_source.VERSIONS['vllm']}": Vllm,
}


def prepare(folder: Path, capability: tuple[int, int]) -> None:
    peer_source.prepare_sglang(folder, capability)
    peer_source.prepare_vllm(folder, capability)
