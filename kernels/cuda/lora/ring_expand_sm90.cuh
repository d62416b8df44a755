/* ring_expand_sm90.cuh - B t at the end of a fused GEMM's tile, so that an output is written once.
 *
 * While the main loop runs, a helper warp for each half of the tile looks up the bands of the
 * tile's rows. Then those two take over the ring, and fill stages of two kinds:
 *
 *   a band   for each half: its tile of B, then `low` of its rows
 *   a list   for each half: the short bands, which decoding rows have, for up to 8 rows at a time
 *
 * All consumers add a band to their sums by mma, with zeros for the rows of other adapters. Those
 * stay as they are because B is finite, which an import checks. That takes too long for dozens of
 * bands. So lists come last, and are shared out among the warps once the sums are staged.
 */
#pragma once

#include "kernels/cuda/gemm/pipeline_sm90.cuh"
#include "kernels/cuda/lora/expand.cuh"

constexpr uint32_t B_TILE_BYTES = TILE_ROWS * TILE_COLUMNS * 2, LOW_ROW_BYTES = TILE_ROWS * 2;
constexpr uint32_t MOST_SHORT_ROWS = 16, MOST_LISTED_BANDS = 64;

/* What half a stage holds. */
struct __align__(8) staged_bands
{
    uint16_t first_row; /* of a band, in the tile */
    uint16_t count; /* its rows, which are 0 where the half's module lacks it; or a list's bands */
    uint16_t height;
    bool is_list;
    bool is_last; /* of the tile */
};

struct ring_expand_memory {
    staged_bands contents[2][MOST_STAGES];

    /* Such a stage is ready when both warps have arrived here too. */
    mbarrier ready[MOST_STAGES];
    uint32_t used_stages; /* by the last tile's bands */

