#include "kernels/cpu/quantized.h"

#include <string.h>

#include "kernels/cpu/weights.h"

/* Columns are unpacked this many at a time, into a buffer that stays in the first-level cache. */
#define PIECE 64

struct panel {
    uint8_t *codes;
    void *scales;   /* float, or exponents */
    uint8_t *zeros; /* or NULL */
    size_t column_bytes;
};

static struct quantized_layout parts_of(const struct matrix *matrix)
{
    return quantized_layout_of(matrix->quant, matrix->rows, matrix->columns);
}

static struct panel panel_at(const struct matrix *matrix, uint64_t first_row)
{
    struct quantized_layout parts = parts_of(matrix);
    uint8_t *data = matrix->data;
    uint32_t bits = code_bits(matrix->quant.kind);
    uint64_t groups_before = first_row * group_count(matrix->quant, matrix->columns);
    return (struct panel){
        .codes = data + first_row * matrix->columns * bits / 8,
        .scales = data + parts.scales + groups_before * scale_bytes(matrix->quant.kind),
        .zeros = matrix->quant.kind == QUANT_UINT4 ? data + parts.zeros + groups_before : NULL,
        .column_bytes = PANEL_ROWS * bits / 8,
    };
}

struct matrix device_quantized_new(struct device *device, uint32_t rows, uint32_t columns,
                                   struct quant_format quant, const uint32_t *order)
{
    struct quantized_layout parts = quantized_layout_of(quant, rows, columns);
    char *data = take_weight_bytes(device, parts.end);
    for (uint32_t i = 0; data && quant.permuted && i < columns; i++)
        ((uint32_t *)(data + parts.order))[i] = order ? order[i] : i;
    return (struct matrix){data, rows, columns, quant};
}

const uint32_t *quantized_order(const struct matrix *matrix)
{
    return matrix->quant.permuted
               ? (const uint32_t *)((const char *)matrix->data + parts_of(matrix).order)
               : NULL;
}

/* A column at a time, so that the panel is written from start to end. */
static void write_panel(struct panel panel, uint32_t rows, struct quantized_rows from)
{
    size_t columns = from.columns, groups = group_count(from.quant, from.columns);
    for (size_t column = 0; column < columns; column++) {
        uint8_t codes[PANEL_ROWS] = {0};
        for (size_t row = 0; row < rows; row++)
            codes[row] = from.codes[row * columns + column];
        for (size_t row = 0; panel.column_bytes < PANEL_ROWS && row < PANEL_ROWS / 2; row++)
            codes[row] |= codes[row + PANEL_ROWS / 2] << 4;
        memcpy(panel.codes + column * panel.column_bytes, codes, panel.column_bytes);
    }
    for (size_t group = 0; group < groups; group++) {
        for (size_t row = 0; row < rows; row++) {
            float scale = from.scales[row * groups + group];
            if (from.quant.kind == QUANT_MXFP4)
                ((uint8_t *)panel.scales)[group * PANEL_ROWS + row] = exponent_of_scale(scale);
            else
                ((float *)panel.scales)[group * PANEL_ROWS + row] = scale;
            if (panel.zeros)
                panel.zeros[group * PANEL_ROWS + row] = from.zeros[row * groups + group];
        }
    }
}

bool device_quantized_write(struct device *device, const struct matrix *matrix, uint32_t first_row,
                            uint32_t rows, const struct quantized_rows *from)
{
    (void)device;
    if (!matrix_has_rows(matrix, first_row, rows))
        return false;
    for (uint32_t row = 0; row < rows; row += PANEL_ROWS)
        write_panel(panel_at(matrix, first_row + row), smaller(PANEL_ROWS, rows - row),
                    quantized_rows_after(*from, row));
    return true;
}

/* The panel's scales from `first`. Those that are kept as exponents go through `buffer`. */
static const float *scales_from(struct panel panel, enum quant_type kind, size_t first,
                                float buffer[PANEL_ROWS])
{
    if (kind != QUANT_MXFP4)
        return (const float *)panel.scales + first;
    const uint8_t *exponents = (const uint8_t *)panel.scales + first;
    for (size_t row = 0; row < PANEL_ROWS; row++)
        buffer[row] = scale_of_exponent(exponents[row]);
    return buffer;
}

void quantized_multiply(const struct device *device, const struct matrix *matrix,
                        uint32_t first_row, struct gemm gemm)
{
    _Alignas(64) float weights[PIECE * PANEL_ROWS], scales[PANEL_ROWS];
    struct panel panel = panel_at(matrix, first_row);
    uint32_t each = group_columns(matrix->quant, matrix->columns);
    gemm.w = weights;
    gemm.dtype = DTYPE_F32;
    gemm.w_stride = gemm.width = PANEL_ROWS;
    for (uint32_t column = 0; column < matrix->columns; column += gemm.depth) {
        size_t group = (size_t)(column / each) * PANEL_ROWS;
        gemm.depth = smaller(PIECE, smaller(each - column % each, matrix->columns - column));
        device->loops->unpack(&(struct unpacking){
            .out = weights,
            .kind = matrix->quant.kind,
            .codes = panel.codes + column * panel.column_bytes,
            .scales = scales_from(panel, matrix->quant.kind, group, scales),
            .zeros = panel.zeros ? panel.zeros + group : NULL,
            .columns = gemm.depth,
        });
        device->loops->multiply(&gemm);
        gemm.x += gemm.depth;
    }
}
