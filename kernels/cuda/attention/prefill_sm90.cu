/* prefill_sm90.cu - attention for sequences with many rows, on Hopper.
 *
 * This is FlashAttention-3's scheme over paged KV. A block takes 128 queries of one KV head, as in
 * prefill.cu, and then the next such part. A producer warp brings tiles of 128 keys, and of 128
 * values, into two rings by TMA, a page at a time. Two consumer warp groups have 64 queries each in
 * registers. They take turns at the tensor cores, so one's softmax runs during the other's
 * GEMMs.
 *
 *   a tile   [8 tokens][64 dimensions][token][128 bytes]
 */
#include "kernels/cuda/runtime/kv.cuh"
#include "kernels/cuda/runtime/sm90.cuh"
#include "kernels/cuda/runtime/wgmma.cuh"

constexpr uint32_t TILE_TOKENS = 128, STAGES = 3;
constexpr uint32_t CONSUMER_THREADS = 2 * WARP_GROUP_THREADS,
                   THREADS = CONSUMER_THREADS + WARP_GROUP_THREADS;
static_assert(PREFILL_QUERIES == 128);

struct prefill_arguments {
    CUtensorMap pool; /* [page][8 tokens][64 dimensions][token][dimension] */
    struct batch batch;
    const prefill_part *parts;
    uint32_t items; /* a part for a KV head */
    layer_kv kv;
    uint32_t span; /* a query sees the keys that are less than this behind it */
    uint32_t box_tokens;
    uint32_t no_page; /* outside the map, so it reads as zeros */
};

