/* side_shrink_sm90.cuh - A x beside the main loop of a fused GEMM's first tile.
 *
 * B t is needed only at a tile's end, and until then the helper warps and the memory of the staged
 * sums are free. Each helper fills a slot there. Between steps of their main loop, the consumers
 * multiply the slots that are full: a piece's rows are wgmma's first operand, and the ranks of all
 * stacked projections its N. The helpers can't, since wgmma starves mma. They finish the sums.
 * Where a piece is in several parts, the last block to finish one adds them up in order.
 *
 * Blocks take parts from a counter, so none ever waits for a block that has not started.
 *
 *   a slot   for each of a few turns: a tile of each projection's A, then those columns of x
 *
 * With a low piece or a short stack, wgmma reads on into what follows, for sums that nobody uses.
 */
#pragma once

#include "kernels/cuda/gemm/pipeline_sm90.cuh"
#include "kernels/cuda/lora/shrink.cuh"

constexpr uint32_t HELPER_WARPS = 3, HELPER_THREADS = 32 * HELPER_WARPS;
constexpr uint32_t STACKED_RANKS = MAX_STACKED * TILE_ROWS;
constexpr uint32_t LEAST_SLOT_BYTES = (STACKED_RANKS + LONG_PIECE_ROWS) * SLAB_ROW_BYTES;
constexpr uint32_t STEPS_BETWEEN_LOOKS = 2; /* for full slots */
constexpr uint32_t PART_SUMS = LONG_PIECE_ROWS * STACKED_RANKS;
static_assert(MOST_SPLIT_PIECES * PART_SUMS <= MOST_SHRINK_PARTS * TILE_ROWS * TILE_ROWS);

struct __align__(8) slot_contents
{
    uint8_t turns; /* of wgmma, over 64 columns each */
    bool ends_part;
    uint16_t x_offset;
    uint32_t turn_bytes; /* 0 once the block has no more parts */
};

struct side_shrink_memory {
    segment_band piece;
    piece_factor factors[MAX_STACKED];
    uint32_t taken;
    uint32_t arrived;
    uint32_t is_full[2][2];
    slot_contents contents[HELPER_WARPS];
    mbarrier full[HELPER_WARPS];
    mbarrier empty[HELPER_WARPS];
    mbarrier summed;

    DEVICE_INLINE void start()
    {
        for (uint32_t i = 0; i < HELPER_WARPS; i++) {
            full[i].start(32 + 1); /* each lane's copies, and the contents */
            empty[i].start(CONSUMER_WARPS);
        }
        summed.start(CONSUMER_THREADS);
    }
};

