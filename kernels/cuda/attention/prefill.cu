/* prefill.cu - attention for sequences with many rows, on tensor cores.
 *
 * This is FlashAttention-2's scheme over paged KV. A block takes 128 queries of one KV head, where
 * a query is a (token, head of the group) pair, so that the group shares each read of K and V.
 * Each warp owns 32 queries. Tiles of 64 keys and values pass through shared memory, and each is
 * copied while the other is in use.
 */
#include "kernels/cuda/runtime/kv.cuh"

constexpr int PREFILL_THREADS = 128;
constexpr int TILE_TOKENS = 64;

/* Eight elements of padding put the rows of an 8 x 8 matrix in different banks. */
template <typename T, int D> struct prefill_shared {
    T queries[PREFILL_QUERIES][D + 8];
    T keys[TILE_TOKENS][D + 8];
    T values[TILE_TOKENS][D + 8];
    const T *key_rows[2][TILE_TOKENS]; /* for this tile and the next */
};

/* Starts copying ROWS rows, which row_at(i) finds. */
template <typename T, int D, int ROWS, typename Find>
DEVICE_INLINE void start_copy(T (&to)[ROWS][D + 8], Find row_at)
{
#pragma unroll
    for (int i = 0; i < ROWS * D / 8 / PREFILL_THREADS; i++) {
        uint32_t chunk = i * PREFILL_THREADS + threadIdx.x;
        uint32_t row = chunk / (D / 8), column = chunk % (D / 8) * 8;
        copy_or_clear(&to[row][column], row_at(row) + column);
    }
}

DEVICE_INLINE void finish_copies()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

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

/* One warp's 32 queries as two mma tiles. A lane has four of them: query i is row 8i + quad of the
 * warp's, and elements 2 (i % 2) and 2 (i % 2) + 1 of tile i / 2. */
template <typename T, int D> struct warp_queries {
    float scores[2][TILE_TOKENS / 8][4];
    float sums[2][D / 8][4] = {};
    float largest[4] = {NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE};
    float total[4] = {}; /* over this lane's keys only */

    static DEVICE_INLINE uint32_t query_in_block(int i)
    {
        return 32 * warp_id() + 8 * i + quad_id();
    }

    DEVICE_INLINE float &score(int i, int key)
    {
        return scores[i / 2][key / 2][i % 2 * 2 + key % 2];
    }

    DEVICE_INLINE void score_tile(const prefill_shared<T, D> &shared)
    {
        uint32_t lane = lane_id();
#pragma unroll
        for (int i = 0; i < TILE_TOKENS; i++)
            score(i / 16, i % 16) = 0;
#pragma unroll
        for (int dim = 0; dim < D; dim += 16) {
            uint4 q[2];
#pragma unroll
            for (int m = 0; m < 2; m++)
                q[m] = load_matrices<false>(
                    &shared.queries[32 * warp_id() + 16 * m + lane % 16][dim + lane / 16 * 8]);
#pragma unroll
            for (int n = 0; n < TILE_TOKENS / 8; n += 2) {
                uint4 k = load_matrices<false>(
                    &shared.keys[8 * n + lane / 16 * 8 + lane % 8][dim + lane / 8 % 2 * 8]);
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    mma<T>(scores[m][n], q[m], {k.x, k.y});
                    mma<T>(scores[m][n + 1], q[m], {k.z, k.w});
                }
            }
        }
    }

    /* Query i sees the keys that are less than `span` tokens behind it. */
    DEVICE_INLINE void hide_unseen(int i, uint32_t position, uint32_t first_key, uint32_t span)
    {
#pragma unroll
        for (int key = 0; key < 16; key++)
            if (position - (first_key + key / 2 * 8 + 2 * lane_in_quad() + key % 2) >= span)
                score(i, key) = -INFINITY;
    }

    DEVICE_INLINE void soften()
    {
        const float scale = LOG2_E * rsqrtf(D);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float now = largest[i];
#pragma unroll
            for (int key = 0; key < 16; key++)
                now = fmaxf(now, score(i, key));
            now = lanes_max<1, 2>(now);
            float fade = fast_exp2((largest[i] - now) * scale);
            largest[i] = now;
            total[i] *= fade;
#pragma unroll
            for (int key = 0; key < 16; key++) {
                score(i, key) = fast_exp2(fmaf(score(i, key), scale, -now * scale));
                total[i] += score(i, key);
            }
#pragma unroll
            for (int dim = 0; dim < D / 4; dim++)
                sums[i / 2][dim / 2][i % 2 * 2 + dim % 2] *= fade;
        }
    }

    DEVICE_INLINE void add_values(const prefill_shared<T, D> &shared)
    {
        uint32_t lane = lane_id();
#pragma unroll
        for (int n = 0; n < TILE_TOKENS / 8; n += 2) {
            uint4 weights[2];
#pragma unroll
            for (int m = 0; m < 2; m++) {
                const float *a = scores[m][n], *b = scores[m][n + 1];
                weights[m] = {pack_pair<T>(a[0], a[1]), pack_pair<T>(a[2], a[3]),
                              pack_pair<T>(b[0], b[1]), pack_pair<T>(b[2], b[3])};
            }
#pragma unroll
            for (int dim = 0; dim < D / 8; dim += 2) {
                uint4 v =
                    load_matrices<true>(&shared.values[8 * n + lane % 16][8 * dim + lane / 16 * 8]);
#pragma unroll
                for (int m = 0; m < 2; m++) {
                    mma<T>(sums[m][dim], weights[m], {v.x, v.y});
                    mma<T>(sums[m][dim + 1], weights[m], {v.z, v.w});
                }
            }
        }
    }

    /* The whole warp calls it; a lane without query i passes NULL. */
    DEVICE_INLINE void store(int i, T *out) const
    {
        float scale = 1 / lanes_sum<1, 2>(total[i]);
#pragma unroll
        for (int dim = 0; dim < D / 8; dim++) {
            const float *pair = &sums[i / 2][dim][i % 2 * 2];
            if (out)
                *reinterpret_cast<uint32_t *>(out + 8 * dim + 2 * lane_in_quad()) =
                    pack_pair<T>(pair[0] * scale, pair[1] * scale);
        }
    }
};

