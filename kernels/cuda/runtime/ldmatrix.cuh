/* ldmatrix.cuh - operands for mma from shared memory. */
#pragma once

#include "kernels/cuda/runtime/warp.cuh"

/* Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8. */
template <bool TRANSPOSED> DEVICE_INLINE uint4 load_matrices(const void *row)
{
    uint4 out;
#define LDMATRIX(kind)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)                       \
                 : "r"(shared_address(row)))
    if constexpr (TRANSPOSED)
        LDMATRIX(".trans");
    else
        LDMATRIX("");
#undef LDMATRIX
    return out;
}
