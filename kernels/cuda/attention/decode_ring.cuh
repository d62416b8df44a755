/* decode_ring.cuh - how a warp of decode attention brings its KV to shared memory.
 *
 * A chunk is 128 bytes of each of a run's 16 keys, or values. A warp has a ring of chunks to
 * itself, and starts the copy of a later one whenever it has read one. So copies stay in flight
 * from one row to the next, and the first ones start while the kernel before still runs.
 */
#pragma once

#include "kernels/cuda/attention/decode.cuh"

constexpr uint32_t CHUNK_ROW_BYTES = 128;
constexpr uint32_t CHUNK_BYTES = DECODE_RUN_TOKENS * CHUNK_ROW_BYTES;

/* In FP8 each lane also brings the 16 bytes around one scale of the run: a key's in the first half
 * of the warp, and a value's in the second. A smaller copy would go through L1, where it could find
 * a line from before this step's token was written. */
constexpr uint32_t SCALE_RUNS = 3;
constexpr uint32_t RUN_SCALE_BYTES = 32 * 16;

/* A warp's shared memory: chunks, then any queries, then any scales. */
struct ring_layout {
    uint32_t columns; /* the chunks that a run's keys take: a power of two */
    bool is_fp8;
    uint32_t wanted = 0;

    /* More in flight makes long steps slower, and fewer makes short ones so. */
    constexpr __host__ __device__ uint32_t chunks() const
    {
        return wanted ? wanted : columns == 1 ? 4 : columns == 2 ? 6 : 8;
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
    uint32_t reciprocal; /* UINT32_MAX / kv.block_tokens */
    const uint16_t *queries_RHD;
    uint16_t *attended_RHD;
    const float *sinks;
    bool gated;
    bool inside, hinted, lazy;
    uint32_t chunks;
};

/* Like copy_or_clear. No part of the target's address may be known to be the same for the whole
 * warp: ptxas 13 then makes an illegal instruction of it. So untested cards go without. */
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
DEVICE_INLINE uint32_t place_in_chunk(uint32_t token, uint32_t unit)
{
    return token * CHUNK_ROW_BYTES + (unit ^ (token & 6) ^ (token & 1) << 2) * 16;
}

struct token_place {
    uint32_t block;
    uint32_t token;
};

DEVICE_INLINE uint32_t row_of_run(const decode_line &line, uint32_t run)
{
    uint32_t started = 0;
#pragma unroll 4
    for (uint32_t row = lane_id(); row < line.count; row += 32)
        started += line.first_run(row) <= run;
    return __reduce_add_sync(ALL_LANES, started) - 1;
}

/* A place on the line. */
struct run_cursor {
    uint32_t index;    /* of the row in the list */
    uint32_t position; /* of the run's first token */
    uint32_t oldest;   /* the first that the row sees */
    uint32_t length;
    uint32_t settled;
    uint32_t pages;

    DEVICE_INLINE void enter(const decode_arguments &work, uint32_t row)
    {
        const decode_row &about = work.line.rows[row];
        index = row;
        length = about.length;
        settled = about.settled;
        pages = about.pages.origins[work.kv.group];
        position = first_in_window(length, work.line.listed_window);
        oldest = first_in_window(length, work.window);
    }

    DEVICE_INLINE void seek(const decode_arguments &work, uint32_t run)
    {
        enter(work, row_of_run(work.line, run));
        position += (run - work.line.first_run(index)) * DECODE_RUN_TOKENS;
    }

    DEVICE_INLINE bool ends_row() const
    {
        return position + DECODE_RUN_TOKENS >= length;
    }

    DEVICE_INLINE void advance(const decode_arguments &work)
    {
        if (ends_row())
            enter(work, index + 1);
        else
            position += DECODE_RUN_TOKENS;
    }

    DEVICE_INLINE bool sees(uint32_t token) const
    {
        return position + token >= oldest && position + token < length;
    }

