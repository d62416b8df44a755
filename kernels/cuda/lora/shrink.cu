/* shrink.cu - A x for the row blocks, in a kernel of its own whose cost follows the step's ranks.
 */
#include "kernels/cuda/lora/shrink.cuh"

template <typename T>
__global__ __launch_bounds__(32 * SHRINK_WARPS,
                             3) void shrink(const __grid_constant__ shrink_arguments<T> work)
{
    let_next_kernel_start();
    shrink_items(work, gridDim.x);
    await_inputs(); /* even with no item, since the next kernel waits only for this one */
}

/* Whether this warp is the last of `parts` to get here. If so, `sums` becomes the sum of all. */
DEVICE_INLINE bool merge_parts(float (&sums)[2][4], float *shared, uint32_t *counter, uint32_t part,
                               uint32_t parts)
{
    for (int i = 0; i < 8; i++) {
        shared[(part * 8 + i) * 32 + lane_id()] = sums[i / 4][i % 4];
        sums[i / 4][i % 4] = 0;
    }
    __threadfence();
    __syncwarp();
    if (!__any_sync(ALL_LANES, lane_id() == 0 && atomicInc(counter, parts - 1) == parts - 1))
        return false;
    __threadfence();
    for (part = 0; part < parts; part++)
        for (int i = 0; i < 8; i++)
            sums[i / 4][i % 4] += __ldcg(&shared[(part * 8 + i) * 32 + lane_id()]);
    return true;
}

/* For row blocks of 16, of which an adapter has many. Each warp has an item of its own, and those
 * of a block go along the same columns. So they mostly find each other's A and x in L1. */
template <typename T>
__global__ __launch_bounds__(32 * SHRINK_WARPS,
                             2) void shrink_tall(const __grid_constant__ shrink_arguments<T> work)
{
    let_next_kernel_start();
    uint32_t warps = gridDim.x * SHRINK_WARPS, items = work.items(), parts = work.parts_for(warps);
    uint32_t tiles = tile_count(work.width), pairs = (tiles + 1) / 2;
    await_inputs();
    for (uint32_t at = blockIdx.x * SHRINK_WARPS + warp_id(); at < items * parts; at += warps) {
        uint32_t item = at % items, part = at / items;
        band_of_a band = find_band(work, item);
        if (band.height == 0)
            continue;
        dot_operands<T> dots = {work.x_RK + uint64_t(band.listed.first_row) * work.width,
                                band.listed.rows, work.width, band.height};
        uint32_t first = part * pairs / parts * 2, end = (part + 1) * pairs / parts * 2;
        float sums[2][4] = {};
        const T *found = nullptr;
        for (uint32_t tile = first; tile < end; tile += 2) {
            if ((tile - first) % 32 == 0)
                found = band.tile(work, min(tile + lane_id(), tiles - 1));
            dots.add(sums, tile, found, (tile - first) % 32,
                     [](bool wanted, const T *row) { return load_if(wanted, row); });
        }
        if (parts > 1 && !merge_parts(sums, work.parts + item * parts * TILE_ROWS * TILE_ROWS,
                                      &work.parts_done[item], part, parts))
            continue;
        auto store = band.store_low<2>(work);
#pragma unroll
        for (int i = 0; i < 8; i++)
            store(quad_id() + i % 4 / 2 * 8, i / 4 * 8 + 2 * lane_in_quad() + i % 2,
                  sums[i / 4][i % 4]);
    }
}

void shrink_blocks(const struct pass &pass, const gemm_job &job, cudaStream_t stream)
{
    bool tall = pass.sizes.block_rows > 8;
    uint32_t multiprocessors = pass.card().multiprocessors;
    uint32_t blocks =
        tall ? divide_up(shrink_workers(job, 2 * SHRINK_WARPS * multiprocessors), SHRINK_WARPS)
             : shrink_workers(job, 3 * multiprocessors);
    launch_shape shape = {blocks, 32 * SHRINK_WARPS, 0, stream, stream == pass.device->stream};
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch(pass.device, tall ? shrink_tall<T> : shrink<T>, shape,
               shrink_arguments_for<T>(pass, job));
    });
}
