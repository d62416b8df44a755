/* helper_shrink_sm90.cuh - A x inside a fused GEMM, by its helper warps during their first tile.
 *
 * They have no epilogue to run then, and B t is needed only at a tile's end. An item is one piece
 * for one projection. Where there are few, they are cut into parts along x, and the last warp to
 * finish one adds up the parts in order. Warps take parts from a counter, so none ever waits for a
 * block that has not started.
 */
#pragma once

#include "kernels/cuda/lora/shrink.cuh"

template <typename T> struct helper_shrink {
    shrink_arguments<T> work;
    const segment_band *pieces;
    uint32_t low_stride;
    uint32_t warps;   /* of the whole grid; 0 if a kernel before has done the shrink */
    uint32_t readers; /* those of them that read `low` */
    uint32_t wanted_parts;
    uint32_t least_tiles;

    static constexpr uint32_t GROUPS = PIECE_ROWS / 8, PIECE_SUMS = PIECE_ROWS * TILE_ROWS;
    static constexpr uint32_t MOST_PARTS = MOST_SHRINK_PARTS * TILE_ROWS / PIECE_ROWS;

    /* Two counters follow those of the items. Each comes round to 0 with its last use. */
    static constexpr uint32_t TAKEN = MOST_PARTS, FINISHED = MOST_PARTS + 1;

    DEVICE_INLINE uint32_t items() const
    {
        return work.batch.header->pieces * work.stacked;
    }

    /* The whole warp calls it. */
    DEVICE_INLINE uint32_t count(uint32_t counter, uint32_t uses) const
    {
        uint32_t before = lane_id() == 0 ? atomicInc(&work.parts_done[counter], uses - 1) : 0;
        return __shfl_sync(ALL_LANES, before, 0);
    }

    /* Adds the dots over `halves` half tiles from `column`. Lane i has found the i-th tile. */
    template <uint32_t OWN_GROUPS, uint32_t AT_ONCE>
    DEVICE_INLINE void add_dots(float (&sums)[GROUPS][4], const segment_band &piece,
                                uint32_t height, const T *found, uint32_t column,
                                uint32_t halves) const
    {
        uint32_t g = quad_id();
        uint64_t policy = evict_normal();
        const T *x = work.x_RK + uint64_t(piece.first_row + g) * work.width;
        column += 8 * lane_in_quad();
#pragma unroll 1
        for (uint32_t first = 0; first < halves; first += AT_ONCE) {
            uint4 low[AT_ONCE], high[AT_ONCE], rows[AT_ONCE][OWN_GROUPS];
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++) {
                uint32_t half = first + i, own = column + 32 * half;
                bool exists = half < halves && own < work.width;
                const T *a =
                    pointer_of_lane(found, half / 2 % 32) + g * TILE_COLUMNS + own % TILE_COLUMNS;
                low[i] = load_once_if(exists && g < height, a, policy);
                high[i] = load_once_if(exists && g + 8 < height, a + 8 * TILE_COLUMNS, policy);
#pragma unroll
                for (uint32_t j = 0; j < OWN_GROUPS; j++)
                    rows[i][j] = load_once_if(exists && 8 * j + g < piece.rows,
                                              x + (8 * j * work.width + own), policy);
            }
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
#pragma unroll
                for (uint32_t j = 0; j < OWN_GROUPS; j++)
                    dot_rows<T>(sums[j], low[i], high[i], rows[i][j]);
        }
    }

    /* Whether this warp is the last at the item. If so, it has the sums of all parts. */
    DEVICE_INLINE bool merge(float (&sums)[GROUPS][4], uint32_t item, uint32_t part,
                             uint32_t parts) const
    {
        auto *all = reinterpret_cast<float4 *>(work.parts + item * parts * PIECE_SUMS) + lane_id();
#pragma unroll
        for (uint32_t j = 0; j < GROUPS; j++)
            all[(part * GROUPS + j) * 32] = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
        __threadfence();
        __syncwarp();
        if (count(item, parts) != parts - 1)
            return false;
        __threadfence();
#pragma unroll
        for (uint32_t i = 0; i < 4 * GROUPS; i++)
            sums[i / 4][i % 4] = 0;
#pragma unroll 2
        for (part = 0; part < parts; part++) {
#pragma unroll
            for (uint32_t j = 0; j < GROUPS; j++) {
                float4 term = __ldcg(&all[(part * GROUPS + j) * 32]);
                sums[j][0] += term.x;
                sums[j][1] += term.y;
                sums[j][2] += term.z;
                sums[j][3] += term.w;
            }
        }
        return true;
    }

    /* Whether that has finished the item. */
    DEVICE_INLINE bool shrink_part(uint32_t item, uint32_t part, uint32_t parts) const
    {
        uint32_t projection = item % work.stacked, tiles = tile_count(work.width);
        segment_band piece = pieces[item / work.stacked];
        packed_version version = {work.batch, piece.first_page_id};
        const packed_module *packed = version.module(work.module + projection);
        uint32_t rank = packed->rank;
        if (piece.index >= band_count(rank))
            return part == 0;

        float sums[GROUPS][4] = {};
        uint32_t height = band_rows(rank, piece.index), end = (part + 1) * tiles / parts;
#pragma unroll 1
        for (uint32_t first = part * tiles / parts; first < end; first += 32) {
            const T *found = version.tile<T>(packed->a, rank, work.width, piece.index,
                                             min(first + lane_id(), end - 1));
            if (first + lane_id() < end && piece.rows < PIECE_ROWS)
                prefetch(found, height * TILE_COLUMNS * sizeof(T));
            uint32_t column = first * TILE_COLUMNS, halves = 2 * min(end - first, 32U);
            if (piece.rows <= 8)
                add_dots<1, 6>(sums, piece, height, found, column, halves);
            else
                add_dots<GROUPS, 3>(sums, piece, height, found, column, halves);
        }
        float scale = packed->scale * piece.weight;
        if (parts > 1 && !merge(sums, item, part, parts))
            return false;

        auto *low = reinterpret_cast<uint32_t *>(work.low + projection * low_stride +
                                                 (piece.first_low + quad_id()) * TILE_ROWS);
#pragma unroll
        for (uint32_t i = 0; i < 2 * GROUPS; i++) {
            const float *own = &sums[i / 2][i % 2 * 2];
            uint32_t ranks = transpose_8x8(pack_pair<T>(scale * own[0], scale * own[1]));
            if (i / 2 * 8 + quad_id() < piece.rows)
                low[i / 2 * 4 * TILE_ROWS + i % 2 * 4 + lane_in_quad()] = ranks;
        }
        return true;
    }

    /* Every helper warp calls it first. */
    DEVICE_INLINE void run() const
    {
        if (warps == 0)
            return;
        uint32_t all = items(), most = tile_count(work.width) / least_tiles;
        uint32_t parts = max(min(min(wanted_parts, MOST_PARTS) / max(all, 1U), most), 1U);
        await_inputs();
#pragma unroll 1
        for (uint32_t at; (at = count(TAKEN, all * parts + warps)) < all * parts;) {
            if (!shrink_part(at / parts, at % parts, parts))
                continue;
            __threadfence();
            __syncwarp();
            count(FINISHED, all + readers);
        }
    }

    /* Each reader calls it once, before it reads. */
    DEVICE_INLINE void await_all() const
    {
        if (warps == 0)
            return;
        uint32_t all = items();
        if (lane_id() == 0)
            while (*static_cast<volatile uint32_t *>(&work.parts_done[FINISHED]) < all)
                __nanosleep(200);
        __threadfence();
        count(FINISHED, all + readers);
    }
};

/* For a grid of `blocks`, each with three helpers of which two read `low`; or 0 for no shrink. */
template <typename T>
helper_shrink<T> helper_shrink_for(const struct pass &pass, const gemm_job &job, uint32_t blocks)
{
    auto knob = [](const char *name, int usual) {
        return getenv(name) ? atoi(getenv(name)) : usual;
    };
    return {shrink_arguments_for<T>(pass, job),
            pass.space.metadata.all.pieces,
            segment_lists_for(pass, job).low_stride,
            3 * blocks,
            2 * blocks,
            knob("SH_PARTS", 3) * blocks,
            uint32_t(knob("SH_TILES", 6))};
}
