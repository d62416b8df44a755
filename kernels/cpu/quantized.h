/* quantized.h - quantized matrices in memory, and GEMMs with them.
 *
 * Codes lie in panels as plain weights do, [panel][column][row]. With 4 bits, byte i of a column
 * holds row i below row i + PANEL_ROWS / 2. Scales and zeros are [panel][group][row].
 */
#pragma once

#include "kernels/cpu/device.h"

/* The input column for each of the matrix's, or NULL when they are in order. */
const uint32_t *quantized_order(const struct matrix *matrix);

/* out += x W', for the panel that starts at `first_row`. `gemm` supplies `out`, `x` in the
 * matrix's order, their strides and the number of rows. */
void quantized_multiply(const struct device *device, const struct matrix *matrix,
                        uint32_t first_row, struct gemm gemm);
