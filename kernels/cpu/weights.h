/* weights.h - the order of a base matrix in memory.
 *
 * A matrix is a run of panels. A panel is PANEL_ROWS rows stored transposed, [column][row], so a
 * GEMM reads it once from start to end and each value of the input meets a whole vector of
 * outputs. The last panel is padded with zero rows.
 */
#pragma once

#include "kernels/cpu/device.h"

#define PANEL_ROWS MATRIX_ROW_GROUP

static inline char *matrix_element(const struct device *device, const struct matrix *matrix,
                                   uint32_t row, uint32_t column)
{
    uint64_t panel = row / PANEL_ROWS;
    uint64_t index = (panel * matrix->columns + column) * PANEL_ROWS + row % PANEL_ROWS;
    return (char *)matrix->data + index * dtype_bytes(device->config.weight_dtype);
}

/* NULL, with a fault, when the device has no more. */
void *take_weight_bytes(struct device *device, uint64_t size_bytes);

/* False, with device_failure() set, unless the matrix exists and has these rows. */
bool matrix_has_rows(const struct matrix *matrix, uint32_t first_row, uint32_t rows);

void matrix_read_row(const struct device *device, const struct matrix *matrix, uint32_t row,
                     float *values);
