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
__host__ __device__ constexpr uint32_t shrink_stage_bytes(uint32_t tiles, uint32_t rows = 8)
{
    return tiles * TILE_BYTES + rows * (tiles * TILE_COLUMNS * 2 + ROW_PADDING_BYTES);
}

/* A band's tiles lie side by side up to the end of a page, so most stages are one copy. */
struct streamed_band : band_of_a {
    const char *start;
    const char *next_page; /* where they go on, if they do */
    uint32_t adjacent_tiles;
};

template <int WARPS, int MOST_ITEMS> struct ring_shrink_memory {
    streamed_band items[MOST_ITEMS];
    dot_shares<WARPS, 1> shares;
    mbarrier items_found;
};

template <typename T> struct ring_shrink {
    shrink_arguments<T> work;
    bool wanted;
    uint32_t stage_tiles;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    DEVICE_INLINE uint32_t items() const
    {
        return wanted ? work.items() : 0;
    }

    DEVICE_INLINE streamed_band find(uint32_t item) const
    {
        band_of_a band = find_band(work, item);
        if (band.height == 0)
            return {band, nullptr, nullptr, 0};
        page_layout page = work.batch.page;
        place first = place_of_tile(band.a, band.rank, work.width, band.listed.index, 0, page);
        uint32_t adjacent = (page.bytes - first.byte) / (band.height * TILE_COLUMNS * sizeof(T));
        packed_version version = {work.batch, band.listed.first_page_id};
        return {band, version.at<char>(first),
                adjacent < tile_count(work.width) ? version.at<char>({first.page + 1, 0}) : nullptr,
                adjacent};
    }

    DEVICE_INLINE uint32_t row_offset(uint32_t row) const
    {
        return shrink_stage_bytes(stage_tiles, row);
    }

    /* The whole producer warp calls it. It starts `early` stages of A before it awaits x. */
    DEVICE_INLINE void load(const streamed_band &band, ring_cursor &ring, uint32_t early) const
    {
        auto uniform = [](auto value) { return __shfl_sync(ALL_LANES, value, 0); };
        uint32_t tiles = tile_count(work.width),
                 tile_bytes = uniform(band.height) * TILE_COLUMNS * sizeof(T);
        uint32_t rows = uniform(band.listed.rows), run_end = uniform(band.adjacent_tiles);
        const T *x = work.x_RK + uniform(band.listed.first_row) * work.width;
        const char *run = pointer_of_lane(band.start, 0);
        auto row_bytes = [&](uint32_t first) {
            return min(work.width - first * TILE_COLUMNS, stage_tiles * TILE_COLUMNS) *
                   uint32_t(sizeof(T));
        };
        ring_cursor behind = ring;
#pragma unroll 1
        for (uint32_t first = 0, with_x = 0; first < tiles; first += stage_tiles) {
            uint32_t end = min(tiles, first + stage_tiles);
            char *stage = ring.await_empty();
            if (is_elected())
                ring.full().arrive_expecting((end - first) * tile_bytes + rows * row_bytes(first));
#pragma unroll 1
            for (uint32_t tile = first; tile < end;) {
                if (tile == run_end) {
                    const void *next = band.next_page;
                    run = pointer_of_lane(static_cast<const char *>(tile == band.adjacent_tiles
                                                                        ? next
                                                                        : band.tile(work, tile)),
                                          0);
                    run_end += work.batch.page.bytes / tile_bytes;
                }
                uint32_t count = min(end, run_end) - tile;
                if (is_elected())
                    tma_copy(stage + (tile - first) * tile_bytes, run, count * tile_bytes,
                             ring.full(), evict_first());
                run += count * tile_bytes;
                tile += count;
            }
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

    /* All consumers call it. Odd quads read the halves of a row of A in the other order, which
     * puts them on other banks than their neighbours. */
    template <int WARPS>
    DEVICE_INLINE void multiply(const band_of_a &band, const consumer &me, ring_cursor &ring,
                                float (&shares)[WARPS][8][16]) const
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

            /* The other block of a pair has no part in these stages. */
            mbarrier &empty = ring.advance();
            __syncwarp();
            if (lane_id() < me.blocks)
                empty.arrive();
        }
        float sums[1][4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[0][i] = halves[0][i] + halves[1][i];
        gather_dots(shares, sums, store);
    }

    /* A warp of its own calls it, since these loads wait microseconds behind those of W. The
     * block's items are item_at(0) and on. */
    template <typename Memory, typename ItemAt>
    DEVICE_INLINE void find_all(uint32_t count, Memory &memory, ItemAt item_at) const
    {
        for (uint32_t place = lane_id(); place < count; place += 32)
            memory.items[place] = find(item_at(place));
        memory.items_found.arrive();
    }

    /* The producer and the consumers call it last. If they did nothing before, the first item
     * `starts_early`. */
    template <int WARPS, int MOST_ITEMS>
    DEVICE_INLINE void run(uint32_t count, const consumer &me, ring_cursor &ring,
                           ring_shrink_memory<WARPS, MOST_ITEMS> &memory, bool starts_early) const
    {
        memory.items_found.await(0);
        for (const streamed_band *band = memory.items; band < memory.items + count; band++) {
            if (__shfl_sync(ALL_LANES, band->height, 0) == 0)
                continue;
            if (me.warp == WARPS)
                load(*band, ring, starts_early && band == memory.items ? ring.stages : 0);
            else
                multiply(*band, me, ring, memory.shares);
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