    DEVICE_INLINE void start()
    {
        for (mbarrier &barrier : ready)
            barrier.start(2);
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
    uint32_t most_few = 3, knob = 0;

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
    struct __align__(16) found_band
    {
        const T *b;
        uint32_t low;  /* in rows, for the first projection */
        uint16_t rows; /* 0 past the range's end */
        uint8_t first_row;
        uint8_t height;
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
        if (found.height > 0)
            prefetch(found.b, found.height * TILE_COLUMNS * sizeof(T));
        return found;
    }

    /* One lane calls it for each half, with the bytes that it has copied. */
    static DEVICE_INLINE void hand_over(staged_bands contents, uint32_t bytes, uint32_t half,
                                        const ring_cursor &ring, ring_expand_memory &memory)
    {
        memory.contents[half][ring.slot] = contents;
        if (half == 0)
            ring.full().arrive();
        memory.ready[ring.slot].arrive_expecting(bytes);
    }

    /* The band of lane `source`. */
    static DEVICE_INLINE void load_band(const found_band &band, uint32_t source, const T *own_low,
                                        bool is_last, uint32_t half, ring_cursor &ring,
                                        ring_expand_memory &memory)
    {
        auto of_source = [&](uint32_t value) { return __shfl_sync(ALL_LANES, value, source); };
        uint32_t height = of_source(band.height), rows = of_source(band.height ? band.rows : 0),
                 first_row = of_source(band.first_row), b_bytes = height * TILE_COLUMNS * sizeof(T);
        const T *b = pointer_of_lane(band.b, source),
                *from = own_low + of_source(band.low) * TILE_ROWS;
        char *to = ring.await_empty() + half * ring.stage_bytes / 2;
        if (is_elected()) {
            hand_over({uint16_t(first_row), uint16_t(rows), uint16_t(height), false, is_last},
                      b_bytes + rows * LOW_ROW_BYTES, half, ring, memory);
            mbarrier &ready = memory.ready[ring.slot];
            if (height > 0) {
                tma_copy(to, b, b_bytes, ready, evict_normal());
                tma_copy(to + B_TILE_BYTES, from, rows * LOW_ROW_BYTES, ready, evict_normal());
            }
        }
        ring.advance();
    }

    /* Fills at least one stage, and returns how many. That doesn't depend on heights, so both
     * warps, and both blocks of a pair, fill equally many. `found` has the range's first bands. */
    DEVICE_INLINE uint32_t load(const gemm_pipeline &line, const gemm_tile &tile, uint32_t half,
                                band_range range, found_band (&found)[2], ring_cursor &ring,
                                ring_expand_memory &memory) const
    {
        const T *own_low = low + widths.part_at(line.first_output(tile, half)).index * low_stride;
        uint32_t bands = range.end - range.first, stages = 0;
        uint32_t rounds = max((bands + MOST_LISTED_BANDS - 1) / MOST_LISTED_BANDS, 1U);
        uint32_t short_rows = bands > most_few ? MOST_SHORT_ROWS : 0;
        auto lanes_with = [&](auto holds) {
            return __ballot_sync(ALL_LANES, holds(found[0])) |
                   uint64_t(__ballot_sync(ALL_LANES, holds(found[1]))) << 32;
        };

        /* It goes through the bands twice, since all lists follow all other stages. */
#pragma unroll 1
        for (uint32_t round = 0; round < 2 * rounds; round++) {
            if (rounds > 1 && round > 0) {
#pragma unroll
                for (uint32_t i = 0; i < 2; i++)
                    found[i] = find(
                        line, tile, half,
                        {range.first + round % rounds * MOST_LISTED_BANDS + 32 * i, range.end});
            }
            uint64_t tall =
                lanes_with([&](const found_band &band) { return band.rows > short_rows; });
            bool has_list = rounds > 1 || bands == 0 || __popcll(tall) < bands;
            if (round < rounds) {
#pragma unroll 1
                for (; tall; stages++) {
                    uint32_t source = __ffsll(tall) - 1;
                    tall &= tall - 1;
                    load_band(source < 32 ? found[0] : found[1], source % 32, own_low,
                              !tall && !has_list, half, ring, memory);
                }
            } else if (has_list) {
                auto *list = reinterpret_cast<found_band *>(ring.await_empty() +
                                                            half * ring.stage_bytes / 2);
                uint32_t count = 0;
#pragma unroll
                for (uint32_t i = 0; i < 2 * MOST_SHORT_ROWS / 8; i++) {
                    found_band band = found[i % 2];
                    uint32_t row = i / 2 * 8;
                    bool is_listed = band.height > 0 && band.rows > row && band.rows <= short_rows;
                    uint32_t lanes = __ballot_sync(ALL_LANES, is_listed);
                    if (is_listed)
                        list[count + __popc(lanes & ((1U << lane_id()) - 1))] = {
                            band.b, band.low + row, uint16_t(min(band.rows - row, 8U)),
                            uint8_t(band.first_row + row), band.height};
                    count += __popc(lanes);
                }
                __syncwarp();
                if (lane_id() == 0)
                    hand_over({0, uint16_t(count), 0, true, round + 1 == 2 * rounds}, 0, half, ring,
                              memory);
                ring.advance();
                stages++;
            }
        }
        return stages;
    }

    /* Lane q of a quad takes ranks 4q to 4q + 3 of both operands. */
    static DEVICE_INLINE uint4 load_b(const consumer &me, const char *tile, uint32_t height)
    {
        auto *b = reinterpret_cast<const uint32_t *>(tile) + me.first_output() / 2;
        uint32_t ranks[4];
#pragma unroll
        for (uint32_t i = 0, rank = 4 * lane_in_quad(); i < 4; i++, rank++)
            ranks[i] = rank < height ? b[rank * TILE_COLUMNS / 2] : 0;
        return {__byte_perm(ranks[0], ranks[1], 0x5410), __byte_perm(ranks[0], ranks[1], 0x7632),
                __byte_perm(ranks[2], ranks[3], 0x5410), __byte_perm(ranks[2], ranks[3], 0x7632)};
    }

    template <int SUMS>
    static DEVICE_INLINE void add_band(float (&sums)[SUMS], const consumer &me, const char *stage,
                                       staged_bands band)
    {
        constexpr uint32_t WINDOW = 64; /* rows, which are skipped together */
        uint4 b = load_b(me, stage, band.height);
        uint32_t row = quad_id() - band.first_row;
        const char *rows_low =
            stage + int32_t(B_TILE_BYTES + row * LOW_ROW_BYTES + 8 * lane_in_quad());
#pragma unroll
        for (uint32_t first = 0; first < 2 * SUMS; first += WINDOW) {
            if (first + WINDOW <= band.first_row || first >= band.first_row + band.count)
                continue;
#pragma unroll
            for (uint32_t j = first / 8; j < (first + WINDOW) / 8; j++)
                mma<T>(sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3], b,
                       row + 8 * j < band.count
                           ? *reinterpret_cast<const uint2 *>(rows_low + 8 * j * LOW_ROW_BYTES)
                           : uint2{});
        }
    }

    /* Waits for a stage of either kind. `phases` has a bit for each slot, and starts at 0. */
    static DEVICE_INLINE staged_bands await(const consumer &me, ring_cursor &ring, uint32_t &phases,
                                            ring_expand_memory &memory)
    {
        ring.await_full();
        memory.ready[ring.slot].await(phases >> ring.slot);
        phases ^= 1 << ring.slot;
        auto bits = bit_cast<uint2>(memory.contents[me.half()][ring.slot]);
        return bit_cast<staged_bands>(
            uint2{__shfl_sync(ALL_LANES, bits.x, 0), __shfl_sync(ALL_LANES, bits.y, 0)});
    }

