/* adapter.h - reads one module of a packed version where it lies in the pool. */
#pragma once

#include "kernels/cpu/device.h"

struct adapter {
    const struct device *device;
    const struct step_term *term;
    const uint32_t *pages;
    const struct packed_module *module;
};

static inline const void *adapter_bytes(const struct adapter *adapter, struct place place)
{
    return pool_page(adapter->device, adapter->pages[place.page]) + place.byte;
}

/* What a term of the current step does to a module. */
static inline struct adapter adapter_of(const struct device *device, uint32_t term, uint32_t module)
{
    struct adapter adapter = {.device = device, .term = &device->step->terms[term]};
    adapter.pages = device->step->page_ids + adapter.term->first_page_id;
    adapter.module =
        adapter_bytes(&adapter, place_of_item((struct place){0, 0}, module, sizeof *adapter.module,
                                              device->config.page.bytes));
    return adapter;
}

/* Element (row, column) of a rows x columns matrix. Within its tile, rows are TILE_COLUMNS apart.
 */
static inline const void *adapter_element(const struct adapter *adapter, struct tiled_matrix matrix,
                                          uint32_t rows, uint32_t columns, uint32_t row,
                                          uint32_t column)
{
    struct page_layout page = adapter->device->config.page;
    struct place at =
        place_of_tile(matrix, rows, columns, row / TILE_ROWS, column / TILE_COLUMNS, page);
    at.byte += (row % TILE_ROWS * TILE_COLUMNS + column % TILE_COLUMNS) * dtype_bytes(page.dtype);
    return adapter_bytes(adapter, at);
}

/* Value `index` of a vector, followed by the rest of its line. */
static inline const void *adapter_value(const struct adapter *adapter, struct place vector,
                                        uint32_t index)
{
    return adapter_bytes(adapter,
                         place_of_value(vector, index, adapter->device->config.page.bytes));
}

/* The token that replacement row `index` stands for. */
static inline uint32_t adapter_row_token(const struct adapter *adapter, uint32_t index)
{
    return *(const uint32_t *)adapter_value(adapter, adapter->module->row_tokens, index);
}

/* The first replacement row for `token` or a later one, or row_count. */
uint32_t adapter_find_row(const struct adapter *adapter, uint32_t token);

/* Some rows of an activation, over columns that lie within one tile of a module's outputs. */
struct patch {
    float *values; /* at the first row and column */
    size_t stride;
    uint32_t rows;
    uint32_t column; /* counted from the module's first output */
    uint32_t width;
};

/* out += x M', for `count` rows of M from `row`, all in one band. M is `rows` x `gemm.depth`.
 * `gemm` supplies `out`, `x`, their strides, the number of rows and the depth. */
void adapter_dot_rows(const struct adapter *adapter, struct tiled_matrix matrix, uint32_t rows,
                      uint32_t row, uint32_t count, struct gemm gemm);

/* patch += low B, for one band of ranks. Rows of `low` are TILE_ROWS apart. */
void adapter_expand(const struct adapter *adapter, uint32_t outputs, uint32_t band,
                    const float *low, struct patch patch);

/* patch = gain * patch + weight * bias, for those that the module has. */
void adapter_apply_vectors(const struct adapter *adapter, struct patch patch);
