/* sm90.cuh - the instructions that only sm_90a has: bulk copies, their barriers, and wgmma. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/runtime/warp.cuh"

/* A barrier in shared memory that counts arrivals and copied bytes, phase after phase. */
struct mbarrier {
    uint64_t state;

    DEVICE_INLINE void start(uint32_t arrivals)
    {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals));
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE_INLINE void arrive()
    {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    DEVICE_INLINE void arrive_expecting(uint32_t bytes)
    {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* Until the phase with this number has ended. It must be the current one or the one before. */
    DEVICE_INLINE void await(uint32_t phase)
    {
        for (uint32_t ended = 0; !ended;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2;\n"
                         "selp.u32 %0, 1, 0, p; }"
                         : "=r"(ended)
                         : "r"(shared_address(this)), "r"(phase % 2)
                         : "memory");
    }
};

/* ---- Copies to shared memory by the copy engine. Each adds its bytes to a barrier. */

DEVICE_INLINE void tma_copy(void *to, const void *from, uint32_t bytes, mbarrier &done,
                            uint64_t policy)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
                 : "memory");
}

/* What lies outside the map's matrix arrives as zeros. */
DEVICE_INLINE void tma_load(void *to, const CUtensorMap &map, uint32_t row, uint32_t column,
                            mbarrier &done, uint64_t policy)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "l"(policy)
                 : "memory");
}

DEVICE_INLINE void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/* ---- Products by a group of four warps, from boxes of 64 columns with the 128-byte swizzle. */

DEVICE_INLINE uint64_t box_descriptor(const void *start)
{
    constexpr uint64_t SWIZZLE_128 = 1ULL << 62, EIGHT_ROWS_APART = 1024ULL / 16 << 32;
    return SWIZZLE_128 | EIGHT_ROWS_APART | 1 << 16 | (shared_address(start) & 0x3ffff) / 16;
}

DEVICE_INLINE void begin_group_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* c (64 x 32) += a b^T over 16 columns. Warp w has rows from 16w, and c[4j] to c[4j + 3] are as in
 * mma, for columns from 8j. */
template <typename T> DEVICE_INLINE void group_product(float (&c)[16], const void *a, const void *b)
{
#define WGMMA(types)                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." types                         \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"  \
                 " %16, %17, 1, 1, 1, 0, 0;"                                                 \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]),   \
                   "+f"(c[6]), "+f"(c[7]), "+f"(c[8]), "+f"(c[9]), "+f"(c[10]), "+f"(c[11]), \
                   "+f"(c[12]), "+f"(c[13]), "+f"(c[14]), "+f"(c[15])                        \
                 : "l"(box_descriptor(a)), "l"(box_descriptor(b)))
    if constexpr (is_bf16<T>)
        WGMMA("bf16.bf16");
    else
        WGMMA("f16.f16");
#undef WGMMA
}

template <int COUNT> DEVICE_INLINE void end_group_products(float (&sums)[COUNT][16])
{
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");

    /* Tells the compiler that the sums change here, and not where the products start. */
#pragma unroll
    for (int i = 0; i < 16 * COUNT; i++)
        asm volatile("" : "+f"(sums[i / 16][i % 16]));
}