    /* Adds the stages with a band, and returns the first with a list, if there is one. */
    template <int SUMS>
    DEVICE_INLINE staged_bands add_bands(float (&sums)[SUMS], const consumer &me, ring_cursor &ring,
                                         uint32_t &phases, ring_expand_memory &memory) const
    {
        staged_bands contents = {};
        while (wanted && !contents.is_last) {
            contents = await(me, ring, phases, memory);
            if (contents.is_list)
                break;
            add_band(sums, me, ring.stage() + me.half() * ring.stage_bytes / 2, contents);
            me.release(ring.advance());
        }
        return contents;
    }

    /* The four warps of a half take equal runs of the list, and read B and `low` from L2. Bands for
     * the same rows stay together, so that they are rounded once. A quad has eight outputs, and
     * lane q of it has rows q and q + 4. */
    DEVICE_INLINE void add_list(staged_sums<T> staged, const consumer &me, const found_band *list,
                                uint32_t count, const T *own_low) const
    {
        constexpr uint32_t AT_ONCE = 3; /* more would be slow to fetch as code */
        auto start_of = [&](uint32_t warp) {
            uint32_t at = count * warp / 4;
            while (at > 0 && at < count && list[at].first_row == list[at - 1].first_row)
                at++;
            return __shfl_sync(ALL_LANES, at, 0);
        };
        int32_t end = start_of(me.warp % 4 + 1);
        uint32_t q = lane_in_quad(), g = quad_id();
        uint32_t fragment = ROW_FRAGMENTS / 2 * me.half() + g;
        own_low += (g % 2 * 4 + g / 2) * TILE_ROWS + 4 * q;

        /* The first turn only starts loads. */
        uint4 b[AT_ONCE][4] = {};
        uint2 weights[AT_ONCE] = {};
        octet sums[2] = {};
        int32_t first = start_of(me.warp % 4);
#pragma unroll 1
        for (int32_t at = first - AT_ONCE; at < end;) {
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++, at++) {
                bool exists = at >= first && at < end && !(knob & 2);
                if (exists)
                    sum_rows<T>(sums[0], sums[1], b[i], weights[i]);
                if (int32_t(at + AT_ONCE) < end) {
                    auto band = bit_cast<found_band>(
                        *reinterpret_cast<const uint4 *>(list + int32_t(at + AT_ONCE)));
                    const T *own = band.b + (4 * q * TILE_COLUMNS + 8 * g);
                    int32_t ranks = knob & 1 ? 0 : band.height - 4 * q;
#pragma unroll
                    for (int32_t j = 0; j < 4; j++)
                        b[i][j] = load_once_if(j < ranks, own + j * TILE_COLUMNS);
                    weights[i] = __ldcg(
                        reinterpret_cast<const uint2 *>(own_low + uint64_t(band.low) * TILE_ROWS));
                }
                if (!exists)
                    continue;
                uint32_t first_row = list[at].first_row, rows = list[at].rows;
                bool goes_on = at + 1 < end && list[min(at + 1, end - 1)].first_row == first_row;
#pragma unroll
                for (uint32_t j = 0; j < 2; j++) {
                    if (4 * j + q < rows && !goes_on)
                        staged.add(first_row + 4 * j + q, fragment, pack<T>(sums[j]));
#pragma unroll
                    for (float &sum : sums[j].at)
                        sum = goes_on ? sum : 0;
                }
            }
        }
    }

    /* Adds the list of `contents`, if it is one, and those that follow it. */
    DEVICE_INLINE void add_lists(staged_sums<T> staged, const gemm_pipeline &line,
                                 const gemm_tile &tile, staged_bands contents, const consumer &me,
                                 ring_cursor &ring, uint32_t &phases,
                                 ring_expand_memory &memory) const
    {
        if (!contents.is_list)
            return;
        const T *own_low =
            low + widths.part_at(line.first_output(tile, me.half())).index * low_stride;
        for (;; contents = await(me, ring, phases, memory)) {
            sync_warps<CONSUMER_WARPS>();
            add_list(staged, me,
                     reinterpret_cast<const found_band *>(ring.stage() +
                                                          me.half() * ring.stage_bytes / 2),
                     contents.count, own_low);
            me.release(ring.advance());
            if (contents.is_last)
                break;
        }
        sync_warps<CONSUMER_WARPS>(); /* the next tile's wgmma would starve the others' mma */
    }
#endif
};
