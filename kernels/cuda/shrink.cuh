/* shrink.cuh - the first half of a LoRA product: low = weight * scale * A x, band by band.
 *
 * Nothing in either half is atomic. Sums have a fixed order, and a step repeats bit for bit.
 */
#pragma once

#include "kernels/cuda/pages.cuh"

constexpr int SHRINK_WARPS = 8;

/* Where a band's 8 GROUPS rows x 16 ranks start in `low`. */
template <int GROUPS> DEVICE_INLINE uint32_t low_index(uint32_t band, uint32_t stacked_index)
{
    return (band * MAX_STACKED + stacked_index) * 8 * GROUPS * TILE_ROWS;
}

/* Dots one band of a tiled matrix with `rows` rows of x, and calls take(row of the band, row of x,
 * sum) as gather_dots does. The block's warps take turns at its tiles. */
template <typename T, int GROUPS, typename Take>
DEVICE_INLINE void dot_band(packed_version version, tiled_matrix matrix, uint32_t matrix_rows,
                            uint32_t band, const T *x_RW, uint32_t rows, uint32_t width, Take take)
{
    constexpr int TILES = 2; /* in flight for each warp */
    uint32_t height = band_rows(matrix_rows, band), tiles = tile_count(width), g = quad_id();
    float sums[GROUPS][4] = {};

    for (uint32_t first = warp_id() * TILES; first < tiles; first += SHRINK_WARPS * TILES) {
        uint4 low[2 * TILES], high[2 * TILES], x[2 * TILES][GROUPS];
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            uint32_t tile = first + i / 2, within = i % 2 * 32 + 8 * lane_in_quad();
            uint32_t column = tile * TILE_COLUMNS + within;
            const T *row = version.tile<T>(matrix, matrix_rows, width, band, min(tile, tiles - 1)) +
                           g * TILE_COLUMNS + within;
            low[i] = load_if(column < width && g < height, row);
            high[i] = load_if(column < width && g + 8 < height, row + 8 * TILE_COLUMNS);
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                x[i][group] = load_if(column < width && 8 * group + g < rows,
                                      x_RW + (8 * group + g) * width + column);
        }
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++)
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                dot_rows<T>(sums[group], low[i], high[i], x[i][group]);
    }
    __shared__ dot_shares<SHRINK_WARPS, GROUPS> shares;
    gather_dots(shares, sums, take);
}

/* A shrink's items are its bands, each for every one of the stacked projections. */
template <typename T> struct shrink_arguments {
    struct batch batch;
    const lora_band *bands;
    const uint32_t *band_total;
    uint32_t module;
    uint32_t stacked;
    const T *x_RK;
    uint32_t width;
    T *low;

    DEVICE_INLINE uint32_t items() const
    {
        return *band_total * stacked;
    }
};

template <typename T>
shrink_arguments<T> shrink_arguments_for(const struct device *device, const product_job &job)
{
    const cuda_plan &plan = device->space.plan;
    bool is_head = job.module == MODULE_HEAD;
    const cuda_routing &routing = device->space.routing;
    return {device->batch, job.routed ? routing.lists.bands : is_head ? plan.by_output.bands : plan.by_row.bands, job.routed ? routing.band_total : is_head ? &plan.header->output_bands : &plan.header->row_bands,
            job.module,
            job.stacked,
            static_cast<const T *>(job.x),
            job.weight->columns,
            static_cast<T *>(device->space.low)};
}

/* One item of a shrink, looked up in its version. */
struct band_of_a {
    lora_band listed;
    uint32_t item;
    tiled_matrix a;
    uint32_t rank;
    uint32_t height; /* 0 where the module has no such band */
    float scale;

    template <typename T>
    DEVICE_INLINE const T *tile(const shrink_arguments<T> &work, uint32_t index) const
    {
        return packed_version{work.batch, listed.first_page_id}.tile<T>(a, rank, work.width,
                                                                        listed.index, index);
    }

    /* The `take` for gather_dots. */
    template <int GROUPS, typename T>
    DEVICE_INLINE auto store_low(const shrink_arguments<T> &work) const
    {
        T *low = work.low + low_index<GROUPS>(item / work.stacked, item % work.stacked);
        return [low, factor = scale](uint32_t r, uint32_t row, float sum) {
            low[row * TILE_ROWS + r] = T(factor * sum);
        };
    }
};

template <typename T>
DEVICE_INLINE band_of_a find_band(const shrink_arguments<T> &work, uint32_t item)
{
    lora_band listed = work.bands[item / work.stacked];
    const packed_module *packed =
        packed_version{work.batch, listed.first_page_id}.module(work.module + listed.module_offset + item % work.stacked);
    uint32_t rank = packed->rank;
    uint32_t height = listed.index < band_count(rank) ? band_rows(rank, listed.index) : 0;
    return {listed, item, packed->a, rank, height, packed->scale * listed.weight};
}

/* The grid's first `blocks` blocks call this, and take turns at the items. */
template <typename T, int GROUPS>
DEVICE_INLINE void shrink_items(const shrink_arguments<T> &work, uint32_t blocks)
{
    for (uint32_t item = blockIdx.x; item < work.items(); item += blocks) {
        band_of_a band = find_band(work, item);
        if (band.height == 0)
            continue;

        /* In a step of few rows no other block reads these tiles, so ask for all at once. */
        for (uint32_t i = threadIdx.x; GROUPS == 1 && i < tile_count(work.width); i += blockDim.x)
            prefetch(band.tile(work, i), band.height * TILE_COLUMNS * sizeof(T));

        await_inputs();
        dot_band<T, GROUPS>({work.batch, band.listed.first_page_id}, band.a, band.rank,
                            band.listed.index,
                            work.x_RK + uint64_t(band.listed.first_row) * work.width,
                            band.listed.rows, work.width, band.store_low<GROUPS>(work));
    }
}
