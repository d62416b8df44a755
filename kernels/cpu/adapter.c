#include "kernels/cpu/adapter.h"

uint32_t adapter_find_row(const struct adapter *adapter, uint32_t token)
{
    uint32_t low = 0, high = adapter->module->row_count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (adapter_row_token(adapter, middle) < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void adapter_dot_rows(const struct adapter *adapter, struct tiled_matrix matrix, uint32_t rows,
                      uint32_t row, uint32_t count, struct gemm gemm)
{
    const float *x = gemm.x;
    uint32_t columns = gemm.depth;
    gemm.w_stride = TILE_COLUMNS;
    gemm.dtype = adapter->device->config.page.dtype;
    gemm.width = count;
    for (uint32_t column = 0; column < columns; column += TILE_COLUMNS) {
        gemm.x = x + column;
        gemm.w = adapter_element(adapter, matrix, rows, columns, row, column);
        gemm.depth = smaller(TILE_COLUMNS, columns - column);
        adapter->device->loops->multiply_transposed(&gemm);
    }
}

void adapter_expand(const struct adapter *adapter, uint32_t outputs, uint32_t band,
                    const float *low, struct patch patch)
{
    const struct packed_module *module = adapter->module;
    adapter->device->loops->multiply(&(struct gemm){
        .out = patch.values,
        .out_stride = patch.stride,
        .x = low,
        .x_stride = TILE_ROWS,
        .w = adapter_element(adapter, module->b, module->rank, outputs, band * TILE_ROWS,
                             patch.column),
        .w_stride = TILE_COLUMNS,
        .dtype = adapter->device->config.page.dtype,
        .rows = patch.rows,
        .depth = band_rows(module->rank, band),
        .width = patch.width,
    });
}

void adapter_apply_vectors(const struct adapter *adapter, struct patch patch)
{
    const struct packed_module *module = adapter->module;
    if (module->has_gain) {
        const float *gain = adapter_value(adapter, module->gain, patch.column);
        for (uint32_t row = 0; row < patch.rows; row++)
            for (uint32_t i = 0; i < patch.width; i++)
                patch.values[row * patch.stride + i] *= gain[i];
    }
    if (module->has_bias) {
        const float *bias = adapter_value(adapter, module->bias, patch.column);
        for (uint32_t row = 0; row < patch.rows; row++)
            for (uint32_t i = 0; i < patch.width; i++)
                patch.values[row * patch.stride + i] += adapter->term->weight * bias[i];
    }
}