template <int D> struct prefill_memory {
    char tiles[2][STAGES][TILE_TOKENS * D * 2]; /* by kv_side */
    ring_barriers barriers[2];
    mbarrier last_values;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct prefill_item {
    step_sequence sequence;
    uint32_t pages;
    uint32_t first_query;
    uint32_t queries;
    uint32_t group;
    uint32_t kv_head;
    uint32_t earliest; /* of the queries' positions */
    uint32_t latest;
    uint32_t first_key;

    DEVICE_INLINE prefill_item(const prefill_arguments &work, uint32_t item)
    {
        const model_shape &shape = work.batch.shape;
        prefill_part part = work.parts[item / shape.kv_heads];
        sequence = part.sequence;
        pages = work.parts[item / shape.kv_heads].pages.origins[work.kv.group];
        first_query = part.first_query;
        group = shape.heads / shape.kv_heads;
        kv_head = item % shape.kv_heads;
        queries = min(sequence.rows * group - first_query, PREFILL_QUERIES);
        earliest = position_of(0);
        latest = position_of(queries - 1);
        first_key = earliest >= work.span ? (earliest - work.span + 1) & ~(work.box_tokens - 1) : 0;
    }

    /* Places past the end repeat the last query. */
    DEVICE_INLINE uint32_t query_at(uint32_t place) const
    {
        return first_query + min(place, queries - 1);
    }

    DEVICE_INLINE uint32_t position_of(uint32_t place) const
    {
        return sequence.position + query_at(place) / group;
    }

    /* In heads, from the start of the step's queries. */
    DEVICE_INLINE uint32_t head_of(const model_shape &shape, uint32_t place) const
    {
        return (sequence.first_row + query_at(place) / group) * shape.heads + kv_head * group +
               query_at(place) % group;
    }
};

/* Items are sorted by length, so the blocks take them back and forth to get even shares. */
DEVICE_INLINE uint32_t item_in_round(uint32_t round)
{
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

template <int D> DEVICE_INLINE ring_cursor ring_of(prefill_memory<D> &memory, kv_side side)
{
    return {memory.barriers[side], memory.tiles[side][0], STAGES, sizeof memory.tiles[side][0]};
}

/* ---- The producer. Each lane brings one box, which is a page or a tile of one. */

/* A page's tokens past the sequence's end may be NaN, which even a weight of 0 would let through.
 */
template <int D> DEVICE_INLINE void clear_values(char *tile, uint32_t first, uint32_t end)
{
    constexpr uint32_t OCTETS = D / 8;
    for (uint32_t i = first * OCTETS + lane_id(); i < end * OCTETS; i += 32) {
        uint32_t token = i / OCTETS, octet = i % OCTETS;
        reinterpret_cast<uint4 *>(
            tile)[token / 8 * 8 * OCTETS + octet / 8 * 64 + token % 8 * 8 + octet % 8] = {};
    }
    publish_shared_writes();
    __syncwarp();
}

template <int D>
DEVICE_INLINE void produce(const prefill_arguments &work, prefill_memory<D> &memory)
{
    const batch &batch = work.batch;
    ring_cursor keys = ring_of(memory, KV_KEYS), values = ring_of(memory, KV_VALUES);
    uint32_t offset = lane_id() * work.box_tokens, cleared = 0;
    await_inputs();
    for (uint32_t round = 0; item_in_round(round) < work.items; round++) {
        prefill_item item(work, item_in_round(round));
        uint32_t length = item.sequence.position + item.sequence.rows;
        for (uint32_t first = item.first_key; first <= item.latest; first += TILE_TOKENS) {
            uint32_t position = first + offset;
            uint32_t page = offset < TILE_TOKENS && position <= item.latest
                                ? work.kv.slot_at(batch, item.pages, position).page
                                : work.no_page;
            auto load = [&](kv_side side, char *tile, mbarrier &done) {
                uint32_t token = work.kv.head_offset(side, item.kv_head) / (2 * D) +
                                 (position & (batch.page.tokens - 1));
                if (lane_id() == 0)
                    done.arrive_expecting(TILE_TOKENS * D * 2);
                __syncwarp();
                if (offset < TILE_TOKENS)
                    tma_load(tile + offset * D * 2, work.pool, {0, 0, 0, token / 8, page}, done,
                             evict_normal());
            };
            load(KV_KEYS, keys.await_empty(), keys.full());
            keys.advance();

            char *tile = values.await_empty();
            uint32_t end = min((item.latest | (work.box_tokens - 1)) + 1, first + TILE_TOKENS);
            load(KV_VALUES, tile, end > length ? memory.last_values : values.full());
            if (end > length) {
                memory.last_values.await(cleared++);
                clear_values<D>(tile, length - first, end - first);
                if (lane_id() == 0)
                    values.full().arrive();
            }
            values.advance();
        }
    }
}

/* ---- The consumers. A lane has two queries: element e of an array of sums is of query e / 2 % 2.
 */

template <typename T, int D> struct group_queries {
    uint4 queries[D / 16];
    float scores[TILE_TOKENS / 2];
    uint4 weights[TILE_TOKENS / 16];
    float sums[D / 2];
    float largest[2];
    float total[2]; /* over this lane's keys only */
    float fade[2];

    DEVICE_INLINE void start(const T *low, const T *high)
    {
        auto *first = reinterpret_cast<const uint32_t *>(low) + lane_in_quad(),
             *second = reinterpret_cast<const uint32_t *>(high) + lane_in_quad();
#pragma unroll
        for (int i = 0; i < D / 16; i++)
            queries[i] = {first[8 * i], second[8 * i], first[8 * i + 4], second[8 * i + 4]};
#pragma unroll
        for (float &sum : sums)
            sum = 0;
        largest[0] = largest[1] = NO_SCORE;
        total[0] = total[1] = 0;
        pin(queries);
    }

    DEVICE_INLINE void queue_scores(const char *tile)
    {
        uint64_t keys = operand_at(tile, 16 * D);
        wgmma_begin();
        wgmma<TILE_TOKENS>::registers<T, 0>(scores, queries[0], keys);
#pragma unroll
        for (int i = 1; i < D / 16; i++)
            wgmma<TILE_TOKENS>::registers<T>(scores, queries[i], keys + i / 4 * 64 + i % 4 * 2);
        wgmma_commit();
    }

    DEVICE_INLINE void queue_values(const char *tile)
    {
        uint64_t values = operand_at(tile, 16 * D);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < TILE_TOKENS / 16; i++)
            wgmma<D>::template registers<T, 1, 1>(sums, weights[i], values + i * 2 * D);
        wgmma_commit();
    }

    DEVICE_INLINE void hide_unseen(const uint32_t (&positions)[2], uint32_t first_key,
                                   uint32_t span)
    {
        uint32_t own_key = first_key + 2 * lane_in_quad();
        uint32_t behind[] = {positions[0] - own_key, positions[1] - own_key};
#pragma unroll
        for (uint32_t e = 0; e < TILE_TOKENS / 2; e++)
            if (behind[e / 2 % 2] - (e / 4 * 8 + e % 2) >= span)
                scores[e] = -INFINITY;
    }

    DEVICE_INLINE void soften()
    {
        const float scale = LOG2_E * rsqrtf(D);
        float now[] = {largest[0], largest[1]};
#pragma unroll
        for (int e = 0; e < TILE_TOKENS / 2; e++)
            now[e / 2 % 2] = fmaxf(now[e / 2 % 2], scores[e]);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            now[i] = lanes_max<1, 2>(now[i]);
            fade[i] = fast_exp2((largest[i] - now[i]) * scale);
            largest[i] = now[i];
            total[i] *= fade[i];
            now[i] *= -scale;
        }
#pragma unroll
        for (int e = 0; e < TILE_TOKENS / 2; e++) {
            scores[e] = fast_exp2(fmaf(scores[e], scale, now[e / 2 % 2]));
            total[e / 2 % 2] += scores[e];
        }
    }

    /* Call it only once the MMAs that read the previous attention weights have ended. */
    DEVICE_INLINE void take_weights()
    {
#pragma unroll
        for (int i = 0; i < TILE_TOKENS / 16; i++) {
            const float *own = &scores[8 * i];
            weights[i] = {pack_pair<T>(own[0], own[1]), pack_pair<T>(own[2], own[3]),
                          pack_pair<T>(own[4], own[5]), pack_pair<T>(own[6], own[7])};
        }
#pragma unroll
        for (int e = 0; e < D / 2; e++)
            sums[e] *= fade[e / 2 % 2];
        pin(weights);
        pin<D / 2>(sums);
    }

    /* The whole warp calls it; a lane without query i passes NULL. */
    DEVICE_INLINE void store(int i, T *out) const
    {
        float scale = 1 / lanes_sum<1, 2>(total[i]);
#pragma unroll
        for (int j = 0; j < D / 8; j++)
            if (out)
                reinterpret_cast<uint32_t *>(out)[4 * j + lane_in_quad()] =
                    pack_pair<T>(sums[4 * j + 2 * i] * scale, sums[4 * j + 2 * i + 1] * scale);
    }
};

