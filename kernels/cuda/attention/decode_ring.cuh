/* decode_ring.cuh - how a warp of decode attention brings its KV to shared memory.
 *
 * A chunk is 128 bytes of each of a run's 16 keys, or values. A warp has a ring of chunks to
 * itself, and starts the copy of a later one whenever it has read one. So copies stay in flight
 * from one row to the next, and the first ones start while the kernel before still runs.
 */
#pragma once

#include "kernels/cuda/attention/decode.cuh"
#include "kernels/cuda/runtime/decode_runs.cuh"

constexpr uint32_t CHUNK_ROW_BYTES = 128;
constexpr uint32_t CHUNK_BYTES = DECODE_RUN_TOKENS * CHUNK_ROW_BYTES;

/* In FP8 each lane has 16 bytes for the scales that start at one place of the run, if any do: keys'
 * in the first half of the warp, and values' in the second. A smaller copy would go through L1,
 * where it could find a line from before this step's token was written. */
constexpr uint32_t SCALE_RUNS = 4;
constexpr uint32_t RUN_SCALE_BYTES = 32 * 16;

/* A warp's shared memory: chunks, then any queries, then any scales. */
struct ring_layout {
    uint32_t columns; /* the chunks that a run's keys take: a power of two */
    bool is_fp8;

    /* More in flight makes long steps slower, and fewer makes short ones so. */
    constexpr __host__ __device__ uint32_t chunks() const
    {
        return columns == 1 ? 4 : columns == 2 ? 6 : 8;
    }

    /* The widest heads leave no registers for the queries. */
    constexpr __host__ __device__ bool holds_queries() const
    {
        return columns * CHUNK_ROW_BYTES >= MAX_HEAD_DIM * (is_fp8 ? 1 : 2);
    }

    constexpr __host__ __device__ uint32_t bytes() const
    {
        return chunks() * CHUNK_BYTES + (holds_queries() ? DECODE_HEADS * MAX_HEAD_DIM * 2 : 0) +
               (is_fp8 ? SCALE_RUNS * RUN_SCALE_BYTES : 0);
    }
};

struct decode_arguments {
    struct batch batch;
    layer_kv kv;
    decode_line line;
    uint32_t window;
    uint32_t passes; /* the warps for each KV head */
    float scale;
    run_layout layout;
    const uint16_t *queries_RHD;
};

/* Like copy_or_clear. With evict_first, reading the KV of many rows is up to 7% faster. No term of
 * the target's address may be the same variable for the whole warp: ptxas 13 then makes an illegal
 * instruction of it. So untested cards go without. */
DEVICE_INLINE void copy_with_policy(void *to, const void *from, bool exists,
                                    [[maybe_unused]] uint64_t policy)
{
#if __CUDA_ARCH__ == 900
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(exists ? 16 : 0), "l"(policy)
                 : "memory");
#else
    copy_or_clear(to, from, exists);
#endif
}

DEVICE_INLINE void end_chunk_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int LATER> DEVICE_INLINE void await_chunk_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
}

/* Where 16 bytes of a token lie in a chunk, so that the reads of keys and of values each meet
 * different banks. */
DEVICE_INLINE uint32_t byte_in_chunk(uint32_t token, uint32_t unit)
{
    return token * CHUNK_ROW_BYTES + (unit ^ (token & 6) ^ (token & 1) << 2) * 16;
}

DEVICE_INLINE uint32_t row_of_run(const decode_line &line, uint32_t run)
{
    uint32_t started = 0;
#pragma unroll 4
    for (uint32_t row = lane_id(); row < line.count; row += 32)
        started += line.first_run(row) <= run;
    return __reduce_add_sync(ALL_LANES, started) - 1;
}

/* Keeps a lane's constant in a register. ptxas would compute it anew for every run. */
DEVICE_INLINE uint32_t held(uint32_t value)
{
    return __shfl_sync(ALL_LANES, value, lane_id());
}

/* A run's bits: one for each place with a token that the row sees, since others may hold NaN, and
 * these. */
constexpr uint32_t RUN_ENDS_ROW = 1 << DECODE_RUN_TOKENS;
constexpr uint32_t RUN_IS_NEW = 2 << DECODE_RUN_TOKENS; /* this step writes some of it */

/* A row's next runs, worked out by all lanes at once. Each has a piece: what a run has of a block.
 * A load waits behind the copies in flight, so most runs must do without one. */
struct run_list {
    uint32_t row;
    uint32_t run;       /* the next one, in that row */
    uint32_t piece = 0; /* its first */
    uint32_t page = 0;
    uint32_t token = 0; /* in the block */
    uint32_t bits = 0;

