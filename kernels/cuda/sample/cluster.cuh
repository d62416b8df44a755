/* cluster.cuh - the threads that sample one output: a cluster of blocks, or else a single block.
 *
 * A cluster spans the grid along x. Its threads all take the same path, and all get the same result
 * from a reduction.
 */
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/runtime/warp.cuh"

constexpr uint32_t SAMPLE_THREADS = 1024; /* of a block */

DEVICE_INLINE uint32_t cluster_threads()
{
    return gridDim.x * SAMPLE_THREADS;
}

DEVICE_INLINE uint32_t cluster_thread()
{
    return blockIdx.x * SAMPLE_THREADS + threadIdx.x;
}

/* It orders global memory too. */
DEVICE_INLINE void await_cluster()
{
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1)
        return cooperative_groups::cluster_group::sync();
#endif
    __syncthreads();
}

/* What that block has at the same place of its shared memory. */
template <typename Value> DEVICE_INLINE Value in_block(Value &own, [[maybe_unused]] uint32_t block)
{
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1)
        return *cooperative_groups::cluster_group::map_shared_rank(&own, block);
#endif
    return own;
}

/* Combines all blocks' values of a shared variable, which is then free again. */
template <typename Value, typename Combine>
DEVICE_INLINE Value combine_blocks(Value &own, Combine combine)
{
    await_cluster();
    Value all = in_block(own, 0);
#pragma unroll 4
    for (uint32_t block = 1; block < gridDim.x; block++)
        all = combine(all, in_block(own, block));
    await_cluster();
    return all;
}

template <typename Value, typename Combine>
DEVICE_INLINE Value cluster_reduce(Value value, Combine combine)
{
    using reduce = cub::BlockReduce<Value, SAMPLE_THREADS>;
    __shared__ typename reduce::TempStorage storage;
    __shared__ Value result;
    value = reduce(storage).Reduce(value, combine);
    if (threadIdx.x == 0)
        result = value;
    return combine_blocks(result, combine);
}

DEVICE_INLINE float cluster_sum(float value)
{
    return cluster_reduce(value, [](float a, float b) { return a + b; });
}
