/* decode.cu - attention for single rows, which is one read of their KV.
 *
 * A warp takes up to eight query heads that share a KV head through its worker's runs (see
 * decode.cuh), on tensor cores: scores = K q for all heads at once, then sums += weights V. Warps
 * never wait for each other. FP8 codes are widened to f16, which is exact, and their scales go to
 * the scores and the weights.
 */
#include "kernels/cuda/attention/decode_ring.cuh"

constexpr uint32_t DECODE_WARPS = 8;

/* A value's scale counts as at least this, so that the sum of weights stays finite. */
constexpr float LEAST_VALUE_SCALE = 0x1p-80F;

/* ---- Four E4M3 codes as f16, which stand for this much less on a card with no such conversion. */

#if __CUDA_ARCH__ >= 890
constexpr float WIDENED_FACTOR = 1;

DEVICE_INLINE uint2 widen_codes(uint32_t codes)
{
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
    return pairs;
}
#else
[[maybe_unused]] constexpr float WIDENED_FACTOR = 256;

DEVICE_INLINE uint2 widen_codes(uint32_t codes)
{
    auto widen = [](uint32_t high) { return (high & 0x80008000) | (high >> 1 & 0x3f803f80); };
    return {widen(__byte_perm(codes, 0, 0x1404)), widen(__byte_perm(codes, 0, 0x3424))};
}
#endif

/* As sum_rows, for one half of the 16 codes that the lane has of each row. */
DEVICE_INLINE void sum_coded_rows(octet (&sums)[2], const uint4 (&rows)[4], int half, uint2 weights)
{
#pragma unroll
    for (int i = 0; i < 4; i++) {
        auto columns_of = [&](uint4 first, uint4 second) {
            int word = 2 * half + i / 2;
            return widen_codes(
                __byte_perm(word_of(first, word), word_of(second, word), i % 2 ? 0x7362 : 0x5140));
        };
        uint2 low = columns_of(rows[0], rows[1]), high = columns_of(rows[2], rows[3]);
        mma<__half>(sums[0].at[2 * i], sums[1].at[2 * i], sums[0].at[2 * i + 1],
                    sums[1].at[2 * i + 1], {low.x, low.y, high.x, high.y}, weights);
    }
}