    DEVICE_INLINE void fill(const decode_arguments &work)
    {
        const decode_row &about = work.line.rows[row];
        const run_layout &layout = work.layout;
        uint32_t first =
            layout.first_place(about.length, work.line.listed_window) + run * DECODE_RUN_TOKENS;
        uint32_t oldest = layout.place_of(first_in_window(about.length, work.window));
        uint32_t newest = layout.place_of(about.length - 1);
        uint32_t own = lane_id() * layout.grain(), block = (first + own) / layout.block_places;
        piece = 0;
        token = first + own - block * layout.block_places;
        if (first + own <= newest)
            page = work.batch.page_ids[about.pages.origins[work.kv.group] +
                                       block * work.kv.block_pages + work.kv.place.page];

        uint32_t start = first + own / DECODE_RUN_TOKENS * DECODE_RUN_TOKENS,
                 end = start + DECODE_RUN_TOKENS;
        auto before = [&](uint32_t place) {
            return (1U << (min(max(place, start), end) - start)) - 1;
        };
        bits = before(newest + 1) & ~before(oldest);
        if (token + layout.grain() == layout.block_places)
            bits &= layout.last_mask;
        bits |= (end > newest ? RUN_ENDS_ROW : 0) |
                (end > layout.place_of(about.settled) ? RUN_IS_NEW : 0);
    }

    DEVICE_INLINE void advance(const decode_arguments &work, bool ends_row)
    {
        piece += DECODE_RUN_TOKENS >> work.layout.grain_shift;
        row += ends_row;
        run = ends_row ? 0 : run + 1;
        if (ends_row || piece == 32)
            fill(work);
    }
};

/* Where a lane copies from, for one place of every run. Each token has `each` bytes there. */
struct run_source {
    uint32_t piece;
    uint32_t byte;

    static DEVICE_INLINE run_source of(const run_layout &layout, uint32_t place, uint32_t start,
                                       uint32_t each)
    {
        return {held(place >> layout.grain_shift),
                held(start + (place & (layout.grain() - 1)) * each)};
    }
};

/* A run is COLUMNS chunks of keys and then as many of values. Past a head's width they are zeros,
 * and so are the places that the row doesn't see. */
