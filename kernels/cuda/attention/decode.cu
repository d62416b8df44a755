/* decode.cu - attention for single rows, which is one read of their KV.
 *
 * A block takes one part of one sequence, for up to eight query heads that share a KV head. Its
 * warps take turns at runs of 16 tokens, which go from global memory straight into tensor-core
 * operands: scores = K q for all heads at once, then sums += weights V. The last block of a
 * sequence to finish merges the parts, always in the same order.
 *
 * Scores are in units of log 2 throughout.
 */
#include "kernels/cuda/runtime/kv.cuh"

constexpr int RUN_TOKENS = 16;

struct decode_arguments {
    struct batch batch;
    const decode_part *parts;
    layer_kv kv;
    uint32_t window;
    float *part_sums;
    float *part_scales;
    uint32_t *parts_done;
};

/* A softmax in the making, for four dimensions of one head. */
struct partial {
    float largest = NO_SCORE;
    float total = 0;
    float4 sums = {};

    DEVICE_INLINE void merge(float2 scales, float4 other)
    {
        float both = fmaxf(largest, scales.x);
        float mine = exp2f(largest - both), theirs = exp2f(scales.x - both);
        largest = both;
        total = mine * total + theirs * scales.y;
        sums = {mine * sums.x + theirs * other.x, mine * sums.y + theirs * other.y,
                mine * sums.z + theirs * other.z, mine * sums.w + theirs * other.w};
    }

    template <typename T> DEVICE_INLINE void store(T *out) const
    {
        float scale = 1 / total;
        *reinterpret_cast<uint2 *>(out) = {pack_pair<T>(sums.x * scale, sums.y * scale),
                                           pack_pair<T>(sums.z * scale, sums.w * scale)};
    }
};

/* One warp's running softmax. Lane q of each quad has heads 2q and 2q + 1. */
template <typename T, int D> struct warp_softmax {
    static constexpr int WIDE = (D + 63) / 64;
    uint4 query[D / 32];
    float largest[2] = {NO_SCORE, NO_SCORE};
    float total[2] = {}; /* over this quad's tokens only */
    octet sums[WIDE][2] = {};

    /* Lane i has the key of the run's token i % 16, and the first `tokens` count. */
    DEVICE_INLINE void add_run(const T *key, uint32_t value_offset, uint32_t tokens)
    {
        uint32_t g = quad_id(), q = lane_in_quad();
        uint4 keys[2][D / 32], values[WIDE][4];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const T *row = pointer_of_lane(key, g + 8 * half) + 8 * q;
#pragma unroll
            for (int i = 0; i < D / 32; i++)
                keys[half][i] = load_once_if(true, row + 32 * i);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const T *row = pointer_of_lane(key, 2 * q + i % 2 + i / 2 * 8) + value_offset + 8 * g;
#pragma unroll
            for (int wide = 0; wide < WIDE; wide++)
                values[wide][i] = load_once_if(D >= 64 || 8 * g < D, row + 64 * wide);
        }

        float scores[4] = {};
#pragma unroll
        for (int i = 0; i < D / 32; i++)
            dot_rows<T>(scores, keys[0][i], keys[1][i], query[i]);

        const float scale = LOG2_E * rsqrtf(D);
#pragma unroll
        for (int head = 0; head < 2; head++) {
            float low = g < tokens ? scores[head] * scale : NO_SCORE;
            float high = g + 8 < tokens ? scores[2 + head] * scale : NO_SCORE;
            float now = fmaxf(largest[head], lanes_max<4, 16>(fmaxf(low, high)));
            float fade = exp2f(largest[head] - now);
            largest[head] = now;
            scores[head] = exp2f(low - now);
            scores[2 + head] = exp2f(high - now);
            total[head] = total[head] * fade + scores[head] + scores[2 + head];
#pragma unroll
            for (int i = 0; i < 8 * WIDE; i++)
                sums[i / 8][head].at[i % 8] *= fade;
        }

        uint2 weights = {transpose_8x8(pack_pair<T>(scores[0], scores[1])),
                         transpose_8x8(pack_pair<T>(scores[2], scores[3]))};
#pragma unroll
        for (int wide = 0; wide < WIDE; wide++)
            sum_rows<T>(sums[wide][0], sums[wide][1], values[wide], weights);
    }

    DEVICE_INLINE void publish(float (&out)[DECODE_HEADS][D], float2 (&scales)[DECODE_HEADS]) const
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t head = 2 * lane_in_quad() + i;
            float all = lanes_sum<4, 16>(total[i]);
            if (quad_id() == 0)
                scales[head] = {largest[i], all};
#pragma unroll
            for (int wide = 0; wide < WIDE; wide++)
                if (8 * quad_id() < D)
                    store_octet(&out[head][64 * wide + 8 * quad_id()], sums[wide][i]);
        }
    }
};

