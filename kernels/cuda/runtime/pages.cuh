/* pages.cuh - finding pages and adapters in the pool. kernels/layout.h has the layouts. */
#pragma once

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/cuda/runtime/warp.cuh"

template <typename T> DEVICE_INLINE T *page_start(const batch &batch, uint32_t page)
{
    return reinterpret_cast<T *>(batch.header->pool + uint64_t(page) * batch.page.bytes);
}

/* A packed version, as a page list places it. */
struct packed_version {
    const struct batch &batch;
    uint32_t first_page_id;

    template <typename T> DEVICE_INLINE const T *at(place where) const
    {
        const char *page = page_start<char>(batch, batch.page_ids[first_page_id + where.page]);
        return reinterpret_cast<const T *>(page + where.byte);
    }

    DEVICE_INLINE const packed_module *module(uint32_t index) const
    {
        return at<packed_module>(
            place_of_item({0, 0}, index, sizeof(packed_module), batch.page.bytes));
    }

    template <typename T>
    DEVICE_INLINE const T *tile(tiled_matrix matrix, uint32_t rows, uint32_t columns, uint32_t band,
                                uint32_t index) const
    {
        return at<T>(place_of_tile(matrix, rows, columns, band, index, batch.page));
    }

    template <typename T>
    DEVICE_INLINE const T *element(tiled_matrix matrix, uint32_t rows, uint32_t columns,
                                   uint32_t row, uint32_t column) const
    {
        return tile<T>(matrix, rows, columns, row / TILE_ROWS, column / TILE_COLUMNS) +
               row % TILE_ROWS * TILE_COLUMNS + column % TILE_COLUMNS;
    }

    template <typename T> DEVICE_INLINE const T *value(place vector, uint32_t index) const
    {
        return at<T>(place_of_value(vector, index, batch.page.bytes));
    }
};

SHARED_INLINE bool same_terms(term_list a, term_list b)
{
    return a.first == b.first && a.count == b.count;
}

/* Writes the bands of a block with these terms, and returns their number. */
SHARED_INLINE uint32_t list_bands(const row_block &block, const step_term *terms, lora_band *bands)
{
    uint32_t count = 0;
    for (const step_term *term = terms; term < terms + block.terms.count; term++)
        for (uint32_t index = 0; index < band_count(term->rank); index++)
            bands[count++] = {block.first_row, block.rows, index, term->first_page_id,
                              term->weight};
    return count;
}

DEVICE_INLINE packed_version version_of_term(const batch &batch, uint32_t term)
{
    return {batch, batch.terms[term].first_page_id};
}

/* Eight values of a norm's weight: the base's, or the adapter's where it replaces them. */
DEVICE_INLINE octet norm_weights(const batch &batch, term_list terms, struct norm norm,
                                 uint32_t column)
{
    const float *weights = norm.weight + column;
    if (terms.features & FEATURE_NORMS) {
        packed_version version = version_of_term(batch, terms.first);
        const packed_module *packed = version.module(norm.module);
        if (packed->has_gain)
            weights = version.value<float>(packed->gain, column);
    }
    return load_octet(weights);
}

/* values = gain * values + sum(weight * bias) at eight columns, for each of ROWS rows. */
template <int ROWS>
DEVICE_INLINE void apply_vectors(const batch &batch, term_list terms, uint32_t module,
                                 uint32_t column, octet (&values)[ROWS], bool adds_biases = true)
{
    for (uint32_t term = terms.first; term < terms.first + terms.count; term++) {
        packed_version version = version_of_term(batch, term);
        const packed_module *packed = version.module(module);
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            if (packed->has_gain)
                multiply_by(values[i], load_octet(version.value<float>(packed->gain, column)));
            if (packed->has_bias && adds_biases)
                add_scaled(values[i], load_octet(version.value<float>(packed->bias, column)),
                           batch.terms[term].weight);
        }
    }
}
