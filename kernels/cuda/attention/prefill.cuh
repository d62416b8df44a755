/* prefill.cuh - what the kernels of prefill attention share.
 *
 * A query is a (token, head of the group) pair, so that a group shares each read of K and V. An
 * item is what a block takes at a time: consecutive queries of one sequence and one KV head, and up
 * to MOST_VALUE_DIMS of their results.
 */
#pragma once

#include "kernels/cuda/runtime/kv.cuh"

/* The sums of more dimensions don't fit in registers. So each half of a wider head is an item, and
 * works out all the scores for itself. */
constexpr uint32_t MOST_VALUE_DIMS = 256;

/* Some heads of a layer's KV in 16 bits, in the pool or widened. A page is
 * [side][head][token][dimension]. */
struct plain_kv {
    const char *start; /* of the layer's part of page 0 */
    uint32_t pages;
    uint32_t page_bytes;
    uint32_t page_tokens;     /* a power of two */
    const uint32_t *page_ids; /* NULL if widened: the pages are then in order */
    uint32_t block_pages;
    cache_group group;
    uint32_t first_head;
    uint32_t heads;

    DEVICE_INLINE uint32_t page_of(uint32_t origin, uint32_t position) const
    {
        uint32_t index = origin + (position >> (__ffs(page_tokens) - 1)) * block_pages;
        return page_ids ? page_ids[index] : index;
    }

    /* Among the keys and values of its page. */
    DEVICE_INLINE uint32_t index_of(kv_side side, uint32_t head, uint32_t position) const
    {
        return (side * heads + head) * page_tokens + (position & (page_tokens - 1));
    }
};

/* The work of one launch. */
struct prefill_job {
    plain_kv kv;
    const prefill_part *parts;
    uint32_t part_count;
    uint32_t spread; /* this layer's queries for each query of a part */
    uint32_t heads;
    uint32_t group; /* query heads for each KV head */
    uint32_t head_dim;
    uint32_t span; /* a query sees the keys that are less than this behind it */
    float scale;   /* of the scores, to units of log 2 */
    bool gated;
    const float *sinks;
    uint32_t multiprocessors; /* that it may take, on Hopper */
};

/* The positions that matter to an item. */
struct key_range {
    uint32_t first;    /* that a query sees */
    uint32_t earliest; /* of the queries */
    uint32_t latest;

    DEVICE_INLINE bool all_see(uint32_t first_key, uint32_t keys, uint32_t span) const
    {
        return first_key + keys - 1 <= earliest && latest - first_key < span;
    }
};

/* For a kernel whose items have QUERIES queries, in heads of up to D. */
template <uint32_t QUERIES, uint32_t D> struct prefill_item {
    static constexpr uint32_t VALUE_DIMS = D < MOST_VALUE_DIMS ? D : MOST_VALUE_DIMS;
    static constexpr uint32_t HALVES = D / VALUE_DIMS, CUTS = PREFILL_QUERIES / QUERIES;

    const prefill_job &job;
    step_sequence sequence;
    uint32_t origin;  /* of its pages */
    uint32_t kv_head; /* among those of job.kv */
    uint32_t first_dim;
    uint32_t first_query;
    uint32_t queries; /* 0 past the end of a sequence's last part */
    key_range keys;

    static uint32_t count(const prefill_job &job)
    {
        return job.part_count * job.spread * CUTS * job.kv.heads * HALVES;
    }

    DEVICE_INLINE prefill_item(const prefill_job &own_job, uint32_t item) : job(own_job)
    {
        uint32_t cuts = job.spread * CUTS, cut = item / HALVES / job.kv.heads;
        const prefill_part &part = job.parts[cut / cuts];
        sequence = part.sequence;
        origin = (job.kv.page_ids ? part.pages : part.widened).origins[job.kv.group];
        kv_head = item / HALVES % job.kv.heads;
        first_dim = item % HALVES * VALUE_DIMS;
        first_query = part.first_query * job.spread + (cuts - 1 - cut % cuts) * QUERIES;
        queries = min(max(sequence.rows * job.group, first_query) - first_query, QUERIES);
        uint32_t earliest = position_of(0);
        keys = {earliest >= job.span ? earliest - job.span + 1 : 0, earliest, position_of(QUERIES)};
    }

    /* Places past the end repeat the last query: what lies beyond may be NaN. */
    DEVICE_INLINE uint32_t query_at(uint32_t place) const
    {
        return first_query + min(place, queries - 1);
    }

    DEVICE_INLINE uint32_t position_of(uint32_t place) const
    {
        return sequence.position + query_at(place) / job.group;
    }

    /* In heads, from the start of the step's queries. */
    DEVICE_INLINE uint32_t head_of(uint32_t place) const
    {
        return (sequence.first_row + query_at(place) / job.group) * job.heads +
               (job.kv.first_head + kv_head) * job.group + query_at(place) % job.group;
    }
};