/* One warp's running softmax. Lane q of each quad has heads 2q and 2q + 1. */
template <typename T, int COLUMNS, bool IS_FP8> struct warp_softmax {
    static constexpr int OCTETS = IS_FP8 ? 2 : 1; /* in 16 bytes */
    using ring_type = kv_ring<COLUMNS, IS_FP8>;

    uint4 queries[ring_type::HOLDS_QUERIES ? 1 : 2 * COLUMNS * OCTETS];
    float largest[2];
    float total[2]; /* over this quad's tokens only */
    octet sums[COLUMNS][OCTETS][2];

    static DEVICE_INLINE uint4 octet_in(uint4 bytes, int index)
    {
        if constexpr (!IS_FP8)
            return bytes;
        uint2 low = widen_codes(word_of(bytes, 2 * index)),
              high = widen_codes(word_of(bytes, 2 * index + 1));
        return {low.x, low.y, high.x, high.y};
    }

    DEVICE_INLINE uint4 &query(const ring_type &ring, int index)
    {
        if constexpr (ring_type::HOLDS_QUERIES)
            return ring.held_query(index);
        else
            return queries[index];
    }

    DEVICE_INLINE void start(const ring_type &ring, uint64_t first_head, uint32_t heads)
    {
        const decode_arguments &work = ring.work;
        uint32_t dim = work.line.head_dim;
        const uint16_t *own = work.queries_RHD + (first_head + quad_id()) * dim;
#pragma unroll
        for (int i = 0; i < 2 * COLUMNS * OCTETS; i++) {
            uint32_t column = 8 * ((i / OCTETS * 4 + lane_in_quad()) * OCTETS + i % OCTETS);
            uint4 bits = load_if(quad_id() < heads && column < dim, own + column);
            bool converts = IS_FP8 && work.batch.page.dtype == DTYPE_BF16;
            query(ring, i) = converts ? pack<T>(unpack<__nv_bfloat16>(bits)) : bits;
            sums[i / 2 / OCTETS][i / 2 % OCTETS][i % 2] = {};
        }
        largest[0] = largest[1] = NO_SCORE;
        total[0] = total[1] = 0;
    }

    /* Of tokens g and g + 8, for each of the lane's heads. */
    DEVICE_INLINE void score(ring_type &ring, float (&scores)[4])
    {
        float halves[2][4] = {};
#pragma unroll
        for (int column = 0; column < COLUMNS; column++) {
            uint4 keys[4];
            ring.take(column, keys);
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++)
                dot_rows<T>(halves[i % 2], octet_in(keys[i % 2 * 2], i / 2),
                            octet_in(keys[i % 2 * 2 + 1], i / 2),
                            query(ring, (2 * column + i % 2) * OCTETS + i / 2));
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            scores[i] = halves[0][i] + halves[1][i];
    }

    /* Turns scores into weights. In FP8 a weight includes its value's scale, and `largest` is
     * chosen to make the largest such product 1, since f16 could not hold small ones. */
    DEVICE_INLINE void soften(ring_type &ring, uint32_t seen, float (&scores)[4])
    {
        const bool sees[] = {(seen >> quad_id() & 1) != 0, (seen >> quad_id() & 0x100) != 0};
        float key_scales[] = {1, 1}, value_scales[] = {1, 1}, shifts[2] = {}, tops[2];
        if constexpr (IS_FP8) {
            ring.take_scales(key_scales, value_scales);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                key_scales[i] *= WIDENED_FACTOR;
                value_scales[i] = sees[i] ? value_scales[i] * WIDENED_FACTOR : 0;
                shifts[i] = __log2f(fmaxf(value_scales[i], LEAST_VALUE_SCALE));
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            scores[i] = sees[i / 2] ? scores[i] * (key_scales[i / 2] * ring.work.scale) : -INFINITY;
#pragma unroll
        for (int head = 0; head < 2; head++)
            tops[head] = fmaxf(scores[head] + shifts[0], scores[2 + head] + shifts[1]);
        if (__any_sync(ALL_LANES, tops[0] > largest[0] || tops[1] > largest[1])) {
#pragma unroll
            for (int head = 0; head < 2; head++) {
                float now = fmaxf(largest[head], lanes_max<4, 16>(tops[head]));
                float fade = fast_exp2(largest[head] - now);
                largest[head] = now;
                total[head] *= fade;
#pragma unroll
                for (int i = 0; i < 8 * COLUMNS * OCTETS; i++)
                    sums[i / 8 / OCTETS][i / 8 % OCTETS][head].at[i % 8] *= fade;
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float weight = fast_exp2(scores[i] - largest[i % 2]);
            total[i % 2] += weight;
            scores[i] = weight * value_scales[i / 2];
        }
    }

    DEVICE_INLINE void add_values(ring_type &ring, const float (&weights)[4])
    {
        uint2 by_head = {transpose_8x8(pack_pair<T>(weights[0], weights[1])),
                         transpose_8x8(pack_pair<T>(weights[2], weights[3]))};
#pragma unroll
        for (int column = 0; column < COLUMNS; column++) {
            uint4 values[4];
            ring.take(COLUMNS + column, values);
#pragma unroll
            for (int i = 0; i < OCTETS; i++) {
                if constexpr (IS_FP8)
                    sum_coded_rows(sums[column][i], values, i, by_head);
                else
                    sum_rows<T>(sums[column][i][0], sums[column][i][1], values, by_head);
            }
        }
    }

    DEVICE_INLINE void publish(const decode_line &line, uint64_t first_head, uint32_t heads) const
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t head = 2 * lane_in_quad() + i;
            float all = lanes_sum<4, 16>(total[i]);
            if (head < heads && quad_id() == 0)
                line.part_scales[first_head + head] = {largest[i], all};
            float *out = line.part_sums + (first_head + head) * line.head_dim;
#pragma unroll
            for (int j = 0; j < COLUMNS * OCTETS; j++) {
                uint32_t column = 8 * ((j / OCTETS * 8 + quad_id()) * OCTETS + j % OCTETS);
                if (head < heads && column < line.head_dim)
                    store_octet(out + column, sums[j / OCTETS][j % OCTETS][i]);
            }
        }
    }
};

