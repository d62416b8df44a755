/* sm90.cuh - Hopper's pipeline: TMA copies into a ring of stages in shared memory, and the barriers
 * through which a producer warp and the consumer warps take turns at each stage.
 */
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "kernels/cuda/runtime/warp.cuh"

/* One dimension of a tensor map, innermost first. The first one's stride is not used. */
struct tensor_dimension {
    uint64_t size;
    uint64_t stride_bytes;
    uint32_t box;
};

/* tensor_map.cu. A swizzled map has boxes of 128 bytes in its first dimension. */
CUtensorMap tensor_map(const void *data, uint32_t element_bytes, bool swizzled,
                       std::initializer_list<tensor_dimension> dimensions);

/* A barrier in shared memory that counts arrivals and copied bytes, phase after phase. */
struct mbarrier {
    uint64_t state;

    DEVICE_INLINE void start(uint32_t arrivals)
    {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals));
    }

    DEVICE_INLINE void arrive()
    {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* At the same barrier of this block of the cluster. */
    DEVICE_INLINE void arrive_in(uint32_t block)
    {
        asm volatile(
            "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
            "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
            "r"(block)
            : "memory");
    }

    DEVICE_INLINE void arrive_expecting(uint32_t bytes)
    {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* Once this thread's copy_or_clear calls so far have ended. */
    DEVICE_INLINE void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* As await(), but it only looks. */
    DEVICE_INLINE bool has_ended(uint32_t phase)
    {
        uint32_t ended;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(this)), "r"(phase % 2)
                     : "memory");
        return ended;
    }

    /* Until the phase with this number has ended. It must be the current one or the one before. */
    DEVICE_INLINE void await(uint32_t phase)
    {
        asm volatile("{ .reg .pred p;\n"
                     "again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
                     "@!p bra again; }" ::"r"(shared_address(this)),
                     "r"(phase % 2)
                     : "memory");
    }
};

/* Lets TMA and wgmma see what this thread has written to shared memory, new barriers included. */
DEVICE_INLINE void publish_shared_writes()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* It orders only the start of barriers, since a full release would wait for every store. */
DEVICE_INLINE void sync_cluster()
{
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
                 "barrier.cluster.wait;" ::
                     : "memory");
}

/* Named barriers, for some warps of a block. Number 0 is __syncthreads and 1 is sync_warps. */
DEVICE_INLINE void sync_at(uint32_t barrier, uint32_t threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE_INLINE void arrive_at(uint32_t barrier, uint32_t threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* The same as warp_id(), in a way that lets the compiler keep it in a uniform register. */
DEVICE_INLINE uint32_t uniform_warp_id()
{
    return __shfl_sync(ALL_LANES, warp_id(), 0);
}

/* True in one lane. A producer warp stays converged and issues its copies under this. Under a test
 * of the lane's id, the compiler puts each copy in a loop over the lanes, which takes 150 cycles.
 */
DEVICE_INLINE bool is_elected()
{
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

/* ---- The ring */

constexpr uint32_t MOST_STAGES = 8;

struct ring_barriers {
    mbarrier full[MOST_STAGES];
    mbarrier empty[MOST_STAGES];

    /* One thread calls it. A stage is empty after `releases` arrivals. */
    DEVICE_INLINE void start(uint32_t releases)
    {
        for (uint32_t i = 0; i < MOST_STAGES; i++) {
            full[i].start(1);
            empty[i].start(releases);
        }
        publish_shared_writes();
    }
};

/* A warp's place in a ring. The producer and every consumer pass through the same stages. */
struct ring_cursor {
    ring_barriers &barriers;
    char *memory;
    uint32_t stages;
    uint32_t stage_bytes;
    uint32_t slot = 0;
    uint32_t phase = 0;

    DEVICE_INLINE char *stage() const
    {
        return memory + slot * stage_bytes;
    }

    DEVICE_INLINE mbarrier &full() const
    {
        return barriers.full[slot];
    }

    /* The first time round, this waits for the phase before the first, which counts as ended. */
    DEVICE_INLINE char *await_empty() const
    {
        barriers.empty[slot].await(phase ^ 1);
        return stage();
    }

    DEVICE_INLINE const char *await_full() const
    {
        full().await(phase);
        return stage();
    }

    /* Returns the barrier at which a consumer releases the stage that it leaves. */
    DEVICE_INLINE mbarrier &advance()
    {
        mbarrier &empty = barriers.empty[slot];
        if (++slot == stages) {
            slot = 0;
            phase ^= 1;
        }
        return empty;
    }
};

/* ---- Copies to shared memory. Each adds its bytes to a barrier. */

DEVICE_INLINE void tma_copy(void *to, const void *from, uint32_t bytes, mbarrier &done,
                            uint64_t policy)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
                 : "memory");
}

/* The box at these coordinates, innermost first. What lies outside the tensor arrives as zeros. */
template <int RANK>
DEVICE_INLINE void tma_load(void *to, const CUtensorMap &map, const uint32_t (&at)[RANK],
                            mbarrier &done, uint64_t policy)
{
#define TMA_LOAD(rank, names, ...)                                                           \
    asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global"                      \
                 ".mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {" names           \
                 "}], [%2], %3;" ::"r"(shared_address(to)),                                  \
                 "l"(&map), "r"(shared_address(&done)), "l"(policy), "r"(at[0]), "r"(at[1]), \
                 ##__VA_ARGS__                                                               \
                 : "memory")
    if constexpr (RANK == 2)
        TMA_LOAD("2d", "%4, %5");
    else if constexpr (RANK == 3)
        TMA_LOAD("3d", "%4, %5, %6", "r"(at[2]));
    else if constexpr (RANK == 4)
        TMA_LOAD("4d", "%4, %5, %6, %7", "r"(at[2]), "r"(at[3]));
    else
        TMA_LOAD("5d", "%4, %5, %6, %7, %8", "r"(at[2]), "r"(at[3]), "r"(at[4]));
#undef TMA_LOAD
}

/* Multicasts a box to the same place, and the same barrier, in both blocks of a cluster. */
DEVICE_INLINE void tma_load_for_pair(void *to, const CUtensorMap &map, const uint32_t (&at)[2],
                                     mbarrier &done)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(shared_address(&done)), "r"(at[0]), "r"(at[1]), "h"(uint16_t(3))
                 : "memory");
}

DEVICE_INLINE void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