/* Until this thread's copy_or_clear calls have ended. */
DEVICE_INLINE void await_own_copies()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* What one query's sums are multiplied by. The whole warp calls it, with each lane's own total. */
DEVICE_INLINE float softmax_factor(const prefill_job &job, uint32_t head, float largest,
                                   float total)
{
    total = lanes_sum<1, 2>(total);
    if (job.sinks)
        total += fast_exp2(job.sinks[head % job.heads] * LOG2_E - largest * job.scale);
    return 1 / total;
}

/* Word j of lane q in a quad becomes word q of lane j. So a lane can move 16 bytes of a row, where
 * an MMA gives it 4 of each 16. */
DEVICE_INLINE uint4 transpose_in_quad(uint4 words)
{
    auto trade = [](uint32_t bit, uint32_t &low, uint32_t &high) {
        bool is_high = lane_in_quad() & bit;
        uint32_t theirs = __shfl_xor_sync(ALL_LANES, is_high ? low : high, bit);
        low = is_high ? theirs : low;
        high = is_high ? high : theirs;
    };
    trade(1, words.x, words.y);
    trade(1, words.z, words.w);
    trade(2, words.x, words.z);
    trade(2, words.y, words.w);
    return words;
}

/* Stores the first `dims` dimensions of a quad's query over their gates, if there are any. The lane
 * has its two of each eight at sums[4j] and sums[4j + 1]. The whole warp calls it. */
template <uint32_t MOST_DIMS, typename T>
DEVICE_INLINE void store_result(const prefill_job &job, T *out, uint32_t dims, float *sums,
                                float factor)
{
    uint32_t first = 8 * lane_in_quad();
    if (job.gated) {
        uint4 gates[MOST_DIMS / 32];
#pragma unroll
        for (uint32_t i = 0; i < MOST_DIMS / 32; i++)
            gates[i] = load_if(first + 32 * i < dims, out + first + 32 * i);
#pragma unroll
        for (uint32_t i = 0; i < MOST_DIMS / 32; i++) {
            octet own = unpack<T>(transpose_in_quad(gates[i]));
#pragma unroll
            for (uint32_t j = 0; j < 8; j++) {
                float &sum = sums[16 * i + j / 2 * 4 + j % 2];
                sum = __fdividef(sum, 1 + fast_exp2(-LOG2_E * own.at[j]));
            }
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < MOST_DIMS / 32; i++) {
        octet own;
#pragma unroll
        for (uint32_t j = 0; j < 8; j++)
            own.at[j] = sums[16 * i + j / 2 * 4 + j % 2] * factor;
        uint4 words = transpose_in_quad(pack<T>(own));
        if (first + 32 * i < dims)
            *reinterpret_cast<uint4 *>(out + first + 32 * i) = words;
    }
}

/* Calls work(T(), constant<D>()) with D the least of the kernels' widths that holds the head. */
template <typename Work> void with_head_width(const struct pass &pass, uint32_t head_dim, Work work)
{
    with_dtype(pass.device, [&](auto element) {
        if (head_dim <= 64)
            work(element, constant<64>());
        else if (head_dim <= 128)
            work(element, constant<128>());
        else if (head_dim <= 256)
            work(element, constant<256>());
        else
            work(element, constant<512>());
    });
}

/* The blocks of WIDENED_TOKENS that hold what a sequence's rows may see in a KV group. */
struct block_range {
    uint32_t first;
    uint32_t count;
};

SHARED_INLINE block_range widened_blocks(step_sequence sequence, cache_group group, uint32_t window)
{
    cache_shape widened = {WIDENED_TOKENS, {1, 1, 0}, window};
    return {cache_first_block(&widened, group, sequence.position),
            cache_step_pages(&widened, group, sequence.position, sequence.rows)};
}

/* What one multiprocessor would take for a layer's items. */
struct prefill_cost {
    uint32_t items;
    double total_us;
    double longest_us;

    double us_on(uint32_t multiprocessors) const
    {
        return std::max(total_us / items * divide_up(items, multiprocessors), longest_us);
    }
};

/* prefill.cu. A kernel that can't keep to some of the multiprocessors has no items here. */
prefill_cost estimate_prefill(const struct pass &pass, const struct attention &attention);
void attend_prefill(const struct pass &pass, const struct attention &attention,
                    uint32_t multiprocessors);

/* widen.cu: fills the pages of job.kv from the layer's KV in FP8. */
void widen_kv(const struct pass &pass, const layer_kv &from, const prefill_job &job);

/* prefill_mma.cu */
void prefill_mma(const struct pass &pass, const prefill_job &job);

/* prefill_sm90.cu: the same, for the cards, heads and pages that it takes. */
bool takes_prefill_sm90(const struct pass &pass, uint32_t head_dim, uint32_t page_tokens);
void prefill_sm90(const struct pass &pass, const prefill_job &job);
