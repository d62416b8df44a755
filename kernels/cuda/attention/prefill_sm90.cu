/* prefill_sm90.cu - prefill attention on Hopper.
 *
 * This is FlashAttention-3's scheme over paged KV. A block takes one item of 128 queries after the
 * other. Two producer warps bring tiles of keys, and of values, into their rings by TMA, a page at
 * a time. The keys of the widest heads come as a tile for each half. Two consumer warp groups have
 * 64 queries each. They take turns at the tensor cores, so one's softmax runs during the other's
 * GEMMs.
 *
 *   a tile   [8 tokens][64 dimensions][token][128 bytes]
 */
#include "kernels/cuda/attention/prefill.cuh"
#include "kernels/cuda/runtime/sm90.cuh"
#include "kernels/cuda/runtime/wgmma.cuh"

constexpr uint32_t CONSUMER_THREADS = 2 * WARP_GROUP_THREADS,
                   THREADS = CONSUMER_THREADS + WARP_GROUP_THREADS;
static_assert(PREFILL_QUERIES == 128);

struct prefill_arguments {
    CUtensorMap map; /* [page][8 tokens][64 dimensions][token][dimension] */
    prefill_job job;
    uint32_t items;
    uint32_t box_tokens;
};

/* The first HELD_DIMS of each query are in registers. The rest is laid out like a tile. */
template <uint32_t D> struct prefill_memory {
    using item = prefill_item<PREFILL_QUERIES, D>;
    static constexpr uint32_t TOKENS = D <= 128 ? 128 : 64, TILE_DIMS = item::VALUE_DIMS;
    static constexpr uint32_t HELD_DIMS = D <= 128 ? D : 64, TILE_BYTES = TOKENS * TILE_DIMS * 2;
    static constexpr uint32_t KEY_STAGES = D <= 128 ? 3 : 2,
                              VALUE_STAGES = KEY_STAGES / item::HALVES;

    char tiles[KEY_STAGES + VALUE_STAGES][TILE_BYTES];
    char queries[PREFILL_QUERIES * (D - HELD_DIMS) * 2 + 16];
    ring_barriers barriers[2];
    mbarrier last_values;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Items are sorted by length, so the blocks take them back and forth to get even shares. */
DEVICE_INLINE uint32_t item_in_round(uint32_t round)
{
    return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

template <uint32_t D> DEVICE_INLINE ring_cursor ring_of(prefill_memory<D> &memory, kv_side side)
{
    using sizes = prefill_memory<D>;
    return {memory.barriers[side], memory.tiles[side == KV_KEYS ? 0 : sizes::KEY_STAGES],
            side == KV_KEYS ? sizes::KEY_STAGES : sizes::VALUE_STAGES, sizes::TILE_BYTES};
}

/* ---- The producers. Each lane brings one box, which is a page or a tile of one. */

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

template <uint32_t D>
DEVICE_INLINE void produce(const prefill_arguments &work, prefill_memory<D> &memory, kv_side side)
{
    using sizes = prefill_memory<D>;
    constexpr uint32_t TOKENS = sizes::TOKENS, TILE_DIMS = sizes::TILE_DIMS;
    const plain_kv &kv = work.job.kv;
    ring_cursor ring = ring_of(memory, side);
    uint32_t offset = lane_id() * work.box_tokens, cleared = 0;
    await_inputs();
    for (uint32_t round = 0; item_in_round(round) < work.items; round++) {
        typename sizes::item item(work.job, item_in_round(round));
        if (item.queries == 0)
            continue;
        uint32_t length = item.sequence.position + item.sequence.rows;
        uint32_t first_dim = side == KV_KEYS ? 0 : item.first_dim,
                 end_dim = side == KV_KEYS ? D : first_dim + TILE_DIMS;
        for (uint32_t first = item.keys.first & -work.box_tokens; first <= item.keys.latest;
             first += TOKENS) {
            /* A page outside the map reads as zeros. */
            uint32_t position = first + offset, token = kv.index_of(side, item.kv_head, position);
            uint32_t page = offset < TOKENS && position <= item.keys.latest
                                ? kv.page_of(item.origin, position)
                                : kv.pages;
            uint32_t end = min((item.keys.latest | (work.box_tokens - 1)) + 1, first + TOKENS);
            bool clears = side == KV_VALUES && end > length;
#pragma unroll 1
            for (uint32_t dim = first_dim; dim < end_dim; dim += TILE_DIMS, ring.advance()) {
                char *tile = ring.await_empty();
                mbarrier &done = clears ? memory.last_values : ring.full();
                if (lane_id() == 0)
                    done.arrive_expecting(sizes::TILE_BYTES);
                __syncwarp();
                if (offset < TOKENS)
                    tma_load(tile + offset * TILE_DIMS * 2, work.map,
                             {0, 0, dim / 64, token / 8, page}, done, evict_normal());
                if (!clears)
                    continue;
                memory.last_values.await(cleared++);
                clear_values<TILE_DIMS>(tile, length - first, end - first);
                if (lane_id() == 0)
                    ring.full().arrive();
            }
        }
    }
}

DEVICE_INLINE void release(mbarrier &empty)
{
    if (lane_id() == 0)
        empty.arrive();
}

/* ---- The consumers. A lane has two queries: element e of an array of sums is of query e / 2 % 2.
 */

/* An operand whose descriptors the compiler works out in uniform registers, where they are needed.
 * Without the shuffle it keeps them all in others, or on the stack. */
struct tile_operand {
    uint32_t low;
    uint32_t high;

    DEVICE_INLINE tile_operand(const char *tile, uint32_t dims)
    {
        uint64_t whole = operand_at(tile, 16 * dims);
        low = __shfl_sync(ALL_LANES, uint32_t(whole), 0);
        high = whole >> 32;
    }

    DEVICE_INLINE uint64_t operator+(uint32_t offset) const
    {
        return uint64_t(high) << 32 | (low + offset);
    }
};

template <typename T, uint32_t D> struct group_queries {
    using sizes = prefill_memory<D>;
    static constexpr uint32_t TOKENS = sizes::TOKENS, HELD_DIMS = sizes::HELD_DIMS,
                              STORED_DIMS = D - HELD_DIMS, VALUE_DIMS = sizes::TILE_DIMS;

    char *stored; /* the warp group's queries in shared memory */
    uint4 queries[HELD_DIMS / 16];
    float scores[TOKENS / 2];
    uint4 weights[TOKENS / 16];
    float sums[VALUE_DIMS / 2];
    float largest[2];
    float total[2]; /* over this lane's keys only */
    float fade[2];

    /* Starts loading an item's queries, once the scores of the item before are done. */
    DEVICE_INLINE void fetch(uint32_t warp, const T *low, const T *high)
    {
#pragma unroll
        for (uint32_t i = 0; i < HELD_DIMS / 16; i++)
            queries[i] = load_if(true, (i % 2 ? high : low) + i / 2 * 32 + 8 * lane_in_quad());
        if constexpr (STORED_DIMS > 0) {
            char *row = stored + warp % 4 * 32 * STORED_DIMS + quad_id() * 128;
#pragma unroll
            for (uint32_t i = 0; i < STORED_DIMS / 32; i++) {
                uint32_t octet = i % 2 * 4 + lane_in_quad();
                uint32_t dim = HELD_DIMS + i / 2 * 64 + 8 * octet;
                char *to = row + i / 2 * 1024 + (octet ^ quad_id()) * 16;
                copy_or_clear(to, low + dim);
                copy_or_clear(to + 16 * STORED_DIMS, high + dim);
            }
        }
    }

    DEVICE_INLINE void start(uint32_t warp)
    {
#pragma unroll
        for (uint32_t i = 0; i < HELD_DIMS / 16; i += 2) {
            uint4 low = transpose_in_quad(queries[i]), high = transpose_in_quad(queries[i + 1]);
            queries[i] = {low.x, high.x, low.y, high.y};
            queries[i + 1] = {low.z, high.z, low.w, high.w};
        }
#pragma unroll
        for (float &sum : sums)
            sum = 0;
        largest[0] = largest[1] = NO_SCORE;
        total[0] = total[1] = 0;
        if constexpr (STORED_DIMS > 0) {
            await_own_copies();
            publish_shared_writes();
            sync_at(4 + warp / 4, WARP_GROUP_THREADS);
        }
        pin(queries);
    }

    /* Where the 16 dimensions from 16i on are, for a descriptor. */
    static DEVICE_INLINE uint32_t step_at(uint32_t i)
    {
        return i / 4 * 64 + i % 4 * 2;
    }

    template <uint32_t FIRST, uint32_t END> DEVICE_INLINE void queue_steps(tile_operand keys)
    {
        tile_operand rest(stored, STORED_DIMS);
#pragma unroll
        for (uint32_t i = FIRST; i < END; i++)
            wgmma<TOKENS>::template shared<T>(scores, rest + step_at(i - HELD_DIMS / 16),
                                              keys + step_at(i % (VALUE_DIMS / 16)));
    }

    /* The ring's stage is full. It is left at the last tile of these keys. */
    DEVICE_INLINE void queue_scores(ring_cursor &ring)
    {
        tile_operand keys(ring.stage(), VALUE_DIMS);
        wgmma_begin();
        wgmma<TOKENS>::template registers<T, 0>(scores, queries[0], keys + 0);
#pragma unroll
        for (uint32_t i = 1; i < HELD_DIMS / 16; i++)
            wgmma<TOKENS>::template registers<T>(scores, queries[i], keys + step_at(i));
        if constexpr (STORED_DIMS > 0)
            queue_steps<HELD_DIMS / 16, VALUE_DIMS / 16>(keys);
        wgmma_commit();
        if constexpr (D > VALUE_DIMS) {
            mbarrier &first_half = ring.advance();
            keys = {ring.await_full(), VALUE_DIMS};
            wgmma_begin();
            queue_steps<VALUE_DIMS / 16, D / 16>(keys);
            wgmma_commit();
            wgmma_wait<1>();
            release(first_half);
        }
    }

    DEVICE_INLINE void queue_values(const char *tile)
    {
        tile_operand values(tile, VALUE_DIMS);
        wgmma_begin();
#pragma unroll
        for (uint32_t i = 0; i < TOKENS / 16; i++)
            wgmma<VALUE_DIMS>::template registers<T, 1, 1>(sums, weights[i],
                                                           values + i * 2 * VALUE_DIMS);
        wgmma_commit();
    }

    DEVICE_INLINE void hide_unseen(const uint32_t (&positions)[2], uint32_t first_key,
                                   uint32_t span)
    {
        uint32_t own_key = first_key + 2 * lane_in_quad();
        uint32_t behind[] = {positions[0] - own_key, positions[1] - own_key};
#pragma unroll
        for (uint32_t e = 0; e < TOKENS / 2; e++)
            if (behind[e / 2 % 2] - (e / 4 * 8 + e % 2) >= span)
                scores[e] = -INFINITY;
    }

    DEVICE_INLINE void soften(float scale)
    {
        float now[] = {largest[0], largest[1]};
#pragma unroll
        for (uint32_t e = 0; e < TOKENS / 2; e++)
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
        for (uint32_t e = 0; e < TOKENS / 2; e++) {
            scores[e] = fast_exp2(fmaf(scores[e], scale, now[e / 2 % 2]));
            total[e / 2 % 2] += scores[e];
        }
    }

    /* Call it only once the MMAs that read the previous attention weights have ended. */
    DEVICE_INLINE void take_weights()
    {
#pragma unroll
        for (uint32_t i = 0; i < TOKENS / 16; i++) {
            const float *own = &scores[8 * i];
            weights[i] = {pack_pair<T>(own[0], own[1]), pack_pair<T>(own[2], own[3]),
                          pack_pair<T>(own[4], own[5]), pack_pair<T>(own[6], own[7])};
        }
#pragma unroll
        for (uint32_t e = 0; e < VALUE_DIMS / 2; e++)
            sums[e] *= fade[e / 2 % 2];
        pin(weights);
        pin<VALUE_DIMS / 2>(sums);
    }
};

/* What a consumer's lane keeps of an item. */
struct lane_item {
    uint32_t queries; /* 0 after the block's last */
    uint32_t first_dim;
    key_range keys;
    uint32_t positions[2];
    uint32_t heads[2];
};

template <typename T, uint32_t D>
DEVICE_INLINE void consume(const prefill_arguments &work, prefill_memory<D> &memory, uint32_t warp,
                           const T *queries_RHD, T *attended_RHD)
{
    using queries = group_queries<T, D>;
    constexpr uint32_t TOKENS = queries::TOKENS, VALUE_DIMS = queries::VALUE_DIMS;
    const prefill_job &job = work.job;

    /* A warp group awaits its turn at a barrier of its own, where the other arrives. */
    uint32_t own_turn = 2 + warp / 4, other_turn = 3 - warp / 4;
    if (warp / 4 == 1)
        arrive_at(other_turn, CONSUMER_THREADS);

    ring_cursor keys = ring_of(memory, KV_KEYS), values = ring_of(memory, KV_VALUES);
    uint32_t place = 16 * warp + quad_id();
    queries mine = {};
    mine.stored = memory.queries + warp / 4 * 128 * queries::STORED_DIMS;
    uint32_t round = 0;
    auto fetch_item = [&]() -> lane_item {
        while (item_in_round(round) < work.items) {
            typename prefill_memory<D>::item item(job, item_in_round(round++));
            if (item.queries == 0)
                continue;
            uint32_t low = item.head_of(place), high = item.head_of(place + 8);
            mine.fetch(warp, queries_RHD + uint64_t(low) * D, queries_RHD + uint64_t(high) * D);
            return {item.queries,
                    item.first_dim,
                    item.keys,
                    {item.position_of(place), item.position_of(place + 8)},
                    {low, high}};
        }
#pragma unroll
        for (uint4 &unused : mine.queries)
            unused = {};
        return {};
    };

    await_inputs();
    for (lane_item item = fetch_item(); item.queries > 0;) {
        auto soften = [&](uint32_t first_key) {
            pin<TOKENS / 2>(mine.scores);
            release(keys.advance());
            if (!item.keys.all_see(first_key, TOKENS, job.span))
                mine.hide_unseen(item.positions, first_key, job.span);
            mine.soften(job.scale);
        };

        uint32_t first_key = item.keys.first & -work.box_tokens;
        mine.start(warp);
        keys.await_full();
        mine.queue_scores(keys);
        wgmma_wait<0>();
        soften(first_key);
        mine.take_weights();
        for (first_key += TOKENS; first_key <= item.keys.latest; first_key += TOKENS) {
            keys.await_full();
            sync_at(own_turn, CONSUMER_THREADS);
            mine.queue_scores(keys);
            mine.queue_values(values.await_full());
            arrive_at(other_turn, CONSUMER_THREADS);
            wgmma_wait<1>();
            soften(first_key);

            /* This returns at once. Without its loop, ptxas moves the wait ahead of the softmax. */
            pin<TOKENS / 2>(mine.scores);
            values.await_full();
            wgmma_wait<0>();
            pin<VALUE_DIMS / 2>(mine.sums);
            release(values.advance());
            mine.take_weights();
        }
        mine.queue_values(values.await_full());
        lane_item next = fetch_item();
        wgmma_wait<0>();
        pin<VALUE_DIMS / 2>(mine.sums);
        release(values.advance());
#pragma unroll
        for (int i = 0; i < 2; i++)
            store_result<VALUE_DIMS>(
                job, attended_RHD + uint64_t(item.heads[i]) * D + item.first_dim,
                place + 8 * i < item.queries ? VALUE_DIMS : 0, &mine.sums[2 * i],
                softmax_factor(job, item.heads[i], mine.largest[i], mine.total[i]));
        item = next;
    }
    if (warp / 4 == 0)
        sync_at(own_turn, CONSUMER_THREADS);
}
#endif

template <typename T, uint32_t D>
__global__ __launch_bounds__(THREADS, 1) void prefill_attention_sm90(
    const __grid_constant__ prefill_arguments work, const T *queries_RHD, T *attended_RHD)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char tile_memory[];
    auto &memory = *reinterpret_cast<prefill_memory<D> *>(tile_memory);
    if (threadIdx.x == CONSUMER_THREADS) {
        prefetch_map(work.map);
        memory.last_values.start(1);
        for (ring_barriers &barriers : memory.barriers)
            barriers.start(CONSUMER_THREADS / 32);
    }
    __syncthreads();
    let_next_kernel_start();

    /* The producers' warp group gives most of its registers to the consumers. */
    uint32_t warp = uniform_warp_id();
    if (warp < CONSUMER_THREADS / 32) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(work, memory, warp, queries_RHD, attended_RHD);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp < CONSUMER_THREADS / 32 + 2)
            produce(work, memory, kv_side(warp % 2));
    }