template <typename T, int D, int DECODE_WARPS>
__global__
    __launch_bounds__(32 * DECODE_WARPS, 4 * DECODE_BLOCKS / DECODE_WARPS) void decode_attention(
        const __grid_constant__ decode_arguments work, const T *queries_RHD, T *attended_RHD)
{
    let_next_kernel_start();
    const model_shape &shape = work.batch.shape;
    decode_part part = work.parts[blockIdx.y];
    if (part.length == 0)
        return;
    uint32_t group = shape.heads / shape.kv_heads, kv_head = blockIdx.x % shape.kv_heads;
    uint32_t skipped = blockIdx.x / shape.kv_heads * DECODE_HEADS;
    uint32_t first_head = kv_head * group + skipped, heads = min(group - skipped, DECODE_HEADS);
    uint64_t first_element = (uint64_t(part.row) * shape.heads + first_head) * D;

    uint32_t oldest = work.window && part.length > work.window ? part.length - work.window : 0;
    uint32_t runs = divide_up(part.length - oldest, RUN_TOKENS);
    uint32_t run = runs * part.part / part.parts + warp_id();
    uint32_t end_run = runs * (part.part + 1) / part.parts;

    uint32_t pages = work.parts[blockIdx.y].pages.origins[work.kv.group];

    /* Lanes past the sequence's end repeat its last token: what lies beyond may be NaN. */
    auto key_for = [&](uint32_t index) {
        uint32_t position = min(oldest + index * RUN_TOKENS + lane_id() % 16, part.length - 1);
        return work.kv.at<const T>(work.batch, work.kv.slot_at(work.batch, pages, position),
                                   KV_KEYS, kv_head);
    };
    const T *key = key_for(run);
    warp_softmax<T, D> softmax;
#pragma unroll
    for (int i = 0; i < D / 32; i++)
        softmax.query[i] = load_if(quad_id() < heads, queries_RHD + first_element + quad_id() * D +
                                                          32 * i + 8 * lane_in_quad());
    for (; run < end_run; run += DECODE_WARPS) {
        const T *next = key_for(run + DECODE_WARPS);
        softmax.add_run(key, work.kv.key_to_value_bytes() / sizeof(T),
                        part.length - oldest - run * RUN_TOKENS);
        key = next;
    }

    __shared__ __align__(16) float warp_sums[DECODE_WARPS][DECODE_HEADS][D];
    __shared__ float2 warp_scales[DECODE_WARPS][DECODE_HEADS];
    softmax.publish(warp_sums[warp_id()], warp_scales[warp_id()]);
    __syncthreads();

    auto *part_sums = reinterpret_cast<float4 *>(work.part_sums);
    auto *part_scales = reinterpret_cast<float2 *>(work.part_scales);
    uint32_t first_slot = (blockIdx.y - part.part) * shape.heads + first_head;
    for (uint32_t at = 4 * threadIdx.x; at < heads * D; at += 4 * blockDim.x) {
        partial merged;
#pragma unroll
        for (int warp = 0; warp < DECODE_WARPS; warp++)
            merged.merge(warp_scales[warp][at / D],
                         *reinterpret_cast<float4 *>(&warp_sums[warp][at / D][at % D]));
        if (part.parts == 1) {
            merged.store(attended_RHD + first_element + at);
            continue;
        }
        uint32_t slot = first_slot + part.part * shape.heads + at / D;
        part_sums[(slot * D + at % D) / 4] = merged.sums;
        if (at % D == 0)
            part_scales[slot] = {merged.largest, merged.total};
    }
    if (part.parts == 1 || !arrives_last(&work.parts_done[first_slot], part.parts))
        return;

    for (uint32_t at = 4 * threadIdx.x; at < heads * D; at += 4 * blockDim.x) {
        partial merged;
#pragma unroll 8
        for (uint32_t i = 0; i < part.parts; i++) {
            uint32_t slot = first_slot + i * shape.heads + at / D;
            merged.merge(__ldcg(&part_scales[slot]), __ldcg(&part_sums[(slot * D + at % D) / 4]));
        }
        merged.store(attended_RHD + first_element + at);
    }
}

void attend_decode(const struct pass &pass, const struct attention &attention)
{
    const model_shape &shape = pass.config().shape;
    const cuda_workspace &space = pass.space;
    decode_arguments work = {pass.batch,
                             space.metadata.decode_parts,
                             kv_of_layer(pass.config(), attention.layer),
                             attention.params.window,
                             space.part_sums,
                             space.part_scales,
                             space.parts_done};
    uint32_t each = decode_blocks_per_part(&shape);

    /* Smaller blocks once the large ones would need a second wave. */
    bool crowded = each * std::min(pass.sizes.rows, pass.sizes.decode_parts) >
                   DECODE_BLOCKS * pass.card().multiprocessors;
    launch_shape blocks = {dim3(each, pass.sizes.decode_parts), crowded ? 96U : 128U};

    /* An early start would bunch the blocks on the first multiprocessors to come free, and leave
     * them the small L1 of the kernel before. */
    blocks.overlaps = false;
    with_head_dim(pass, [&](auto element, auto dim) {
        using T = decltype(element);
        launch(pass.device, crowded ? decode_attention<T, dim(), 3> : decode_attention<T, dim(), 4>,
               blocks, work, space.queries, space.attended);
    });
}

void kernel_attend(struct device *device, const struct attention *attention)
{
    const struct pass pass = device->pass;
    if (pass.sizes.prefill_parts > 0)
        attend_prefill(pass, *attention);
    if (pass.sizes.decode_parts > 0)
        attend_decode(pass, *attention);
}