template <int COLUMNS, bool IS_FP8> struct kv_ring {
    static constexpr uint32_t RUN_CHUNKS = 2 * COLUMNS;
    static constexpr uint32_t CHUNKS = ring_layout{COLUMNS, IS_FP8}.chunks();
    static constexpr uint32_t BYTES = ring_layout{COLUMNS, IS_FP8}.bytes();
    static constexpr bool HOLDS_QUERIES = ring_layout{COLUMNS, IS_FP8}.holds_queries();

    /* The runs that have begun, when the first of them is about to be read. */
    static constexpr uint32_t BEGUN_RUNS = (CHUNKS + RUN_CHUNKS - 1) / RUN_CHUNKS;
    static_assert(BEGUN_RUNS < SCALE_RUNS);

    const decode_arguments &work;
    char *memory;
    uint32_t kv_head;
    run_list list;
    uint32_t runs_left;

    const char *head = work.batch.header->pool + work.kv.head_offset(KV_KEYS, kv_head);
    uint64_t policy = evict_first();
    uint32_t begun[BEGUN_RUNS] = {}; /* their bits */
    const char *keys[4] = {};        /* this lane's bytes of places lane / 8 + 4 i, in the last */

    /* Where the lane's first copy goes in the current chunk, and how its reads differ from that. */
    uint32_t target = held(byte_in_chunk(lane_id() / 8, lane_id() % 8));
    const uint32_t to_key = held(target ^ byte_in_chunk(quad_id(), lane_in_quad()));
    const uint32_t to_value = held(target ^ byte_in_chunk(2 * lane_in_quad(), quad_id()));

    const run_source key_source = source_of_keys(0);

    /* A lane brings up to eight scales, if they start at its place. */
    const uint32_t scales_together = min(work.layout.grain(), 8U);
    const uint32_t scale_place = lane_id() % DECODE_RUN_TOKENS;
    const uint32_t scale_bits =
        held(scale_place & (scales_together - 1) ? 0 : ((1 << scales_together) - 1) << scale_place);
    const run_source scale_source =
        run_source::of(work.layout, scale_place,
                       lane_id() / DECODE_RUN_TOKENS * work.kv.key_to_value_bytes() +
                           fp8_scale_offset({work.kv.block_tokens, work.kv.head_dim}, 0),
                       sizeof(__nv_bfloat16));
    uint32_t scale_target = held(16 * lane_id());
    uint32_t own_scale = held(16 * quad_id() - 14 * (quad_id() & (scales_together - 1)));

    DEVICE_INLINE run_source source_of_keys(int i) const
    {
        return run_source::of(work.layout, lane_id() / 8 + 4 * i, lane_id() % 8 * 16,
                              work.kv.token_bytes);
    }

    DEVICE_INLINE uint4 &held_query(int index) const
    {
        return reinterpret_cast<uint4 *>(memory + CHUNKS * CHUNK_BYTES)[32 * index + lane_id()];
    }

    DEVICE_INLINE char *next_scales(uint32_t &byte) const
    {
        byte = (byte + RUN_SCALE_BYTES) % (SCALE_RUNS * RUN_SCALE_BYTES);
        return memory + BYTES - SCALE_RUNS * RUN_SCALE_BYTES + byte;
    }

    DEVICE_INLINE const char *address_of(run_source source, uint32_t skipped_bytes) const
    {
        uint64_t page = __shfl_sync(ALL_LANES, list.page, list.piece + source.piece);
        return head + page * work.batch.page.bytes + (skipped_bytes + source.byte);
    }

    /* Returns its bits. */
    DEVICE_INLINE uint32_t begin_run()
    {
        if (runs_left == 0)
            return 0;
        uint32_t bits = __shfl_sync(ALL_LANES, list.bits, list.piece);
        uint32_t token = __shfl_sync(ALL_LANES, list.token, list.piece);
        keys[0] = address_of(key_source, token * work.kv.token_bytes);
#pragma unroll
        for (int i = 1; i < 4; i++)
            keys[i] = keys[0] + 4 * i * work.kv.token_bytes;
        if (work.layout.grain() < DECODE_RUN_TOKENS)
#pragma unroll
            for (int i = 1; i < 4; i++)
                keys[i] = address_of(source_of_keys(i), 0);
        if (bits & RUN_IS_NEW)
            await_inputs();
        if constexpr (IS_FP8)
            copy_with_policy(next_scales(scale_target),
                             address_of(scale_source, token * sizeof(__nv_bfloat16)),
                             bits & scale_bits, policy);
        if (--runs_left > 0)
            list.advance(work, __any_sync(ALL_LANES, bits & RUN_ENDS_ROW));
        return bits;
    }

    /* Starts copying a run's chunk to the ring's current one, and moves on. */
    DEVICE_INLINE void refill(uint32_t in_run)
    {
        if (in_run == 0) {
#pragma unroll
            for (uint32_t i = 0; i + 1 < BEGUN_RUNS; i++)
                begun[i] = begun[i + 1];
            begun[BEGUN_RUNS - 1] = begin_run();
        }
        uint32_t column = in_run % COLUMNS * CHUNK_ROW_BYTES;
        uint32_t side = in_run / COLUMNS * work.kv.key_to_value_bytes();
        uint32_t bits = column + lane_id() % 8 * 16 < work.kv.token_bytes
                            ? begun[BEGUN_RUNS - 1] >> lane_id() / 8
                            : 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            copy_with_policy(memory + (target ^ i % 2 * 64) + 4 * i * CHUNK_ROW_BYTES,
                             keys[i] + side + column, bits & 1 << 4 * i, policy);
        end_chunk_copies();
        target += target < (CHUNKS - 1) * CHUNK_BYTES ? CHUNK_BYTES : (1 - CHUNKS) * CHUNK_BYTES;
    }

    DEVICE_INLINE void start()
    {
        list.fill(work);
#pragma unroll 1
        for (uint32_t i = 0; i < CHUNKS; i++)
            refill(i % RUN_CHUNKS);
    }

    /* Of the run whose first chunk is next. */
    DEVICE_INLINE uint32_t next_bits() const
    {
        return begun[0];
    }

    /* Reads 16 bytes of four places of the current chunk, which is a run's chunk `in_run`. Of keys:
     * units q and then q + 4 of places g and g + 8. Of values: unit g of places 2q and 2q + 1, and
     * then of those + 8. */
    DEVICE_INLINE void take(uint32_t in_run, uint4 (&out)[4])
    {
        await_chunk_copies<CHUNKS - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t byte =
                in_run < COLUMNS
                    ? (target ^ to_key ^ i / 2 * 64) + i % 2 * 8 * CHUNK_ROW_BYTES
                    : (target ^ to_value ^ i % 2 * 64) + (i % 2 + i / 2 * 8) * CHUNK_ROW_BYTES;
            out[i] = load_if(true, memory + byte);
        }
        __syncwarp();
        refill((in_run + CHUNKS) % RUN_CHUNKS);
    }

    /* Of places g and g + 8. Once for each run, after its first chunk is taken and before its last.
     */
    DEVICE_INLINE void take_scales(float (&of_keys)[2], float (&of_values)[2])
    {
        const char *own = next_scales(own_scale);
        auto at = [&](int lane) {
            return unpack_pair<__nv_bfloat16>(*reinterpret_cast<const uint16_t *>(own + 16 * lane))
                .x;
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
            of_keys[i] = at(8 * i);
            of_values[i] = at(8 * i + DECODE_RUN_TOKENS);
        }
    }
};