#else
    (void)work, (void)queries_RHD, (void)attended_RHD;
    __trap();
#endif
}

bool takes_prefill_sm90(const struct pass &pass, uint32_t head_dim, uint32_t page_tokens)
{
    return pass.card().is_hopper && head_dim >= 64 && !(head_dim & (head_dim - 1)) &&
           page_tokens >= 8;
}

void prefill_sm90(const struct pass &pass, const prefill_job &job)
{
    with_head_width(pass, job.head_dim, [&](auto element, auto width) {
        constexpr uint32_t D = width();
        using memory = prefill_memory<D>;
        const plain_kv &kv = job.kv;
        uint32_t box_tokens = std::min(kv.page_tokens, memory::TOKENS);
        CUtensorMap map = tensor_map(kv.start, 2, true,
                                     {{64, 0, 64},
                                      {8, 2 * D, 8},
                                      {D / 64, 128, memory::TILE_DIMS / 64},
                                      {2 * kv.heads * kv.page_tokens / 8, 16 * D, box_tokens / 8},
                                      {kv.pages, kv.page_bytes, 1}});
        prefill_arguments work = {map, job, memory::item::count(job), box_tokens};
        launch(pass.device, prefill_attention_sm90<decltype(element), D>,
               {std::min(work.items, job.multiprocessors), THREADS, sizeof(memory)}, work,
               pass.space.queries, pass.space.attended);
    });
}