template <typename T, int D>
__global__ __launch_bounds__(PREFILL_THREADS, 2) void prefill_attention(
    const __grid_constant__ batch batch, const prefill_part *parts,
    const __grid_constant__ layer_kv kv, uint32_t window, const T *queries_RHD, T *attended_RHD)
{
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<prefill_shared<T, D> *>(shared_memory);
    const prefill_part part = parts[blockIdx.x / batch.shape.kv_heads];
    const step_sequence sequence = part.sequence;
    uint32_t pages = parts[blockIdx.x / batch.shape.kv_heads].pages.origins[kv.group];
    uint32_t first_query = part.first_query;
    uint32_t kv_head = blockIdx.x % batch.shape.kv_heads;
    uint32_t group = batch.shape.heads / batch.shape.kv_heads;
    uint32_t queries = min(sequence.rows * group - first_query, PREFILL_QUERIES);

    /* Places past the end repeat the last query or token: what lies beyond may be NaN. */
    auto query_at = [=](uint32_t i) { return first_query + min(i, queries - 1); };
    auto position_of = [=](uint32_t i) { return sequence.position + query_at(i) / group; };
    auto element_of = [&](uint32_t i) {
        uint64_t row = sequence.first_row + query_at(i) / group;
        return (row * batch.shape.heads + kv_head * group + query_at(i) % group) * D;
    };
    uint32_t earliest = position_of(0), latest = position_of(PREFILL_QUERIES);
    uint32_t span = window ? window : 1U << 31;
    uint32_t first_key = earliest >= span ? earliest - span + 1 : 0;
    auto find_keys = [&](uint32_t side, uint32_t first) {
        if (threadIdx.x < TILE_TOKENS)
            shared.key_rows[side][threadIdx.x] =
                kv.at<T>(batch, kv.slot_at(batch, pages, min(first + threadIdx.x, latest)), KV_KEYS,
                         kv_head);
    };

    find_keys(0, first_key);
    __syncthreads();
    await_inputs();
    start_copy<T, D>(shared.queries, [&](uint32_t i) { return queries_RHD + element_of(i); });
    start_copy<T, D>(shared.keys, [&](uint32_t i) { return shared.key_rows[0][i]; });

    warp_queries<T, D> warp;
    for (uint32_t side = 0; first_key <= latest; first_key += TILE_TOKENS, side ^= 1) {
        finish_copies();
        start_copy<T, D>(shared.values, [&](uint32_t i) {
            return shared.key_rows[side][i] + kv.key_to_value_bytes() / sizeof(T);
        });
        find_keys(side ^ 1, first_key + TILE_TOKENS);
        warp.score_tile(shared);

        finish_copies();
        if (first_key + TILE_TOKENS <= latest)
            start_copy<T, D>(shared.keys, [&](uint32_t i) { return shared.key_rows[side ^ 1][i]; });
        if (first_key + TILE_TOKENS - 1 > earliest || latest - first_key >= span) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                warp.hide_unseen(i, position_of(warp.query_in_block(i)), first_key, span);
        }
        warp.soften();
        warp.add_values(shared);
    }

#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t query = warp.query_in_block(i);
        warp.store(i, query < queries ? attended_RHD + element_of(query) : nullptr);
    }
}

void attend_prefill(const struct pass &pass, const struct attention &attention)
{
    with_head_dim(pass, [&](auto element, auto dim) {
        using T = decltype(element);
        launch_shape shape = {pass.sizes.prefill_parts * pass.config().shape.kv_heads,
                              PREFILL_THREADS, sizeof(prefill_shared<T, dim()>)};
        launch(pass.device, prefill_attention<T, dim()>, shape, pass.batch,
               pass.space.metadata.prefill_parts, kv_of_layer(pass.config(), attention.layer),
               attention.params.window, pass.space.queries, pass.space.attended);
    });
}