template <typename T, int COLUMNS, bool IS_FP8>
__global__ __launch_bounds__(32 * DECODE_WARPS,
                             1) void decode_attention(const __grid_constant__ decode_arguments work)
{
    extern __shared__ uint4 shared_memory[];
    let_next_kernel_start();
    const decode_line &line = work.line;
    uint32_t each = line.runs_for_each_worker(), all_runs = line.first_run(line.count);

    /* Where there is little to do, it still goes to all blocks. */
    uint32_t busy_warps = (all_runs + each - 1) / each * work.passes * work.kv.kv_heads;
    uint32_t block_warps = (busy_warps + gridDim.x - 1) / gridDim.x;
    uint32_t in_block = __shfl_sync(ALL_LANES, warp_id(), 0);
    uint32_t warp = blockIdx.x * block_warps + in_block;
    uint32_t worker = warp / work.passes / work.kv.kv_heads;
    if (in_block >= block_warps || warp >= busy_warps)
        return;
    uint32_t runs = min(each, all_runs - worker * each);
    uint32_t group = line.heads / work.kv.kv_heads, kv_head = warp / work.passes % work.kv.kv_heads;
    uint32_t skipped = warp % work.passes * DECODE_HEADS;
    uint32_t first_head = kv_head * group + skipped, heads = min(group - skipped, DECODE_HEADS);

    uint32_t index = row_of_run(line, worker * each);
    run_list list = {index, worker * each - line.first_run(index)};
    char *memory =
        reinterpret_cast<char *>(shared_memory) + held(warp_id() * kv_ring<COLUMNS, IS_FP8>::BYTES);
    kv_ring<COLUMNS, IS_FP8> ring = {work, memory, kv_head, list, runs};
    ring.start();
    await_inputs();
    for (; runs > 0; index++) {
        warp_softmax<T, COLUMNS, IS_FP8> softmax;
        softmax.start(ring, uint64_t(line.rows[index].row) * line.heads + first_head, heads);
        for (bool ends_row = false; runs > 0 && !ends_row; runs--) {
            uint32_t bits = ring.next_bits();
            float scores[4];
            softmax.score(ring, scores);
            softmax.soften(ring, bits, scores);
            softmax.add_values(ring, scores);
            ends_row = __any_sync(ALL_LANES, bits & RUN_ENDS_ROW);
        }
        softmax.publish(line, uint64_t(index + worker) * line.heads + first_head, heads);
    }
}

struct decode_kernel {
    void (*function)(decode_arguments);
    uint32_t warp_bytes;
};

/* The narrowest that holds a head. */
template <typename T, bool IS_FP8, int COLUMNS = 1> decode_kernel kernel_for(const layer_kv &kv)
{
    if constexpr (COLUMNS * CHUNK_ROW_BYTES < MAX_HEAD_DIM * (IS_FP8 ? 1 : 2))
        if (kv.token_bytes > COLUMNS * CHUNK_ROW_BYTES)
            return kernel_for<T, IS_FP8, 2 * COLUMNS>(kv);
    return {decode_attention<T, COLUMNS, IS_FP8>, kv_ring<COLUMNS, IS_FP8>::BYTES};
}

decode_line attend_decode(const struct pass &pass, const struct attention &attention,
                          uint32_t multiprocessors, cudaStream_t stream)
{
    const attention_params &params = attention.params;
    const cuda_workspace &space = pass.space;
    layer_kv kv = kv_of_layer(pass.config(), attention.layer);
    decode_kernel kernel = {};
    with_dtype(pass.device, [&](auto element) {
        kernel =
            kv.is_fp8 ? kernel_for<__half, true>(kv) : kernel_for<decltype(element), false>(kv);
    });
    uint32_t warps = std::min(pass.device->shared_bytes / kernel.warp_bytes, DECODE_WARPS);
    uint32_t passes = divide_up(params.heads / params.kv_heads, DECODE_HEADS);
    uint32_t team = params.kv_heads * passes;
    uint32_t workers =
        std::max(std::min<uint32_t>(warps * multiprocessors, MOST_DECODE_WARPS) / team, 1U);
    uint32_t widest = pass.config().cache.shape.window;

    decode_line line = {space.metadata.decode_rows,
                        pass.sizes.decode_rows,
                        params.window && params.window <= widest ? widest : 0,
                        workers,
                        params.heads,
                        params.head_dim,
                        space.part_sums,
                        reinterpret_cast<float2 *>(space.part_scales)};
    decode_arguments work = {pass.batch,
                             kv,
                             line,
                             params.window,
                             passes,
                             LOG2_E * params.scale,
                             run_layout(kv.block_tokens),
                             static_cast<const uint16_t *>(space.queries)};

    /* With less than half, blocks that start early would bunch on the first multiprocessors. */
    uint32_t shared_bytes =
        std::max(warps * kernel.warp_bytes, pass.device->shared_bytes / 2 + 1024);
    launch(pass.device, kernel.function,
           {uint32_t(divide_up(workers * team, warps)), 32 * warps, shared_bytes, stream}, work);
    return line;
}
