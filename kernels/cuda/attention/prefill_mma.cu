/* prefill_mma.cu - prefill attention for any card, any head and any page.
 *
 * This is FlashAttention-2's scheme over paged KV. A block takes one item, and each of its warps a
 * quarter of the queries. Tiles of keys and of values pass through shared memory, and each is
 * copied while the other is in use. A head narrower than the kernel's D is padded with zeros there.
 */
#include "kernels/cuda/attention/prefill.cuh"
#include "kernels/cuda/runtime/ldmatrix.cuh"

constexpr int PREFILL_THREADS = 128;

/* Wide heads get fewer queries and tokens, to fit in registers and in the 99 KiB of shared memory
 * that some cards have. Eight elements of padding put the rows of an 8 x 8 matrix in different
 * banks. */
template <typename T, int D> struct prefill_shared {
    static constexpr int QUERIES = D <= 128 ? 128 : 64, TOKENS = D <= 128 ? 64 : 8192 / D;
    using item = prefill_item<QUERIES, D>;

    T queries[QUERIES][D + 8];
    T keys[TOKENS][D + 8];
    T values[TOKENS][item::VALUE_DIMS + 8];
    const T *key_rows[2][TOKENS]; /* for this tile and the next */
};

/* Starts copying `dims` elements of each row, which row_at(i) finds. */
template <typename T, int ROWS, int PADDED, typename Find>
DEVICE_INLINE void start_copy(T (&to)[ROWS][PADDED], uint32_t dims, Find row_at)
{
    constexpr int OCTETS = PADDED / 8 - 1;
    uint32_t column = threadIdx.x % OCTETS * 8;
#pragma unroll 8
    for (int first = 0; first < ROWS; first += PREFILL_THREADS / OCTETS) {
        uint32_t row = first + threadIdx.x / OCTETS;
        copy_or_clear(&to[row][column], row_at(row) + min(column, dims - 8), column < dims);
    }
}

DEVICE_INLINE void finish_copies()
{
    await_own_copies();
    __syncthreads();
}

/* One warp's queries, as TILES mma tiles. A lane has two of each: query i is row 8i + quad of the
 * warp's, and elements 2 (i % 2) and 2 (i % 2) + 1 of each four in tile i / 2. */