template <typename T> struct side_shrink {
    shrink_arguments<T> work;
    const segment_band *pieces;
    uint32_t low_stride;
    uint32_t slot_bytes;
    uint32_t readers; /* the warps of the grid that read `low`; 0 if this kernel doesn't make it */

    /* These come round to 0 with their last use. */
    uint32_t *taken;
    uint32_t *finished;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr uint32_t HELPER_BARRIER = 2;

    /* A part's sums come back in a slot for each consumer warp group, as [row][rank]. */
    static constexpr uint32_t SUMS_STRIDE = STACKED_RANKS + 8;
    static_assert(LONG_PIECE_ROWS * SUMS_STRIDE * sizeof(float) <= LEAST_SLOT_BYTES);

    /* A low piece of a lone projection is folded: three tiles take the places of three projections,
     * each with its own 16 of wgmma's rows. */
    DEVICE_INLINE uint32_t folds_of(const segment_band &piece) const
    {
        return work.stacked == 1 && piece.rows <= 16 ? MAX_STACKED : 1;
    }

    /* ---- The helpers. `fills` counts the block's, which go to the slots in turn. */

    DEVICE_INLINE void fill_slots(const segment_band &piece, uint32_t helper, uint32_t &fills,
                                  char *slots, side_shrink_memory &memory) const
    {
        uint32_t lane = lane_id(), row = lane / 8, tiles = tile_count(work.width);
        uint32_t end = (piece.part + 1) * tiles / piece.parts,
                 first = piece.part * tiles / piece.parts;
        uint32_t folds = folds_of(piece), factors = folds * work.stacked;
        uint32_t x_offset = factors * TILE_ROWS * SLAB_ROW_BYTES,
                 x_rows = 16 * (folds - 1) + (piece.rows + 7) / 8 * 8,
                 turn_bytes = x_offset + x_rows * SLAB_ROW_BYTES;
        uint32_t slot_tiles = min(slot_bytes / turn_bytes, 32U / MAX_STACKED) * folds;
        piece_factor factor = memory.factors[lane % work.stacked];
        const T *x = work.x_RK + uint64_t(piece.first_row + row) * work.width;
        auto place = [&](uint32_t first_row) { /* in TMA's swizzle */
                                               return (first_row + row) * SLAB_ROW_BYTES +
                                                      (lane ^ (first_row + row)) % 8 * 16;
        };

#pragma unroll 1
        for (; first < end; first += slot_tiles, fills++) {
            if (fills % HELPER_WARPS != helper)
                continue;
            uint32_t count = min(slot_tiles, end - first);
            const T *found = work.x_RK; /* any address will do for a tile with no ranks */
            uint32_t own_height = lane < count * work.stacked ? factor.height : 0;
            if (own_height > 0) {
                found = packed_version{work.batch, piece.first_page_id}.tile<T>(
                    factor.a, factor.rank, work.width, piece.index, first + lane / work.stacked);
                prefetch(found, factor.height * TILE_COLUMNS * sizeof(T));
            }
            await_inputs();
            memory.empty[helper].await(fills / HELPER_WARPS - 1);
            char *to = slots + helper * slot_bytes;
            uint32_t turns = 0;
#pragma unroll 1
            for (uint32_t tile = 0, source = 0; tile < count; turns++, to += turn_bytes) {
#pragma unroll 1
                for (uint32_t i = 0; i < factors; i++, source++) {
                    const T *a = pointer_of_lane(found, source) + 8 * lane;
                    uint32_t height = __shfl_sync(ALL_LANES, own_height, source);
#pragma unroll
                    for (uint32_t j = 0; j < TILE_ROWS; j += 4)
                        copy_or_clear(to + i * TILE_ROWS * SLAB_ROW_BYTES + place(j),
                                      a + j * TILE_COLUMNS, j + row < height);
                }
#pragma unroll 1
                for (uint32_t i = 0; i < folds; i++, tile++) {
                    uint32_t column = (first + tile) * TILE_COLUMNS + lane % 8 * 8;
                    const T *from = x + min(column, work.width - 8);
                    bool exists = column < work.width && tile < count;
                    char *own = to + x_offset + 16 * i * SLAB_ROW_BYTES;
#pragma unroll 2
                    for (uint32_t j = row; j < piece.rows;
                         j += 8, from += 8 * work.width, own += 8 * SLAB_ROW_BYTES) {
                        copy_or_clear(own + place(0), from, exists);
                        if (j + 4 < piece.rows)
                            copy_or_clear(own + place(4), from + 4 * work.width, exists);
                    }
                }
            }
            hand_over({uint8_t(turns), false, uint16_t(x_offset), turn_bytes}, helper, memory);
        }

        /* The consumers may write their sums once all of them have read all slots. */
        if (fills % HELPER_WARPS == helper) {
            memory.empty[helper].await(fills / HELPER_WARPS - 1);
            if (fills > 0)
                memory.empty[(fills - 1) % HELPER_WARPS].await((fills - 1) / HELPER_WARPS);
            hand_over({0, true, 0, turn_bytes}, helper, memory);
        }
        fills++;
    }

    static DEVICE_INLINE void hand_over(slot_contents contents, uint32_t slot,
                                        side_shrink_memory &memory)
    {
        if (lane_id() == 0) {
            memory.contents[slot] = contents;
            memory.full[slot].arrive();
        }
        memory.full[slot].arrive_after_copies();
    }

    /* Whether this block is the last at a piece. If so, it sees what the others wrote. */
    static DEVICE_INLINE bool is_last(uint32_t *counter, uint32_t parts, uint32_t thread,
                                      side_shrink_memory &memory)
    {
        sync_at(HELPER_BARRIER, HELPER_THREADS);
        if (thread == 0)
            asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                         : "=r"(memory.arrived)
                         : "l"(counter), "r"(parts - 1)
                         : "memory");
        sync_at(HELPER_BARRIER, HELPER_THREADS);
        return memory.arrived == parts - 1;
    }

    /* A thread takes four ranks of one projection, in every eighth row. Returns whether the piece
     * has its `low`. */
    DEVICE_INLINE bool finish(const segment_band &piece, uint32_t first_part, uint32_t thread,
                              const char *slots, side_shrink_memory &memory) const
    {
        constexpr uint32_t ROW_THREADS = STACKED_RANKS / 4, TURNS = LONG_PIECE_ROWS / 8;
        static_assert(HELPER_THREADS == 8 * ROW_THREADS);
        uint32_t row = thread / ROW_THREADS, rank = thread % ROW_THREADS * 4;
        uint32_t projection = rank / TILE_ROWS,
                 turns = projection < work.stacked ? (piece.rows + 7 - row) / 8 : 0;
        auto *parts = reinterpret_cast<float4 *>(work.parts + first_part * PART_SUMS) + thread;
        auto *own = reinterpret_cast<const float *>(slots) + row * SUMS_STRIDE + rank;
        float4 sums[TURNS];
#pragma unroll
        for (float4 &sum : sums)
            sum = {};
#pragma unroll 1
        for (uint32_t share = 0; share < 2 * folds_of(piece); share++) {
            const float *from = own + share % 2 * slot_bytes / sizeof(float) +
                                share / 2 * (16 * SUMS_STRIDE + TILE_ROWS);
#pragma unroll
            for (uint32_t i = 0; i < TURNS; i++)
                if (i < turns)
                    add_to(sums[i], *reinterpret_cast<const float4 *>(from + 8 * i * SUMS_STRIDE));
        }
        if (piece.parts > 1) {
#pragma unroll
            for (uint32_t i = 0; i < TURNS; i++) {
                if (i < turns)
                    parts[(piece.part * TURNS + i) * HELPER_THREADS] = sums[i];
                sums[i] = {};
            }
            if (!is_last(&work.parts_done[first_part], piece.parts, thread, memory))
                return false;
#pragma unroll 1
            for (uint32_t part = 0; part < piece.parts; part++, parts += TURNS * HELPER_THREADS) {
                float4 terms[TURNS];
#pragma unroll
                for (uint32_t i = 0; i < TURNS; i++)
                    terms[i] = i < turns ? __ldcg(parts + i * HELPER_THREADS) : float4{};
#pragma unroll
                for (uint32_t i = 0; i < TURNS; i++)
                    add_to(sums[i], terms[i]);
            }
        }
        float scale = memory.factors[projection].scale;
        T *low = work.low + projection * low_stride + (piece.first_low + row) * TILE_ROWS +
                 rank % TILE_ROWS;
#pragma unroll
        for (uint32_t i = 0; i < TURNS; i++)
            if (i < turns)
                *reinterpret_cast<uint2 *>(low + 8 * i * TILE_ROWS) = {
                    pack_pair<T>(scale * sums[i].x, scale * sums[i].y),
                    pack_pair<T>(scale * sums[i].z, scale * sums[i].w)};
        return true;
    }

    /* All helpers call it. The last one finds the parts, since the others come from finding B. */
    DEVICE_INLINE void supply(uint32_t helper, char *slots, side_shrink_memory &memory) const
    {
        uint32_t all = work.batch.header->pieces, lane = lane_id(), fills = 0;
#pragma unroll 1
        for (uint32_t summed = 0;;) {
            if (helper == HELPER_WARPS - 1) {
                uint32_t at = lane == 0 ? memory.taken = atomicInc(taken, all + gridDim.x - 1) : 0;
                at = __shfl_sync(ALL_LANES, at, 0);
                if (at < all && lane < MAX_STACKED) {
                    segment_band piece = pieces[at];
                    memory.factors[lane] =
                        factor_of(work.batch, piece, work.module + min(lane, work.stacked - 1));
                    if (lane == 0)
                        memory.piece = piece;
                }
            }
            sync_at(HELPER_BARRIER, HELPER_THREADS);
            uint32_t at = memory.taken;
            if (at >= all)
                break;
            segment_band piece = memory.piece;
            bool has_ranks =
                memory.factors[0].height | memory.factors[1].height | memory.factors[2].height;
            if (has_ranks)
                fill_slots(piece, helper, fills, slots, memory);
            await_inputs();
            uint32_t done = 1;
            if (has_ranks) {
                memory.summed.await(summed++);
                done =
                    piece.parts * finish(piece, at - piece.part, 32 * helper + lane, slots, memory);
            }
            sync_at(HELPER_BARRIER, HELPER_THREADS);
            if (helper == 0 && lane == 0 && done > 0)
                asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(finished), "r"(done)
                             : "memory");
        }
        if (fills % HELPER_WARPS == helper)
            hand_over({}, helper, memory);
    }

    /* Each reader calls it once, after await_inputs() and before it reads. */
    DEVICE_INLINE void await_all() const
    {
        if (lane_id() == 0) {
            uint32_t all = work.batch.header->pieces;
            for (uint32_t seen = 0; seen < all; __nanosleep(seen < all ? 100 : 0))
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                             : "=r"(seen)
                             : "l"(finished)
                             : "memory");
            atomicInc(finished, all + readers - 1);
        }
        __syncwarp();
    }

    /* ---- The consumers. Each warp group takes half of the columns, so neither falls behind. */

    struct multiplier {
        bool is_busy;
        uint32_t fills = 0;
        uint32_t looks = 0;
    };

    /* Multiplies the slots that are full or, if it `waits`, all that will be. `kept` has
     * the sums between slots, and starts as zeros. */
    template <typename Kept, int SUMS>
    DEVICE_INLINE void multiply(multiplier &own, Kept (&kept)[SUMS], const consumer &me, bool waits,
                                char *slots, side_shrink_memory &memory) const
    {
#pragma unroll 1
        for (;; own.fills++) {
            uint32_t slot = own.fills % HELPER_WARPS, phase = own.fills / HELPER_WARPS;
            if (!waits) { /* all four warps have to do the same */
                uint32_t &is_full = memory.is_full[me.half()][own.looks++ % 2];
                if (threadIdx.x % WARP_GROUP_THREADS == 0)
                    is_full = memory.full[slot].has_ended(phase);
                me.sync_half();
                if (!__shfl_sync(ALL_LANES, is_full, 0))
                    return;
            }
            memory.full[slot].await(phase);
            slot_contents contents = memory.contents[slot];
            uint32_t tiles = __shfl_sync(ALL_LANES, contents.turns, 0),
                     step = __shfl_sync(ALL_LANES, contents.turn_bytes / 16, 0);
            if (step == 0)
                break;
            publish_shared_writes();
            uint64_t a = operand_at(slots + slot * slot_bytes) + 4 * me.half();
            uint32_t to_x = __shfl_sync(ALL_LANES, contents.x_offset / 16, 0);
            float sums[SUMS];
#pragma unroll
            for (uint32_t i = 0; i < SUMS; i++)
                sums[i] = kept[i];
            pin<SUMS>(sums);
#pragma unroll 1
            for (; tiles > 0; tiles--, a += step) {
                wgmma_begin();
#pragma unroll
                for (uint32_t i = 0; i < 2; i++)
                    wgmma<STACKED_RANKS>::shared<T>(sums, a + to_x + 2 * i, a + 2 * i);
                wgmma_commit();
            }
            wgmma_wait<0>();
            pin<SUMS>(sums);
            __syncwarp();
            if (lane_id() == 0)
                memory.empty[slot].arrive();
            if (contents.ends_part) {
                float *to = reinterpret_cast<float *>(slots + me.half() * slot_bytes) +
                            (me.warp % 4 * 16 + quad_id()) * SUMS_STRIDE + 2 * lane_in_quad();
#pragma unroll
                for (uint32_t i = 0; i < SUMS; i += 2) {
                    *reinterpret_cast<float2 *>(to + i / 2 % 2 * 8 * SUMS_STRIDE +
                                                i / 4 * 8) = {sums[i], sums[i + 1]};
                    sums[i] = sums[i + 1] = 0;
                }
                memory.summed.arrive();
            }
#pragma unroll
            for (uint32_t i = 0; i < SUMS; i++)
                kept[i] = sums[i];
        }
        own.is_busy = false;
    }
#endif
};

/* For `readers` warps, and in `bytes` of shared memory. Parts are taken before the kernel ahead has
 * ended, so GEMMs take turns at several counters for that. */
template <typename T>
side_shrink<T> side_shrink_for(const struct pass &pass, const gemm_job &job, uint32_t readers,
                               uint32_t bytes)
{
    uint32_t *counters = pass.space.low_parts_done + MOST_SHRINK_PARTS;
    return {shrink_arguments_for<T>(pass, job),
            pass.space.metadata.all.pieces,
            segment_lists_for(pass, job).low_stride,
            bytes / HELPER_WARPS / 1024 * 1024,
            readers,
            counters + 1 + pass.device->fused_gemms++ % (SHRINK_COUNTERS - 1),
            counters};
}