DEVICE_INLINE void release(ring_cursor &ring)
{
    mbarrier &empty = ring.advance();
    if (lane_id() == 0)
        empty.arrive();
}

template <typename T, int D>
DEVICE_INLINE void consume(const prefill_arguments &work, prefill_memory<D> &memory, uint32_t warp,
                           const T *queries_RHD, T *attended_RHD)
{
    /* A warp group awaits its turn at a barrier of its own, where the other arrives. */
    uint32_t own_turn = 2 + warp / 4, other_turn = 3 - warp / 4;
    if (warp / 4 == 1)
        arrive_at(other_turn, CONSUMER_THREADS);

    ring_cursor keys = ring_of(memory, KV_KEYS), values = ring_of(memory, KV_VALUES);
    uint32_t place = 16 * warp + quad_id();
    group_queries<T, D> mine = {};
    await_inputs();
    for (uint32_t round = 0; item_in_round(round) < work.items; round++) {
        prefill_item item(work, item_in_round(round));
        uint32_t positions[] = {item.position_of(place), item.position_of(place + 8)};
        uint32_t heads[] = {item.head_of(work.batch.shape, place),
                            item.head_of(work.batch.shape, place + 8)};
        auto soften = [&](uint32_t first_key) {
            pin<TILE_TOKENS / 2>(mine.scores);
            release(keys);
            if (first_key + TILE_TOKENS - 1 > item.earliest || item.latest - first_key >= work.span)
                mine.hide_unseen(positions, first_key, work.span);
            mine.soften();
        };

        mine.start(queries_RHD + uint64_t(heads[0]) * D, queries_RHD + uint64_t(heads[1]) * D);
        mine.queue_scores(keys.await_full());
        wgmma_wait<0>();
        soften(item.first_key);
        mine.take_weights();
        for (uint32_t first_key = item.first_key + TILE_TOKENS; first_key <= item.latest;
             first_key += TILE_TOKENS) {
            const char *tile = keys.await_full();
            sync_at(own_turn, CONSUMER_THREADS);
            mine.queue_scores(tile);
            mine.queue_values(values.await_full());
            arrive_at(other_turn, CONSUMER_THREADS);
            wgmma_wait<1>();
            soften(first_key);
            wgmma_wait<0>();
            pin<D / 2>(mine.sums);
            release(values);
            mine.take_weights();
        }
        mine.queue_values(values.await_full());
        wgmma_wait<0>();
        pin<D / 2>(mine.sums);
        release(values);
#pragma unroll
        for (int i = 0; i < 2; i++)
            mine.store(i, place + 8 * i < item.queries ? attended_RHD + uint64_t(heads[i]) * D
                                                       : nullptr);
    }
    if (warp / 4 == 0)
        sync_at(own_turn, CONSUMER_THREADS);
}
#endif