template <typename T, int D> struct warp_queries {
    using memory = prefill_shared<T, D>;
    static constexpr int TILES = memory::QUERIES / 64, TOKENS = memory::TOKENS,
                         VALUE_DIMS = memory::item::VALUE_DIMS, OWN_KEYS = TOKENS / 4;

    float scores[TILES][TOKENS / 8][4];
    float sums[TILES][VALUE_DIMS / 2] = {};
    float largest[4] = {NO_SCORE, NO_SCORE, NO_SCORE, NO_SCORE};
    float total[4] = {}; /* over this lane's keys only */

    static DEVICE_INLINE uint32_t place_of(int i)
    {
        return 16 * TILES * warp_id() + 8 * i + quad_id();
    }

    DEVICE_INLINE float &score(int i, int key)
    {
        return scores[i / 2][key / 2][i % 2 * 2 + key % 2];
    }

    DEVICE_INLINE void score_tile(const memory &shared)
    {
        uint32_t lane = lane_id();
#pragma unroll
        for (int i = 0; i < 2 * TILES * OWN_KEYS; i++)
            score(i / OWN_KEYS, i % OWN_KEYS) = 0;
#pragma unroll 8
        for (int dim = 0; dim < D; dim += 16) {
            uint4 q[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++)
                q[m] = load_matrices<false>(
                    &shared.queries[16 * (TILES * warp_id() + m) + lane % 16][dim + lane / 16 * 8]);
#pragma unroll
            for (int n = 0; n < TOKENS / 8; n += 2) {
                uint4 k = load_matrices<false>(
                    &shared.keys[8 * n + lane / 16 * 8 + lane % 8][dim + lane / 8 % 2 * 8]);
#pragma unroll
                for (int m = 0; m < TILES; m++) {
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
        for (int key = 0; key < OWN_KEYS; key++)
            if (position - (first_key + key / 2 * 8 + 2 * lane_in_quad() + key % 2) >= span)
                score(i, key) = -INFINITY;
    }

    DEVICE_INLINE void soften(float scale)
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            float now = largest[i];
#pragma unroll
            for (int key = 0; key < OWN_KEYS; key++)
                now = fmaxf(now, score(i, key));
            now = lanes_max<1, 2>(now);
            float fade = fast_exp2((largest[i] - now) * scale);
            largest[i] = now;
            total[i] *= fade;
#pragma unroll
            for (int key = 0; key < OWN_KEYS; key++) {
                score(i, key) = fast_exp2(fmaf(score(i, key), scale, -now * scale));
                total[i] += score(i, key);
            }
#pragma unroll
            for (int dim = 0; dim < VALUE_DIMS / 4; dim++)
                sums[i / 2][dim / 2 * 4 + i % 2 * 2 + dim % 2] *= fade;
        }
    }

    DEVICE_INLINE void add_values(const memory &shared)
    {
        uint32_t lane = lane_id();
#pragma unroll
        for (int n = 0; n < TOKENS / 8; n += 2) {
            uint4 weights[TILES];
#pragma unroll
            for (int m = 0; m < TILES; m++) {
                const float *a = scores[m][n], *b = scores[m][n + 1];
                weights[m] = {pack_pair<T>(a[0], a[1]), pack_pair<T>(a[2], a[3]),
                              pack_pair<T>(b[0], b[1]), pack_pair<T>(b[2], b[3])};
            }
#pragma unroll
            for (int dim = 0; dim < VALUE_DIMS; dim += 16) {
                uint4 v =
                    load_matrices<true>(&shared.values[8 * n + lane % 16][dim + lane / 16 * 8]);
#pragma unroll
                for (int m = 0; m < TILES; m++) {
                    float *c = &sums[m][dim / 2];
                    mma<T>(c[0], c[1], c[2], c[3], weights[m], {v.x, v.y});
                    mma<T>(c[4], c[5], c[6], c[7], weights[m], {v.z, v.w});
                }
            }
        }
    }
};

template <typename T, int D>
__global__ __launch_bounds__(PREFILL_THREADS,
                             2) void prefill_attention(const __grid_constant__ prefill_job job,
                                                       const T *queries_RHD, T *attended_RHD)
{
    using queries = warp_queries<T, D>;
    constexpr uint32_t TOKENS = queries::TOKENS;
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<prefill_shared<T, D> *>(shared_memory);
    const typename prefill_shared<T, D>::item item(job, blockIdx.x);
    if (item.queries == 0)
        return await_inputs();

    /* Places past the end repeat the last token: what lies beyond may be NaN. */
    const plain_kv &kv = job.kv;
    auto find_keys = [&](uint32_t side, uint32_t first) {
        uint32_t position = min(first + threadIdx.x, item.keys.latest);
        if (threadIdx.x < TOKENS)
            shared.key_rows[side][threadIdx.x] =
                reinterpret_cast<const T *>(kv.start + uint64_t(kv.page_of(item.origin, position)) *
                                                           kv.page_bytes) +
                kv.index_of(KV_KEYS, item.kv_head, position) * job.head_dim;
    };
    auto element_of = [&](uint32_t place) { return uint64_t(item.head_of(place)) * job.head_dim; };
    uint32_t key_to_value = kv.index_of(KV_VALUES, 0, 0) * job.head_dim + item.first_dim;
    uint32_t value_dims = job.head_dim - item.first_dim;

    find_keys(0, item.keys.first);
    __syncthreads();
    await_inputs();
    start_copy(shared.queries, job.head_dim,
               [&](uint32_t i) { return queries_RHD + element_of(i); });
    start_copy(shared.keys, job.head_dim, [&](uint32_t i) { return shared.key_rows[0][i]; });

    queries warp;
    for (uint32_t first = item.keys.first, side = 0; first <= item.keys.latest;
         first += TOKENS, side ^= 1) {
        finish_copies();
        start_copy(shared.values, value_dims,
                   [&](uint32_t i) { return shared.key_rows[side][i] + key_to_value; });
        find_keys(side ^ 1, first + TOKENS);
        warp.score_tile(shared);

        finish_copies();
        if (first + TOKENS <= item.keys.latest)
            start_copy(shared.keys, job.head_dim,
                       [&](uint32_t i) { return shared.key_rows[side ^ 1][i]; });
        if (!item.keys.all_see(first, TOKENS, job.span)) {
#pragma unroll
            for (int i = 0; i < 2 * queries::TILES; i++)
                warp.hide_unseen(i, item.position_of(warp.place_of(i)), first, job.span);
        }
        warp.soften(job.scale);
        warp.add_values(shared);
    }

#pragma unroll
    for (int i = 0; i < 2 * queries::TILES; i++) {
        uint32_t place = warp.place_of(i);
        float factor = softmax_factor(job, item.head_of(place), warp.largest[i], warp.total[i]);
        store_result<queries::VALUE_DIMS>(job, attended_RHD + element_of(place) + item.first_dim,
                                          place < item.queries ? value_dims : 0,
                                          &warp.sums[i / 2][i % 2 * 2], factor);
    }
}

void prefill_mma(const struct pass &pass, const prefill_job &job)
{
    with_head_width(pass, job.head_dim, [&](auto element, auto width) {
        using T = decltype(element);
        using memory = prefill_shared<T, width()>;
        static_assert(sizeof(memory) <= 99 << 10);
        launch(pass.device, prefill_attention<T, width()>,
               {memory::item::count(job), PREFILL_THREADS, sizeof(memory)}, job, pass.space.queries,
               pass.space.attended);
    });
}