    /* A token that the row doesn't see is replaced with one that it does: others may be NaN. */
    DEVICE_INLINE token_place place_of(const decode_arguments &work, uint32_t token) const
    {
        uint32_t seen = min(max(position + token, oldest), length - 1),
                 tokens = work.kv.block_tokens;
        uint32_t block = __umulhi(seen, work.reciprocal), rest = seen - block * tokens;
        return rest < tokens ? token_place{block, rest} : token_place{block + 1, rest - tokens};
    }
};

/* A run is COLUMNS chunks of keys and then as many of values. Past a head's width they are zeros.
 */
template <int COLUMNS, bool IS_FP8> struct kv_ring {
    static constexpr uint32_t RUN_CHUNKS = 2 * COLUMNS;
    static constexpr bool HOLDS_QUERIES = ring_layout{COLUMNS, IS_FP8}.holds_queries();

    const decode_arguments &work;
    char *memory;
    uint32_t kv_head;
    run_cursor next; /* the run after the one being copied */
    uint32_t runs_left;
    const uint32_t CHUNKS = work.chunks;
    const uint32_t BYTES = ring_layout{COLUMNS, IS_FP8, work.chunks}.bytes();
    const char *pool = work.batch.header->pool;
    uint32_t first_block = 0; /* lane i has the page of this one + i */
    uint32_t listed_page = 0;
    const char *keys[4] = {}; /* this lane's bytes of tokens lane / 8 + 4 i; NULL past the end */
    char *chunk = memory;
    uint64_t policy = work.hinted ? evict_first() : evict_normal();
    uint32_t copied_scales = 0;
    uint32_t read_scales = 0;

    /* A load waits behind the copies in flight, so the loop has none for most runs. */
    DEVICE_INLINE void list_pages()
    {
        first_block = next.place_of(work, 0).block;
        uint32_t block = first_block + lane_id();
        if (block * work.kv.block_tokens < next.length)
            listed_page =
                work.batch.page_ids[next.pages + block * work.kv.block_pages + work.kv.place.page];
    }

    DEVICE_INLINE uint4 &held_query(int index) const
    {
        return reinterpret_cast<uint4 *>(memory + CHUNKS * CHUNK_BYTES)[32 * index + lane_id()];
    }

    DEVICE_INLINE char *scales_of_lane(uint32_t &run) const
    {
        char *own = memory + BYTES - (run + 1) * RUN_SCALE_BYTES + lane_id() * 16;
        run = run + 1 == SCALE_RUNS ? 0 : run + 1;
        return own;
    }

    DEVICE_INLINE void begin_run()
    {
        keys[0] = nullptr;
        if (runs_left == 0)
            return;
        if (next.position + DECODE_RUN_TOKENS > next.settled || next.oldest >= next.settled)
            await_inputs();
        token_place own = next.place_of(work, lane_id() % DECODE_RUN_TOKENS);
        uint64_t page = __shfl_sync(ALL_LANES, listed_page, own.block - first_block);
        const char *head =
            pool + page * work.batch.page.bytes + work.kv.head_offset(KV_KEYS, kv_head);
        const char *key = head + own.token * work.kv.token_bytes;
#pragma unroll
        for (int i = 0; i < 4; i++)
            keys[i] = pointer_of_lane(key, lane_id() / 8 + 4 * i) + lane_id() % 8 * 16;
        if constexpr (IS_FP8)
            copy_or_clear(
                scales_of_lane(copied_scales),
                head + lane_id() / 16 * work.kv.key_to_value_bytes() +
                    fp8_scale_offset({work.kv.block_tokens, work.kv.head_dim}, own.token & ~7U));
        if (--runs_left == 0)
            return;
        bool ends_row = next.ends_row();
        next.advance(work);
        if (ends_row ||
            next.position + DECODE_RUN_TOKENS > (first_block + 32) * work.kv.block_tokens)
            list_pages();
    }

    /* Starts copying a run's chunk to the ring's current one, and moves on. */
    DEVICE_INLINE void refill(uint32_t in_run)
    {
        if (in_run == 0)
            begin_run();
        if (keys[0]) {
            uint32_t column = in_run % COLUMNS * CHUNK_ROW_BYTES;
            uint32_t offset = in_run / COLUMNS * work.kv.key_to_value_bytes() + column;
            bool exists = column + lane_id() % 8 * 16 < work.kv.token_bytes;
#pragma unroll
            for (int i = 0; i < 4; i++)
                copy_with_policy(chunk + place_in_chunk(lane_id() / 8 + 4 * i, lane_id() % 8),
                                 keys[i] + offset, exists, policy);
        }
        end_chunk_copies();
        chunk = chunk == memory + (CHUNKS - 1) * CHUNK_BYTES ? memory : chunk + CHUNK_BYTES;
    }

    DEVICE_INLINE void start()
    {
        list_pages();
#pragma unroll 1
        for (uint32_t i = 0; i < CHUNKS; i++)
            refill(i % RUN_CHUNKS);
    }

    /* Reads this lane's four places of the current chunk, which is a run's chunk `in_run`. */
    DEVICE_INLINE void take(uint32_t in_run, const uint32_t (&places)[4], uint4 (&out)[4])
    {
        if (CHUNKS == 4)
            await_chunk_copies<3>();
        else if (CHUNKS == 6)
            await_chunk_copies<5>();
        else if (CHUNKS == 8)
            await_chunk_copies<7>();
        else
            await_chunk_copies<1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] = load_if(true, chunk + places[i]);
        __syncwarp();
        refill((in_run + CHUNKS) % RUN_CHUNKS);
    }

    /* Once for each run, after its first chunk is taken and before its last. */
    DEVICE_INLINE float take_scale(const run_cursor &run)
    {
        uint32_t token = run.place_of(work, lane_id() % DECODE_RUN_TOKENS).token;
        return unpack_pair<__nv_bfloat16>(
                   reinterpret_cast<const uint16_t *>(scales_of_lane(read_scales))[token % 8])
            .x;
    }
};
