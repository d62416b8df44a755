/* ring_expand_sm90.cuh - B t at the end of a fused GEMM's tile, so that an output is written once.
 *
 * Each half of a tile has a helper warp, which looks up the bands of the tile's rows while the main
 * loop runs. It hands them to the half's warp group through a small ring, in stages of two kinds:
 *
 *   a band   its tile of B and `low` of all the tile's rows, where the sums are staged later
 *   a list   the short bands, which decoding rows have, for up to 8 rows at a time
 *
 * A band is one more wgmma, with zeros for the rows of other adapters. Those stay as they are
 * because B is finite, which an import checks. That takes too long for dozens of bands. So lists
 * come last, and are shared out among the warps once the sums are staged.
 */
#pragma once

#include "kernels/cuda/gemm/pipeline_sm90.cuh"
#include "kernels/cuda/lora/expand.cuh"

constexpr uint32_t B_TILE_BYTES = TILE_ROWS * TILE_COLUMNS * 2, LOW_ROW_BYTES = TILE_ROWS * 2;
constexpr uint32_t MOST_SHORT_ROWS = 16, MOST_LISTED_BANDS = 64;

constexpr uint32_t MOST_UNLISTED_BANDS = 3; /* in a tile, for which a list's loads take longer */

constexpr uint32_t LISTED_AT_ONCE = 4; /* for a warp; more would be slow to fetch as code */

constexpr uint32_t LISTED_BAND_BYTES = 16;
constexpr uint32_t LIST_BYTES = MOST_LISTED_BANDS * MOST_SHORT_ROWS / 8 * LISTED_BAND_BYTES;

/* What a stage holds. */
struct __align__(4) staged_bands
{
    uint16_t count; /* of bands; 0 where the half's module lacks them */
    bool is_list;
    bool is_last; /* of the tile */
};

/* For one half. */
struct ring_expand_memory {
    staged_bands contents[MOST_STAGES];
    ring_barriers barriers;

    /* Each lane of the helper arrives once for its stores and once for its copies. Every consumer
     * arrives too, since racecheck doesn't count one lane's arrival for its warp. */
    DEVICE_INLINE void start(uint32_t slot)
    {
        barriers.full[slot].start(2 * 32);
        barriers.empty[slot].start(WARP_GROUP_THREADS);
    }
};

/* The start of a fused GEMM's shared memory: the two halves of the staged sums, then two lists. */
struct staging_layout {
    uint32_t half_bytes;
    uint32_t band_bytes;
    uint32_t bands; /* that fit in a half */
};

inline staging_layout staging_for(uint32_t bytes, uint32_t tile_rows, bool has_lists)
{
    uint32_t half_bytes = bytes / 2 - (has_lists ? LIST_BYTES : 0);
    uint32_t band_bytes = B_TILE_BYTES + tile_rows * LOW_ROW_BYTES;
    return {half_bytes, band_bytes, std::min(half_bytes / band_bytes, MOST_STAGES)};
}

/* A helper's or a consumer's place in the ring of its half. */
struct band_cursor : ring_cursor {
    staged_bands *contents;
    char *list;
    uint32_t half;

    DEVICE_INLINE band_cursor(staging_layout layout, char *arena, ring_expand_memory &own,
                              uint32_t half)
        : ring_cursor{own.barriers, arena + half * layout.half_bytes, layout.bands,
                      layout.band_bytes},
          contents(own.contents), list(arena + 2 * layout.half_bytes + half * LIST_BYTES),
          half(half)
    {
    }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    /* A helper calls these two. There is room for one list, so it awaits all stages before it. */
    DEVICE_INLINE void await_all_empty() const
    {
        barriers.empty[(slot ? slot : stages) - 1].await(slot ? phase : phase ^ 1);
    }

    DEVICE_INLINE void hand_over(staged_bands staged)
    {
        if (lane_id() == 0)
            contents[slot] = staged;
        full().arrive();
        full().arrive_after_copies();
        advance();
    }

