"""The card's arithmetic under sustained load, in operations a second, as JSON. It needs PyTorch."""

import json
import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

ROWS, COLUMNS, OUTPUTS = 8192, 4096, 28672
TOKENS, HEADS, HEAD_DIM = 32000, 32, 128


def sustained(operations: float, work: Callable[[], object]) -> float:
    """Over the second of two seconds, when the clocks have settled."""
    work()
    for _ in range(2):
        torch.cuda.synchronize()
        started_s, runs = time.perf_counter(), 0
        while time.perf_counter() < started_s + 1:
            for _ in range(10):
                work()
            torch.cuda.synchronize()
            runs += 10
    return operations * runs / (time.perf_counter() - started_s)


def main() -> None:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    x, weight, gemm = normal(ROWS, COLUMNS), normal(OUTPUTS, COLUMNS), 2 * ROWS * COLUMNS * OUTPUTS
    rates = {"bf16_flops": sustained(gemm, lambda: x @ weight.T)}
    if torch.cuda.get_device_capability() >= (8, 9):
        one = torch.ones((), device="cuda")
        operands = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).T, one, one
        rates["fp8_flops"] = sustained(
            gemm, lambda: torch._scaled_mm(*operands, out_dtype=torch.bfloat16)
        )
    heads = [normal(1, HEADS, TOKENS, HEAD_DIM) for _ in "qkv"]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        rates["attention_flops"] = sustained(
            2 * TOKENS**2 * HEADS * HEAD_DIM,
            lambda: torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True),
        )
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
