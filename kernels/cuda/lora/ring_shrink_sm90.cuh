/* ring_shrink_sm90.cuh - A x inside a GEMM of few rows, through the GEMM's ring once W has passed.
 *
 * A kernel of its own would wait microseconds for each dependent load, behind the queue that W
 * keeps full. Here an item, which is one band for one projection, goes to one block.
 *
 *   a stage   tiles of A, then the same columns of the band's rows of x
 */
#pragma once

#include "kernels/cuda/gemm/pipeline_sm90.cuh"
#include "kernels/cuda/lora/shrink.cuh"

constexpr uint32_t TILE_BYTES = TILE_ROWS * TILE_COLUMNS * 2;
constexpr uint32_t ROW_PADDING_BYTES = 64; /* against bank conflicts */

/* For that many tiles, and bands of up to that many rows. */
constexpr uint32_t shrink_stage_bytes(uint32_t tiles, uint32_t rows = 8)
{
    return tiles * TILE_BYTES + rows * (tiles * TILE_COLUMNS * 2 + ROW_PADDING_BYTES);
}

/* A band's tiles lie side by side up to the end of a page, so most stages are one copy. */
struct band_tiles {
    const char *start;
    const char *next_page; /* where they go on, if they do */
    uint32_t adjacent;
};

struct streamed_band : band_of_a {
    band_tiles of_a;
    band_tiles of_b;
    tiled_matrix b;
    uint32_t place_in_row; /* among its rows' bands, or NOT_EXPANDED */
};

constexpr uint32_t NOT_EXPANDED = UINT32_MAX;

template <int WARPS, int MOST_ITEMS> struct ring_shrink_memory {
    streamed_band items[MOST_ITEMS];
    dot_shares<WARPS, 1> shares;
    alignas(8) uint16_t low[8][TILE_ROWS];
    mbarrier items_found;
};

