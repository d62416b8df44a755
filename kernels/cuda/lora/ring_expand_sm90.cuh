/* ring_expand_sm90.cuh - B t at the end of a fused GEMM's tile, so that an output is written once.
 *
 * While the main loop runs, a helper warp for each half of the tile looks up the bands of the
 * tile's rows. Then those two take over the ring, and fill stages of two kinds:
 *
 *   a band   for each half: its tile of B, then `low` of all the tile's rows
 *   a list   for each half: the short bands, which decoding rows have, for up to 8 rows at a time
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

/* What half a stage holds. */
struct __align__(4) staged_bands
{
    uint16_t count; /* of bands; 0 where the half's module lacks them */
    bool is_list;
    bool is_last; /* of the tile */
};

struct ring_expand_memory {
    staged_bands contents[2][MOST_STAGES];

    /* Such a stage is ready when its barrier here has ended a phase too. Each lane of the two warps
     * arrives once for its stores and once for its copies. */
    mbarrier ready[MOST_STAGES];

    /* And it has been read when each consumer thread has arrived here. The ring's own barrier has
     * one arrival for a warp, which racecheck doesn't count for the warp's other lanes. */
    mbarrier read[MOST_STAGES];
    uint32_t used_stages; /* by the last tile's bands */

    DEVICE_INLINE void start()
    {
        for (uint32_t i = 0; i < MOST_STAGES; i++) {
            ready[i].start(2 * 64);
            read[i].start(CONSUMER_THREADS);
        }
    }
};

/* A helper's or a consumer's way through the stages that hold a band or a list. */
struct band_cursor {
    ring_cursor &ring;
    ring_expand_memory &memory;
    uint32_t half;
    uint32_t phases = 0; /* a bit for each slot */

    DEVICE_INLINE char *stage() const
    {
        return ring.stage() + half * ring.stage_bytes / 2;
    }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    /* A helper calls these two. */
    DEVICE_INLINE char *await_empty() const
    {
        memory.read[ring.slot].await(~phases >> ring.slot);
        ring.await_empty();
        return stage();
    }

    DEVICE_INLINE void hand_over(staged_bands contents)
    {
        if (lane_id() == 0) {
            memory.contents[half][ring.slot] = contents;
            if (half == 0)
                ring.full().arrive();
        }
        memory.ready[ring.slot].arrive();
        memory.ready[ring.slot].arrive_after_copies();
        phases ^= 1 << ring.slot;
        ring.advance();
    }

    /* And a consumer these. */
    DEVICE_INLINE staged_bands await_full() const
    {
        ring.await_full();
        memory.ready[ring.slot].await(phases >> ring.slot);
        auto bits = bit_cast<uint32_t>(memory.contents[half][ring.slot]);
        return bit_cast<staged_bands>(__shfl_sync(ALL_LANES, bits, 0));
    }

    DEVICE_INLINE void release(const consumer &me)
    {
        memory.read[ring.slot].arrive();
        phases ^= 1 << ring.slot;
        me.release(ring.advance());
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

    /* Fills at least one stage, and returns how many. That doesn't depend on heights, so both
     * warps, and both blocks of a pair, fill equally many. `found` has the range's first bands. */
    DEVICE_INLINE uint32_t load(const gemm_pipeline &line, const gemm_tile &tile, band_range range,
                                found_band (&found)[2], band_cursor &cursor) const
    {
        uint32_t half = cursor.half;
        const T *own_low = low + widths.part_at(line.first_output(tile, half)).index * low_stride;
        uint32_t bands = range.end - range.first, stages = 0;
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
                    load_band(source < 32 ? found[0] : found[1], source % 32, own_low, tile.rows,
                              !tall && !has_list, cursor);
                }
            } else if (has_list) {
                auto *list = reinterpret_cast<found_band *>(cursor.await_empty());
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
                stages++;
            }
        }
        return stages;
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
        while (wanted && !contents.is_last) {
            contents = cursor.await_full();
            if (contents.is_list)
                break;
            if (contents.count > 0)
                add_band<KIND>(sums, tile.rows, me, cursor.stage());
            cursor.release(me);
        }
        return contents;
    }

    /* As in sum_rows: mma's first operand for outputs 2 `pair` and the next, from four ranks. */
    static DEVICE_INLINE uint4 columns_of(const uint4 (&ranks)[4], uint32_t pair)
    {
        return paired({word_of(ranks[0], pair), word_of(ranks[1], pair), word_of(ranks[2], pair),
                       word_of(ranks[3], pair)});
    }

    /* The four warps of a half take equal runs of the list, and read B and `low` from L2. Bands for
     * the same rows stay together, so that they are rounded once. A quad has eight outputs, and
     * lane q of it has rows q and q + 4. */
    DEVICE_INLINE void add_list(staged_sums<T> staged, const consumer &me, const found_band *list,
                                uint32_t count, const T *own_low) const
    {
        constexpr int32_t AT_ONCE = 4; /* more would be slow to fetch as code */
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

        /* Each turn starts the loads of the next, and the first does no more. */
        uint4 b[AT_ONCE][4] = {};
        uint2 next_weights[AT_ONCE] = {};
        octet sums[2] = {};
        int32_t first = start_of(me.warp % 4);
#pragma unroll 1
        for (int32_t at = first < end ? first - AT_ONCE : end; at < end;) {
            uint4 columns[AT_ONCE][4];
            uint2 weights[AT_ONCE];
#pragma unroll
            for (int32_t i = 0; i < AT_ONCE; i++) {
#pragma unroll
                for (uint32_t j = 0; j < 4; j++)
                    columns[i][j] = columns_of(b[i], j);
                pin(columns[i]);
                weights[i] = next_weights[i];
            }
#pragma unroll
            for (int32_t i = 0, ahead = at + AT_ONCE; i < AT_ONCE; i++, ahead++) {
                auto band = bit_cast<found_band>(
                    *reinterpret_cast<const uint4 *>(list + min(ahead, end - 1)));
                uint32_t height = ahead < end ? band.height : 0;
                const T *own = band.b + (4 * q * TILE_COLUMNS + 8 * g);
#pragma unroll
                for (uint32_t j = 0; j < 4; j++)
                    b[i][j] = load_once_if(4 * q + j < height, own + j * TILE_COLUMNS);
                next_weights[i] = __ldcg(
                    reinterpret_cast<const uint2 *>(own_low + uint64_t(band.low) * TILE_ROWS));
            }
#pragma unroll
            for (int32_t i = 0; i < AT_ONCE; i++, at++) {
                if (at < first || at >= end)
                    continue;
#pragma unroll
                for (uint32_t j = 0; j < 4; j++)
                    mma<T>(sums[0].at[2 * j], sums[1].at[2 * j], sums[0].at[2 * j + 1],
                           sums[1].at[2 * j + 1], columns[i][j], weights[i]);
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
                                 band_cursor &cursor) const
    {
        if (!contents.is_list)
            return;
        const T *own_low =
            low + widths.part_at(line.first_output(tile, me.half())).index * low_stride;
        for (;; contents = cursor.await_full()) {
            sync_warps<CONSUMER_WARPS>();
            add_list(staged, me, reinterpret_cast<const found_band *>(cursor.stage()),
                     contents.count, own_low);
            cursor.release(me);
            if (contents.is_last)
                break;
        }
        sync_warps<CONSUMER_WARPS>(); /* the next tile's wgmma would starve the others' mma */
    }
#endif
};