template <typename T, int D>
__global__ __launch_bounds__(THREADS, 1) void prefill_attention_sm90(
    const __grid_constant__ prefill_arguments work, const T *queries_RHD, T *attended_RHD)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char shared_memory[];
    auto &memory = *reinterpret_cast<prefill_memory<D> *>(shared_memory);
    if (threadIdx.x == CONSUMER_THREADS) {
        prefetch_map(work.pool);
        memory.last_values.start(1);
        for (ring_barriers &barriers : memory.barriers)
            barriers.start(CONSUMER_THREADS / 32);
    }
    __syncthreads();
    let_next_kernel_start();

    /* The producer's warp group gives most of its registers to the consumers. */
    uint32_t warp = uniform_warp_id();
    if (warp < CONSUMER_THREADS / 32) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(work, memory, warp, queries_RHD, attended_RHD);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == CONSUMER_THREADS / 32)
            produce(work, memory);
    }
#else
    (void)work, (void)queries_RHD, (void)attended_RHD;
    __trap();
#endif
}

bool takes_prefill_sm90(const struct pass &pass, const struct attention &attention)
{
    return pass.card().is_hopper && attention.params.head_dim >= 64 &&
           pass.config().page.tokens >= 8;
}

void attend_prefill_sm90(const struct pass &pass, const struct attention &attention)
{
    const struct device *device = pass.device;
    const model_shape &shape = device->config.shape;
    page_layout page = device->config.page;
    uint32_t window = attention.params.window;
    uint32_t dim = shape.head_dim, box_tokens = std::min(page.tokens, TILE_TOKENS);

    /* The warm-up records this launch, and never runs it, before there is a pool. */
    const void *pool = device->pool ? device->pool : device->workspace_block;
    uint32_t pages = std::max(device->pool_pages, 1U);
    prefill_arguments work = {tensor_map(pool, 2, true,
                                         {{64, 0, 64},
                                          {8, 2 * dim, 8},
                                          {dim / 64, 128, dim / 64},
                                          {page.bytes / (16 * dim), 16 * dim, box_tokens / 8},
                                          {pages, page.bytes, 1}}),
                              pass.batch,
                              pass.space.metadata.prefill_parts,
                              pass.sizes.prefill_parts * shape.kv_heads,
                              kv_of_layer(device->config, attention.layer),
                              window ? window : 1U << 31,
                              box_tokens,
                              pages};
    launch_shape blocks = {
        std::min(work.items, pass.card().multiprocessors), THREADS,
        uint32_t(dim == 64 ? sizeof(prefill_memory<64>) : sizeof(prefill_memory<128>))};
    with_dtype(device, [&](auto element) {
        using T = decltype(element);
        launch(device, dim == 64 ? prefill_attention_sm90<T, 64> : prefill_attention_sm90<T, 128>,
               blocks, work, pass.space.queries, pass.space.attended);
    });
}