/* Where a block also does its items' B t, each of a row's bands gives one more partial sum. */
template <typename T> struct ring_expansion {
    T *partials; /* the first of those, or NULL */
    uint32_t stride;
    uint32_t partial_stride;
    stacking widths;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
/* The producer warp's way through a band's tiles. */
struct tile_reader {
    const band_tiles &tiles;
    uint32_t tile_bytes;
    const char *run = pointer_of_lane(tiles.start, 0);
    uint32_t run_end = __shfl_sync(ALL_LANES, tiles.adjacent, 0);

    /* Copies the next ones to the ring's stage. find(index) looks one up. */
    template <typename Find>
    DEVICE_INLINE void copy(uint32_t first, uint32_t end, const ring_cursor &ring,
                            uint32_t page_bytes, Find find)
    {
#pragma unroll 1
        for (uint32_t tile = first; tile < end;) {
            if (tile == run_end) {
                const void *next = tiles.next_page;
                run = pointer_of_lane(
                    static_cast<const char *>(tile == tiles.adjacent ? next : find(tile)), 0);
                run_end += page_bytes / tile_bytes;
            }
            uint32_t count = min(end, run_end) - tile;
            if (is_elected())
                tma_copy(ring.stage() + (tile - first) * tile_bytes, run, count * tile_bytes,
                         ring.full(), evict_first());
            run += count * tile_bytes;
            tile += count;
        }
    }
};
#endif

template <typename T> struct ring_shrink {
    shrink_arguments<T> work;
    bool wanted;
    uint32_t stage_tiles;
    ring_expansion<T> expansion = {};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    DEVICE_INLINE uint32_t items() const
    {
        return wanted ? work.items() : 0;
    }

    DEVICE_INLINE stacked_part part_of(const band_of_a &band) const
    {
        return expansion.widths.part(band.item % work.stacked);
    }

    DEVICE_INLINE band_tiles find_tiles(const band_of_a &band, tiled_matrix matrix,
                                        uint32_t width) const
    {
        page_layout page = work.batch.page;
        place first = place_of_tile(matrix, band.rank, width, band.listed.index, 0, page);
        uint32_t adjacent = (page.bytes - first.byte) / (band.height * TILE_COLUMNS * sizeof(T));
        packed_version version = {work.batch, band.listed.first_page_id};
        return {version.at<char>(first),
                adjacent < tile_count(width) ? version.at<char>({first.page + 1, 0}) : nullptr,
                adjacent};
    }

    template <bool MAY_EXPAND> DEVICE_INLINE streamed_band find(uint32_t item) const
    {
        streamed_band band = {find_band(work, item), {}, {}, {}, NOT_EXPANDED};
        if (MAY_EXPAND && expansion.partials) {
            const cuda_row &row = work.batch.rows[band.listed.first_row];
            band.b = packed_version{work.batch, band.listed.first_page_id}
                         .module(work.module + item % work.stacked)
                         ->b;
            if (row.bands <= MOST_ROWWISE_BANDS)
                band.place_in_row = item / work.stacked - row.first_band;
            if (band.height > 0)
                band.of_b = find_tiles(band, band.b, part_of(band).width);
        }
        if (band.height > 0)
            band.of_a = find_tiles(band, band.a, work.width);
        return band;
    }

    DEVICE_INLINE uint32_t row_offset(uint32_t row) const
    {
        return stage_tiles * TILE_BYTES +
               row * (stage_tiles * TILE_COLUMNS * 2 + ROW_PADDING_BYTES);
    }

    /* The whole producer warp calls it. It starts `early` stages of A before it awaits x. */
    DEVICE_INLINE void load(const streamed_band &band, ring_cursor &ring, uint32_t early) const
    {
        auto uniform = [](auto value) { return __shfl_sync(ALL_LANES, value, 0); };
        uint32_t tiles = tile_count(work.width),
                 tile_bytes = uniform(band.height) * TILE_COLUMNS * sizeof(T);
        uint32_t rows = uniform(band.listed.rows);
        const T *x = work.x_RK + uniform(band.listed.first_row) * work.width;
        tile_reader reader = {band.of_a, tile_bytes};
        auto row_bytes = [&](uint32_t first) {
            return min(work.width - first * TILE_COLUMNS, stage_tiles * TILE_COLUMNS) *
                   uint32_t(sizeof(T));
        };
        ring_cursor behind = ring;
#pragma unroll 1
        for (uint32_t first = 0, with_x = 0; first < tiles; first += stage_tiles) {
            uint32_t end = min(tiles, first + stage_tiles);
            ring.await_empty();
            if (is_elected())
                ring.full().arrive_expecting((end - first) * tile_bytes + rows * row_bytes(first));
            reader.copy(first, end, ring, work.batch.page.bytes,
                        [&](uint32_t tile) { return band.tile(work, tile); });
            ring.advance();
            if (end < min(tiles, early * stage_tiles))
                continue;
            if (with_x == 0)
                await_inputs();
#pragma unroll 1
            for (; with_x < end; with_x += stage_tiles, behind.advance())
                if (is_elected())
#pragma unroll 1
                    for (uint32_t row = 0; row < rows; row++)
                        tma_copy(behind.stage() + row_offset(row),
                                 x + row * work.width + with_x * TILE_COLUMNS, row_bytes(with_x),
                                 behind.full(), evict_normal());
        }
    }

    /* The other block of a pair has no part in these stages. */
    static DEVICE_INLINE void release(const consumer &me, ring_cursor &ring)
    {
        mbarrier &empty = ring.advance();
        __syncwarp();
        if (lane_id() < me.blocks)
            empty.arrive();
    }

    /* All consumers call it. Odd quads read the halves of a row of A in the other order, which
     * puts them on other banks than their neighbours. */
    template <int WARPS, int MOST_ITEMS>
    DEVICE_INLINE void multiply(const band_of_a &band, const consumer &me, ring_cursor &ring,
                                ring_shrink_memory<WARPS, MOST_ITEMS> &memory) const
    {
        float halves[2][4] = {};
        uint32_t g = quad_id(), height = band.height, rows = band.listed.rows;
        auto store = band.store_low<1>(work);
        for (uint32_t first = 0; first < work.width; first += stage_tiles * TILE_COLUMNS) {
            const char *stage = ring.await_full();
            auto *x = reinterpret_cast<const T *>(stage + row_offset(g)) + 8 * lane_in_quad();
            auto *a = reinterpret_cast<const T *>(stage) + g * TILE_COLUMNS + 8 * lane_in_quad();
#pragma unroll 2
            for (uint32_t tile = me.warp; tile < stage_tiles; tile += WARPS) {
                uint32_t column = first + tile * TILE_COLUMNS + 8 * lane_in_quad();
                uint4 low[2], high[2];
#pragma unroll
                for (uint32_t i = 0; i < 2; i++) {
                    uint32_t within = (i ^ g % 2) * 32;
                    const T *own = a + tile * height * TILE_COLUMNS + within;
                    low[i] = load_if(column + within < work.width && g < height, own);
                    high[i] = load_if(column + within < work.width && g + 8 < height,
                                      own + 8 * TILE_COLUMNS);
                }
#pragma unroll
                for (uint32_t i = 0; i < 2; i++)
                    dot_rows<T>(halves[i], g % 2 ? low[i ^ 1] : low[i],
                                g % 2 ? high[i ^ 1] : high[i],
                                load_if(column + 32 * i < work.width && g < rows,
                                        x + tile * TILE_COLUMNS + 32 * i));
            }
            release(me, ring);
        }
        float sums[1][4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[0][i] = halves[0][i] + halves[1][i];
        gather_dots(memory.shares, sums, [&](uint32_t rank, uint32_t row, float sum) {
            store(rank, row, sum);
            memory.low[row][rank] = pack_pair<T>(band.scale * sum, 0);
        });
    }

    DEVICE_INLINE void load_b(const streamed_band &band, ring_cursor &ring) const
    {
        uint32_t width = __shfl_sync(ALL_LANES, part_of(band).width, 0),
                 each = ring.stage_bytes / TILE_BYTES;
        tile_reader reader = {band.of_b,
                              __shfl_sync(ALL_LANES, band.height, 0) * TILE_BYTES / TILE_ROWS};
#pragma unroll 1
        for (uint32_t first = 0; first < tile_count(width); first += each, ring.advance()) {
            uint32_t end = min(tile_count(width), first + each);
            ring.await_empty();
            if (is_elected())
                ring.full().arrive_expecting((end - first) * reader.tile_bytes);
            reader.copy(first, end, ring, work.batch.page.bytes, [&](uint32_t tile) {
                return packed_version{work.batch, band.listed.first_page_id}.tile<T>(
                    band.b, band.rank, width, band.listed.index, tile);
            });
        }
    }

    /* A module that has no such band gets zeros, and no stages. */
    template <int WARPS, int MOST_ITEMS>
    DEVICE_INLINE void expand(const streamed_band &band, const consumer &me, ring_cursor &ring,
                              const ring_shrink_memory<WARPS, MOST_ITEMS> &memory) const
    {
        stacked_part part = part_of(band);
        uint32_t height = band.height, rows = band.listed.rows,
                 each = ring.stage_bytes / TILE_BYTES;
        uint32_t first_rank = 4 * lane_in_quad(), row = 2 * lane_in_quad();
        uint2 low =
            height ? *reinterpret_cast<const uint2 *>(&memory.low[quad_id()][first_rank]) : uint2{};
        T *out = expansion.partials + band.place_in_row * expansion.partial_stride +
                 (band.listed.first_row + row) * expansion.stride + part.first_column;
        for (uint32_t first = 0; first < tile_count(part.width); first += each) {
            auto *b = reinterpret_cast<const T *>(height ? ring.await_full() : ring.stage()) +
                      first_rank * TILE_COLUMNS + 8 * quad_id();
#pragma unroll 2
            for (uint32_t tile = me.warp; tile < each; tile += WARPS) {
                uint32_t column = (first + tile) * TILE_COLUMNS + 8 * quad_id();
                uint4 ranks[4];
#pragma unroll
                for (uint32_t i = 0; i < 4; i++)
                    ranks[i] = load_if(column < part.width && first_rank + i < height,
                                       b + (tile * height + i) * TILE_COLUMNS);
                octet sums[2] = {};
                sum_rows<T>(sums[0], sums[1], ranks, low);
#pragma unroll
                for (uint32_t i = 0; i < 2; i++)
                    if (column < part.width && row + i < rows)
                        store_octet(out + i * expansion.stride + column, sums[i]);
            }
            if (height)
                release(me, ring);
        }
    }

    /* A warp of its own calls it, since these loads wait microseconds behind those of W. The
     * block's items are item_at(0) and on. */
    template <bool MAY_EXPAND, typename Memory, typename ItemAt>
    DEVICE_INLINE void find_all(uint32_t count, Memory &memory, ItemAt item_at) const
    {
        for (uint32_t place = lane_id(); place < count; place += 32)
            memory.items[place] = find<MAY_EXPAND>(item_at(place));
        memory.items_found.arrive();
    }

    /* The producer and the consumers call it last. If they did nothing before, the first item
     * `starts_early`. */
    template <bool MAY_EXPAND, int WARPS, int MOST_ITEMS>
    DEVICE_INLINE void run(uint32_t count, const consumer &me, ring_cursor &ring,
                           ring_shrink_memory<WARPS, MOST_ITEMS> &memory, bool starts_early) const
    {
        memory.items_found.await(0);
        for (const streamed_band *band = memory.items; band < memory.items + count; band++) {
            bool exists = __shfl_sync(ALL_LANES, band->height, 0) > 0;
            bool expands =
                MAY_EXPAND && __shfl_sync(ALL_LANES, band->place_in_row, 0) != NOT_EXPANDED;
            if (me.warp < WARPS) {
                if (exists)
                    multiply(*band, me, ring, memory);
                if (expands)
                    expand(*band, me, ring, memory);
            } else if (exists) {
                load(*band, ring, starts_early && band == memory.items ? ring.stages : 0);
                if (expands)
                    load_b(*band, ring);
            }
        }
    }
#endif
};

template <typename T>
ring_shrink<T> ring_shrink_for(const struct pass &pass, const gemm_job &job, bool inside,
                               uint32_t stage_tiles)
{
    return {shrink_arguments_for<T>(pass, job), job.bands > 0 && inside, stage_tiles};
}
