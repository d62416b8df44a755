"""Seeded quantized matrices, and their values by the formula of kernels/quant.h."""

import numpy as np

from tests.twin.sampling import random_bits, random_signed

KINDS = ("none", "int8", "nf4", "fp8", "int4", "mxfp4")  # as in enum quant_type

# From appendix E of the QLoRA paper.
NF4 = [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453]
NF4 += [-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0]
NF4 += [0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224]
NF4 += [0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0]


def code_values(kind: str) -> np.ndarray:
    codes = np.arange(256)
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    e4m3 = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 7)
    power = codes >> 1 & 3
    e2m1 = ((codes & 1) / 2 + (power > 0)) * 2.0 ** (np.maximum(power, 1) - 1)
    return {
        "int8": np.where(codes < 128, codes, codes - 256),
        "nf4": np.array(NF4),
        "fp8": np.where(codes < 128, e4m3, -e4m3),
        "int4": codes[:16],
        "mxfp4": np.where(codes < 8, e2m1, -e2m1)[:16],
    }[kind]


def nearest_e4m3(x: np.ndarray) -> np.ndarray:
    step = 2.0 ** (np.maximum(np.frexp(x)[1], -5) - 4)
    return np.round(x.astype(np.float64) / step) * step


def rounded_to_fp8(x: np.ndarray) -> np.ndarray:
    """Each row scaled so that its largest size is 448, rounded to E4M3, and scaled back. The
    scaling is in f32, since its last bit decides ties."""
    x, limit = x.astype(np.float32), np.float32(448)
    largest = abs(x).max(axis=-1, keepdims=True)
    return nearest_e4m3(x * (limit / largest)) * (largest / limit)


def unit_scale(kind: str, columns: int) -> float:
    """Keeps a GEMM's outputs about as large as its inputs."""
    spread = code_values(kind).std() * (2**0.5 if kind == "int4" else 1)
    return float(np.float32(1 / spread / columns**0.5))


def decoded(about: dict, order: np.ndarray | None) -> np.ndarray:
    """The matrix that tests/drivers/kernels/model.c makes from these settings."""
    kind, seed, rows, columns = KINDS[about["kind"]], about["seed"], about["rows"], about["columns"]
    values, each = code_values(kind), about["group"] or columns
    mask, groups = np.uint64(len(values) - 1), -(-columns // each)
    codes = random_bits(seed, np.arange(rows * columns)).reshape(rows, -1) & mask
    if kind == "fp8":
        codes -= codes & 0x7F == 0x7F  # E4M3's NaN
    group = np.arange(rows)[:, None] * groups + np.arange(columns) // each
    zeros = 1.0 + (random_bits(seed + 2000, group) & mask) if kind == "int4" else 0
    scales = about["scale"] * (1 + random_signed(seed + 1000, group) / 2)
    if kind == "mxfp4":  # a device keeps the exponent alone
        scales = 2.0 ** np.frexp(scales.astype(np.float32))[1] / 2
    stored = (values[codes] - zeros) * scales
    return stored if order is None else stored[:, np.argsort(order)]
