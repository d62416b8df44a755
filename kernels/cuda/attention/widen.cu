/* widen.cu - copies KV in FP8 to the workspace in 16 bits, for prefill attention.
 *
 * A block fills one head of one widened page, with a quad for each token. Tokens that no row sees
 * become zeros.
 */
#include <cuda_fp8.h>

#include "kernels/cuda/attention/prefill.cuh"

template <typename T> DEVICE_INLINE uint4 widen_octet(uint2 codes, float scale)
{
    auto pair = [=](uint32_t two) {
        __half2_raw wide = __nv_cvt_fp8x2_to_halfraw2(uint16_t(two), __NV_E4M3);
        float2 values = unpack_pair<__half>(wide.x | uint32_t(wide.y) << 16);
        return pack_pair<T>(values.x * scale, values.y * scale);
    };
    return {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
}

template <typename T>
__global__ __launch_bounds__(4 * WIDENED_TOKENS) void widen_pages(
    const __grid_constant__ batch batch, const __grid_constant__ layer_kv from,
    const __grid_constant__ prefill_job job, uint32_t group_window, char *widened)
{
    constexpr uint32_t AT_ONCE = 4;
    __shared__ const prefill_part *owner;
    let_next_kernel_start();
    uint32_t page = blockIdx.x, head = blockIdx.y;
    for (const prefill_part *part = job.parts + threadIdx.x; part < job.parts + job.part_count;
         part += blockDim.x) {
        block_range blocks = widened_blocks(part->sequence, from.group, group_window);
        if (part->first_query == 0 &&
            page - part->widened.origins[from.group] - blocks.first < blocks.count)
            owner = part;
    }
    __syncthreads();

    step_sequence sequence = owner->sequence;
    uint32_t position =
        (page - owner->widened.origins[from.group]) * WIDENED_TOKENS + threadIdx.x / 4;
    bool seen =
        position < sequence.position + sequence.rows && position + job.span > sequence.position;
    kv_slot slot =
        seen ? from.slot_at(batch, owner->pages.origins[from.group], position) : kv_slot{};
    const uint8_t *codes[2];
    float scales[2];
    T *rows[2];
    await_inputs();
#pragma unroll
    for (int i = 0; i < 2; i++) {
        auto side = kv_side(i);
        uint32_t own = job.kv.first_head + head;
        codes[i] = from.at<const uint8_t>(batch, slot, side, own);
        scales[i] = seen ? __bfloat162float(*from.scale_at(batch, slot, side, own)) : 0;
        rows[i] = reinterpret_cast<T *>(widened + uint64_t(page) * job.kv.page_bytes) +
                  job.kv.index_of(side, head, position) * job.head_dim;
    }
    for (uint32_t first = 8 * lane_in_quad(); first < job.head_dim; first += 32 * AT_ONCE) {
        uint2 loaded[2 * AT_ONCE] = {};
#pragma unroll
        for (uint32_t i = 0; i < 2 * AT_ONCE; i++)
            if (uint32_t dim = first + i / 2 * 32; seen && dim < job.head_dim)
                loaded[i] = *reinterpret_cast<const uint2 *>(codes[i % 2] + dim);
#pragma unroll
        for (uint32_t i = 0; i < 2 * AT_ONCE; i++)
            if (uint32_t dim = first + i / 2 * 32; dim < job.head_dim)
                *reinterpret_cast<uint4 *>(rows[i % 2] + dim) =
                    widen_octet<T>(loaded[i], scales[i % 2]);
    }
}

void widen_kv(const struct pass &pass, const layer_kv &from, const prefill_job &job)
{
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, widen_pages<decltype(element)>,
               {dim3(job.kv.pages, job.kv.heads), 4 * WIDENED_TOKENS}, pass.batch, from, job,
               pass.config().cache.shape.window, pass.space.widened);
    });
}
