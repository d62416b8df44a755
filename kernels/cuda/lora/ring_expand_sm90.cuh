/* ring_expand_sm90.cuh - B t as further steps of a GEMM's main loop, so that an output is written
 * once.
 *
 * While the main loop runs, a producer warp for each half of the tile looks up the bands of the
 * tile's rows. Then those two take over the ring, and pack as many bands into each stage as fit.
 * They copy with cp.async, since TMA takes too long to start so many small copies.
 *
 *   half a stage   the bands' tiles of B, then `low` of their rows, which lie side by side
 *
 * The consumers add each band by mma, eight rows at a time, with zeros for the rows of other
 * adapters. Those stay as they are because B is finite, which an import checks. One warp does all
 * of a tile's bands in turn, so both sides take several at a time, without branches between them.
 */
#pragma once

#include "kernels/cuda/gemm/pipeline_sm90.cuh"
#include "kernels/cuda/lora/expand.cuh"

constexpr uint32_t MOST_STAGE_BANDS = 8;
constexpr uint32_t B_TILE_BYTES = TILE_ROWS * TILE_COLUMNS * 2, LOW_ROW_BYTES = TILE_ROWS * 2;

struct __align__(8) staged_band
{
    uint16_t first_row; /* in the tile */
    uint16_t rows;      /* 0 where the half's module has no such band */
    uint32_t low_offset;
};

struct ring_expand_memory {
    staged_band bands[2][MOST_STAGES][MOST_STAGE_BANDS];
    uint32_t counts[MOST_STAGES];
    uint32_t counts_after[MOST_STAGES]; /* in the tile's further stages */

    /* A stage of bands is ready when its barrier here has ended a phase too. Each lane of the two
     * warps arrives once for its stores and once for its copies. */
    mbarrier ready[MOST_STAGES];
    uint32_t used_stages; /* by the last tile's bands */

    DEVICE_INLINE void start()
    {
        for (mbarrier &barrier : ready)
            barrier.start(2 * 64);
    }
};

/* A range of the metadata's segment bands. */
struct band_range {
    uint32_t first;
    uint32_t end;
};