    /* And a consumer this. */
    DEVICE_INLINE staged_bands await_contents() const
    {
        await_full();
        return bit_cast<staged_bands>(
            __shfl_sync(ALL_LANES, bit_cast<uint32_t>(contents[slot]), 0));
    }
#endif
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

        /* Where the main loop waits for memory, many short bands would hold it up for longer than
         * they take at the tile's end. */
        DEVICE_INLINE void fetch(const gemm_pipeline &line) const
        {
            if (height > 0 && (rows > MOST_SHORT_ROWS || !line.is_memory_bound))
                prefetch(b, height * TILE_COLUMNS * sizeof(T));
        }
    };
    static_assert(sizeof(found_band) == LISTED_BAND_BYTES);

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
        return found;
    }

    /* Against bank conflicts, some ranks of a staged tile have their halves swapped. */
    static DEVICE_INLINE uint32_t place_in_b(uint32_t rank, uint32_t octet)
    {
        return 16 * (8 * rank + (octet ^ (rank & 4)));
    }

    /* The band of lane `source`. Its `low` lies in wgmma's swizzle of 32 bytes. */
    static DEVICE_INLINE void load_band(const found_band &band, uint32_t source, const T *own_low,
                                        uint32_t tile_rows, bool is_last, band_cursor &cursor)
    {
        auto of_source = [&](uint32_t value) { return __shfl_sync(ALL_LANES, value, source); };
        uint32_t lane = lane_id(), height = of_source(band.height), rows = of_source(band.rows),
                 row = lane / 2 - of_source(band.first_row);
        const T *b = pointer_of_lane(band.b, source);
        own_low += of_source(band.low) * TILE_ROWS + lane % 2 * 8;
        char *to = cursor.await_empty();
#pragma unroll
        for (uint32_t j = 0; j < TILE_ROWS; j += 4)
            copy_or_clear(to + place_in_b(j + lane / 8, lane % 8), b + j * TILE_COLUMNS + 8 * lane,
                          j + lane / 8 < height);
        to += B_TILE_BYTES + 16 * (lane ^ lane / 8 % 2);
#pragma unroll 2
        for (uint32_t at = 0; at < (height ? (tile_rows + 15) / 16 : 0); at++, row += 16)
            copy_or_clear(to + at * 16 * LOW_ROW_BYTES, own_low + min(row, rows - 1) * TILE_ROWS,
                          row < rows);
        cursor.hand_over({height > 0, false, is_last});
    }

    /* Fills at least one stage. Whether there are lists doesn't depend on heights, so both halves
     * agree on it. `found` has the range's first bands. */
    DEVICE_INLINE void load(const gemm_pipeline &line, const gemm_tile &tile, band_range range,
                            found_band (&found)[2], band_cursor &cursor) const
    {
        uint32_t half = cursor.half;
        const T *own_low = low + widths.part_at(line.first_output(tile, half)).index * low_stride;
        uint32_t bands = range.end - range.first;
        uint32_t rounds = max((bands + MOST_LISTED_BANDS - 1) / MOST_LISTED_BANDS, 1U);
        uint32_t short_rows = bands > MOST_UNLISTED_BANDS ? MOST_SHORT_ROWS : 0;
        auto lanes_with = [&](auto holds) {
            return __ballot_sync(ALL_LANES, holds(found[0])) |
                   uint64_t(__ballot_sync(ALL_LANES, holds(found[1]))) << 32;
        };

        /* It goes through the bands twice, since all lists follow all other stages. */
#pragma unroll 1
        for (uint32_t round = 0; round < 2 * rounds; round++) {
            if (rounds > 1 && round > 0) {
#pragma unroll
                for (uint32_t i = 0; i < 2; i++) {
                    found[i] = find(
                        line, tile, half,
                        {range.first + round % rounds * MOST_LISTED_BANDS + 32 * i, range.end});
                    found[i].fetch(line);
                }
            }
            uint64_t tall =
                lanes_with([&](const found_band &band) { return band.rows > short_rows; });
            bool has_list = rounds > 1 || bands == 0 || __popcll(tall) < bands;
            if (round < rounds) {
#pragma unroll 1
                while (tall) {
                    uint32_t source = __ffsll(tall) - 1;
                    tall &= tall - 1;
                    load_band(source < 32 ? found[0] : found[1], source % 32, own_low, tile.rows,
                              !tall && !has_list, cursor);
                }
            } else if (has_list) {
                cursor.await_empty();
                if (round > rounds)
                    cursor.await_all_empty();
                auto *list = reinterpret_cast<found_band *>(cursor.list);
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
                cursor.hand_over({uint16_t(count), true, round + 1 == 2 * rounds});
            }
        }
    }

    /* From two outputs of each of four ranks, to two ranks of each output. */
    static DEVICE_INLINE uint4 paired(const uint32_t (&ranks)[4])
    {
        return {__byte_perm(ranks[0], ranks[1], 0x5410), __byte_perm(ranks[0], ranks[1], 0x7632),
                __byte_perm(ranks[2], ranks[3], 0x5410), __byte_perm(ranks[2], ranks[3], 0x7632)};
    }

    template <int KIND, int SUMS>
    static DEVICE_INLINE void add_band(float (&sums)[SUMS], uint32_t rows, const consumer &me,
                                       const char *stage)
    {
        uint32_t output = me.first_output(), ranks[4];
        const char *own = stage + place_in_b(2 * lane_in_quad(), output / 8) + output % 8 * 2;
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            ranks[i] =
                *reinterpret_cast<const uint32_t *>(own + (i / 2 * 8 + i % 2) * TILE_COLUMNS * 2);
        uint4 b[] = {paired(ranks)};
        pin(b);
        publish_shared_writes();
        with_height<true, operand_kind<KIND>::HAS_SCALES>(rows, [&](auto height) {
            constexpr int N = decltype(height)::value;
            pin<N / 2>(sums);
            wgmma_begin();
            wgmma<N>::template registers<T>(sums, b[0],
                                            operand_at<LOW_ROW_BYTES>(stage + B_TILE_BYTES));
            wgmma_commit();
            wgmma_wait<0>();
            pin<N / 2>(sums);
        });
    }

    /* Adds the stages with a band, and returns the first with a list, if there is one. */
    template <int KIND, int SUMS>
    DEVICE_INLINE staged_bands add_bands(float (&sums)[SUMS], const gemm_tile &tile,
                                         const consumer &me, band_cursor &cursor) const
    {
        staged_bands contents = {};
        bool has_read = false;
        while (wanted && !contents.is_last) {
            contents = cursor.await_contents();
            if (contents.is_list)
                break;
            if (contents.count > 0)
                add_band<KIND>(sums, tile.rows, me, cursor.stage());
            has_read = true;
            cursor.advance().arrive();
        }
        if (has_read) /* the sums will be staged over the bands */
            me.sync_half();
        return contents;
    }

    /* A quad has eight outputs of B, and lane q of it four ranks. */
    struct listed_operands {
        uint4 b[4];
        uint2 weights;
    };

    /* Up to eight rows in a run differ in their remainders by 8. Lane q of a quad gets the sums of
     * those with q and q + 4, so that its places in the staged sums follow one pattern. */
    static DEVICE_INLINE uint32_t row_with(uint32_t remainder, const found_band &band)
    {
        return (remainder - band.first_row) % 8;
    }

    /* Ranks that the band lacks keep what they had. That is finite, and their `low` is 0. */
    static DEVICE_INLINE void start_loads(listed_operands &own, const found_band &listed,
                                          const T *own_low)
    {
        auto band = bit_cast<found_band>(*reinterpret_cast<const uint4 *>(&listed));
        uint32_t q = lane_in_quad(), g = quad_id();
        const T *b = band.b + (4 * q * TILE_COLUMNS + 8 * g);
#pragma unroll
        for (uint32_t j = 0; j < 4; j++)
            reload_once_if(4 * q + j < band.height, own.b[j], b + j * TILE_COLUMNS);
        uint32_t row = band.low + min(row_with(g % 2 * 4 + g / 2, band), band.rows - 1U);
        own.weights = __ldcg(reinterpret_cast<const uint2 *>(own_low + 4 * q) +
                             uint64_t(row) * (TILE_ROWS / 4));
    }

    /* The four warps of a half take equal runs of the list, and read B and `low` from L2. Bands for
     * the same rows stay together, so that they are rounded once. The loop is bound by its
     * instructions. */
    DEVICE_INLINE void add_list(staged_sums<T> staged, const consumer &me, const found_band *list,
                                uint32_t count, const T *own_low) const
    {
        uint32_t start = count * (me.warp % 4 + lane_id() % 2) / 4;
        while (start > 0 && start < count && list[start].first_row == list[start - 1].first_row)
            start++;
        uint32_t at = __shfl_sync(ALL_LANES, start, 0), end = __shfl_sync(ALL_LANES, start, 1);
        uint32_t q = lane_in_quad();
        uint4 *fragments =
            &staged.at(q, HALF_FRAGMENTS * me.half() + quad_id()) - q * HALF_FRAGMENTS;
        listed_operands operands[LISTED_AT_ONCE] = {};
        octet sums[2] = {};
        bool goes_on = false;
#pragma unroll 1
        while (at < end) {
#pragma unroll
            for (uint32_t i = 0; i < LISTED_AT_ONCE && at + i < end; i++)
                start_loads(operands[i], list[at + i], own_low);
#pragma unroll
            for (uint32_t i = 0; i < LISTED_AT_ONCE && at < end; i++) {
                found_band band = list[at++];
                uint4 *own[2];
                bool exists[2];
#pragma unroll
                for (uint32_t j = 0; j < 2; j++) {
                    uint32_t row = row_with(4 * j + q, band);
                    own[j] = fragments + (band.first_row + row) * HALF_FRAGMENTS;
                    exists[j] = row < band.rows;
                }
                if (!goes_on) {
#pragma unroll
                    for (uint32_t j = 0; j < 2; j++)
                        sums[j] = unpack<T>(staged.swapped_for(4 * j, load_if(exists[j], own[j])));
                }
                goes_on = (at < end) & (list[min(at, end - 1)].first_row == band.first_row);
                sum_rows<T>(sums[0], sums[1], operands[i].b, operands[i].weights);
#pragma unroll
                for (uint32_t j = 0; j < 2; j++)
                    if (exists[j] && !goes_on)
                        *own[j] = staged.swapped_for(4 * j, pack<T>(sums[j]));
            }
        }
    }

    /* For a dry run: bands without ranks, enough to reach all of add_list. A warp group calls it.
     */
    DEVICE_INLINE staged_bands blank_list(const band_cursor &cursor) const
    {
        constexpr uint16_t COUNT = 4 * LISTED_AT_ONCE;
        uint8_t row = threadIdx.x % WARP_GROUP_THREADS;
        if (row < COUNT)
            reinterpret_cast<found_band *>(cursor.list)[row] = {low, 0, 1, row, 0};
        return {COUNT, true, true};
    }

    /* Adds the list of `contents`, if it is one, and those that follow it. */
    DEVICE_INLINE void add_lists(staged_sums<T> staged, const gemm_pipeline &line,
                                 const gemm_tile &tile, staged_bands contents, const consumer &me,
                                 band_cursor &cursor) const
    {
        if (!contents.is_list)
            return;
        const T *own_low =
            low + widths.part_at(line.first_output(tile, me.half())).index * low_stride;
        for (;; contents = cursor.await_contents()) {
            me.sync_half();
            add_list(staged, me, reinterpret_cast<const found_band *>(cursor.list), contents.count,
                     own_low);
            cursor.advance().arrive();
            if (contents.is_last)
                break;
        }
        sync_warps<CONSUMER_WARPS>(); /* the next tile's wgmma would starve the others' mma */
    }
#endif
};