template <typename T> struct ring_expand {
    struct batch batch;
    const segment_band *bands;
    const T *low;
    uint32_t low_stride; /* from one projection's to the next */
    uint32_t module;
    uint32_t outputs;
    stacking widths;
    bool wanted;
    uint32_t knob = 0;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    /* The splits of a tile share out its bands. */
    DEVICE_INLINE band_range range_of(const gemm_tile &tile, uint32_t splits) const
    {
        if (tile.listed)
            return {tile.listed->first_band, tile.listed->first_band + tile.listed->bands};
        uint32_t end_row = wanted ? min(tile.first_row + tile.rows, batch.header->rows) : 0;
        if (end_row <= tile.first_row)
            return {};
        const cuda_row &last = batch.rows[end_row - 1];
        uint32_t first = batch.rows[tile.first_row].first_segment_band,
                 count = last.first_segment_band + last.bands - first;
        return {first + count * tile.split / splits, first + count * (tile.split + 1) / splits};
    }

    /* One lane's band. */
    struct found_band {
        const T *b;
        uint32_t low; /* in rows, for the first projection */
        uint32_t height;
        uint32_t first_row;
        uint32_t rows; /* 0 past the range's end */
    };

    DEVICE_INLINE found_band find(const gemm_pipeline &line, const gemm_tile &tile, uint32_t half,
                                  band_range range) const
    {
        found_band found = {low}; /* any address will do for a tile with no ranks */
        if (range.first + lane_id() >= range.end)
            return found;
        segment_band band = bands[range.first + lane_id()];
        uint32_t first_row = max(band.first_row, tile.first_row),
                 output = line.first_output(tile, half);
        found.first_row = first_row - tile.first_row;
        found.rows = min(band.first_row + band.rows, tile.first_row + tile.rows) - first_row;
        found.low = band.first_low + first_row - band.first_row;
        stacked_part part = widths.part_at(output);
        uint32_t column = output - part.first_column;
        if (output >= outputs || column % TILE_COLUMNS != 0)
            return found; /* the second block of a pair, past the last tile */
        found.height = find_tile_of_b(batch, band, module + band.module_offset + part.index,
                                      part.width, column / TILE_COLUMNS, found.b);
        if (found.height > 0 && !(knob & 1))
            prefetch(found.b, found.height * TILE_COLUMNS * sizeof(T));
        return found;
    }

    /* Against bank conflicts, some ranks of a staged tile have their halves swapped. */
    static DEVICE_INLINE uint32_t place_in_b(uint32_t rank, uint32_t octet)
    {
        return 16 * (8 * rank + (octet ^ (rank & 4)));
    }

    /* Fills at least one stage with the lanes' bands, of `left` in all, and returns how many. What
     * fits doesn't depend on heights, so both warps, and both blocks of a pair, fill equally many.
     */
    DEVICE_INLINE uint32_t load(const found_band &band, uint32_t left, const T *own_low,
                                uint32_t half, ring_cursor &ring, ring_expand_memory &memory) const
    {
        uint32_t lane = lane_id(), low_end = band.low + band.rows, room = ring.stage_bytes / 2;
        uint32_t gaps = __ballot_sync(ALL_LANES, band.low != __shfl_up_sync(ALL_LANES, low_end, 1));
        uint32_t stages = 0, lanes = __popc(__ballot_sync(ALL_LANES, band.rows > 0));
        for (uint32_t first = 0; first < lanes || stages == 0; stages++, ring.advance()) {
            uint32_t place = lane - first, first_low = __shfl_sync(ALL_LANES, band.low, first);
            bool fits = place < MOST_STAGE_BANDS && band.rows > 0 &&
                        (gaps >> first >> 1 & ((1U << place) - 1)) == 0 &&
                        (place + 1) * B_TILE_BYTES + (low_end - first_low) * LOW_ROW_BYTES <= room;
            uint32_t count = __popc(__ballot_sync(ALL_LANES, fits));
            uint32_t low_bytes =
                (__shfl_sync(ALL_LANES, low_end, first + max(count, 1) - 1) - first_low) *
                LOW_ROW_BYTES;
            char *to = ring.await_empty() + half * room;
            if (fits)
                memory.bands[half][ring.slot][place] = {
                    uint16_t(band.first_row), uint16_t(band.height ? band.rows : 0),
                    count * B_TILE_BYTES + (band.low - first_low) * LOW_ROW_BYTES};
#pragma unroll 4
            for (uint32_t i = 0; i < (knob & 2 ? 0 : count); i++) {
                const T *b = pointer_of_lane(band.b, first + i);
                uint32_t height = __shfl_sync(ALL_LANES, band.height, first + i);
#pragma unroll
                for (uint32_t j = 0; j < TILE_ROWS; j += 4)
                    copy_or_clear(to + i * B_TILE_BYTES + place_in_b(j + lane / 8, lane % 8),
                                  b + j * TILE_COLUMNS + 8 * lane, j + lane / 8 < height);
            }
#pragma unroll 4
            for (uint32_t at = 16 * lane; at < low_bytes; at += 16 * 32)
                copy_or_clear(to + count * B_TILE_BYTES + at,
                              own_low + first_low * TILE_ROWS + at / sizeof(T));
            if (half == 0 && lane == 0) {
                memory.counts[ring.slot] = count;
                memory.counts_after[ring.slot] = left - first - count;
                ring.full().arrive();
            }
            memory.ready[ring.slot].arrive();
            memory.ready[ring.slot].arrive_after_copies();
            first += count;
        }
        return stages;
    }

    /* Lane q of a quad takes ranks 4q to 4q + 3 of both operands. */
    static DEVICE_INLINE uint4 load_b(const consumer &me, const char *tile)
    {
        uint32_t output = me.first_output();
        const char *b = tile + place_in_b(4 * lane_in_quad(), output / 8) + output % 8 * 2;
        uint32_t ranks[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            ranks[i] = *reinterpret_cast<const uint32_t *>(b + i * TILE_COLUMNS * 2);
        return {__byte_perm(ranks[0], ranks[1], 0x5410), __byte_perm(ranks[0], ranks[1], 0x7632),
                __byte_perm(ranks[2], ranks[3], 0x5410), __byte_perm(ranks[2], ranks[3], 0x7632)};
    }

    /* Registers have no index, so there is a loop over bands for each WINDOW rows of sums. */
    static constexpr uint32_t WINDOW = 32, AT_ONCE = 4;

    static DEVICE_INLINE uint32_t windows_of(staged_band band)
    {
        return band.rows ? (2U << (band.first_row + band.rows - 1) / WINDOW) -
                               (1U << band.first_row / WINDOW)
                         : 0;
    }

    /* Adds the bands of the `lanes` to the window from `first_row`, whose sums these are. Lane i
     * has band i of `count`. Those that fill up the last batch have no rows here. */
    static DEVICE_INLINE void add_to_window(float *sums, uint32_t first_row, const consumer &me,
                                            const char *stage, uint32_t lanes, uint32_t count,
                                            staged_band own)
    {
        uint32_t first = __ffs(lanes) - 1, end = 32 - __clz(lanes),
                 own_span = own.first_row | own.rows << 16;
#pragma unroll 1
        do {
            uint4 b[AT_ONCE];
            uint2 low[AT_ONCE][WINDOW / 8];
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                uint32_t span = __shfl_sync(ALL_LANES, own_span, first + i),
                         row = first_row + quad_id() - (span & 0xffff);
                const char *rows_low =
                    stage + int32_t(__shfl_sync(ALL_LANES, own.low_offset, first + i) +
                                    row * LOW_ROW_BYTES + 8 * lane_in_quad());
                b[i] = load_b(me, stage + min(first + i, count - 1) * B_TILE_BYTES);
#pragma unroll
                for (uint32_t j = 0; j < WINDOW / 8; j++)
                    low[i][j] =
                        row + 8 * j < span >> 16
                            ? *reinterpret_cast<const uint2 *>(rows_low + 8 * j * LOW_ROW_BYTES)
                            : uint2{};
            }
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
#pragma unroll
                for (uint32_t j = 0; j < WINDOW / 8; j++)
                    mma<T>(sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3], b[i],
                           low[i][j]);
            first += AT_ONCE;
        } while (first < end);
    }

    /* The same for a stage with one band, as in the middle of a prompt. */
    template <int SUMS>
    static DEVICE_INLINE void add_to_all(float (&sums)[SUMS], const consumer &me, const char *stage,
                                         staged_band band)
    {
        uint4 b = load_b(me, stage);
        uint32_t row = quad_id() - band.first_row;
        const char *rows_low =
            stage + int32_t(band.low_offset + row * LOW_ROW_BYTES + 8 * lane_in_quad());
#pragma unroll
        for (uint32_t j = 0; j < SUMS / 4; j++)
            mma<T>(sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3], b,
                   row + 8 * j < band.rows
                       ? *reinterpret_cast<const uint2 *>(rows_low + 8 * j * LOW_ROW_BYTES)
                       : uint2{});
    }

    /* `ready_phases` has a bit for each slot of the ring, and starts at 0. */
    template <int SUMS>
    DEVICE_INLINE void add(float (&sums)[SUMS], const consumer &me, ring_cursor &ring,
                           uint32_t &ready_phases, ring_expand_memory &memory) const
    {
        for (bool more = wanted; more;) {
            const char *stage = ring.await_full() + me.half() * ring.stage_bytes / 2;
            memory.ready[ring.slot].await(ready_phases >> ring.slot);
            ready_phases ^= 1 << ring.slot;
            const staged_band *staged = memory.bands[me.half()][ring.slot];
            uint32_t count = knob & 4 ? 0 : memory.counts[ring.slot];
            if (count == 1) {
                add_to_all(sums, me, stage, staged[0]);
            } else {
                staged_band own = lane_id() < count ? staged[lane_id()] : staged_band{};
                uint32_t own_windows = windows_of(own),
                         windows = __reduce_or_sync(ALL_LANES, own_windows);
#pragma unroll
                for (uint32_t i = 0; i < 2 * SUMS / WINDOW; i++)
                    if (windows >> i & 1)
                        add_to_window(sums + i * WINDOW / 2, i * WINDOW, me, stage,
                                      __ballot_sync(ALL_LANES, own_windows >> i & 1), count, own);
            }
            more = memory.counts_after[ring.slot] > 0;
            me.release(ring.advance());
        }
    }
#endif
};
