#include "kernels/cpu/quantized.h"

#include <string.h>

#include "kernels/cpu/weights.h"

/* Columns are unpacked this many at a time, into a buffer that stays in the first-level cache. */
#define PIECE 64

struct panel {
    uint8_t *codes;
    float *scales;
    uint8_t *zeros; /* or NULL */
    size_t column_bytes;
};

static struct coded_parts parts_of(const struct matrix *matrix)
{
    return coded_parts_of(matrix->coding, matrix->rows, matrix->columns);
}

static struct panel panel_at(const struct matrix *matrix, uint64_t first_row)
{
    struct coded_parts parts = parts_of(matrix);
    uint8_t *data = matrix->data;
    uint32_t bits = code_bits(matrix->coding.kind);
    uint64_t groups_before = first_row * group_count(matrix->coding, matrix->columns);
    return (struct panel){
        .codes = data + first_row * matrix->columns * bits / 8,
        .scales = (float *)(data + parts.scales) + groups_before,
        .zeros = matrix->coding.kind == CODES_UINT4 ? data + parts.zeros + groups_before : NULL,
        .column_bytes = PANEL_ROWS * bits / 8,
    };
}

struct matrix device_coded_new(struct device *device, uint32_t rows, uint32_t columns,
                               struct coding coding, const uint32_t *order)
{
    struct coded_parts parts = coded_parts_of(coding, rows, columns);
    char *data = take_weight_bytes(device, parts.end);
    for (uint32_t i = 0; data && coding.permuted && i < columns; i++)
        ((uint32_t *)(data + parts.order))[i] = order ? order[i] : i;
    return (struct matrix){data, rows, columns, coding};
}

const uint32_t *coded_order(const struct matrix *matrix)
{
    return matrix->coding.permuted
               ? (const uint32_t *)((const char *)matrix->data + parts_of(matrix).order)
               : NULL;
}

/* A column at a time, so that the panel is written from start to end. */
static void write_panel(struct panel panel, uint32_t rows, struct coded_rows from)
{
    size_t columns = from.columns, groups = group_count(from.coding, from.columns);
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
            panel.scales[group * PANEL_ROWS + row] = from.scales[row * groups + group];
            if (panel.zeros)
                panel.zeros[group * PANEL_ROWS + row] = from.zeros[row * groups + group];
        }
    }
}

bool device_coded_write(struct device *device, const struct matrix *matrix, uint32_t first_row,
                        uint32_t rows, const struct coded_rows *from)
{
    (void)device;
    if (!matrix_has_rows(matrix, first_row, rows))
        return false;
    for (uint32_t row = 0; row < rows; row += PANEL_ROWS)
        write_panel(panel_at(matrix, first_row + row), smaller(PANEL_ROWS, rows - row),
                    coded_rows_after(*from, row));
    return true;
}

void coded_multiply(const struct device *device, const struct matrix *matrix, uint32_t first_row,
                    struct product product)
{
    _Alignas(64) float weights[PIECE * PANEL_ROWS];
    struct panel panel = panel_at(matrix, first_row);
    uint32_t each = group_columns(matrix->coding, matrix->columns);
    product.w = weights;
    product.dtype = DTYPE_F32;
    product.w_stride = product.width = PANEL_ROWS;
    for (uint32_t column = 0; column < matrix->columns; column += product.depth) {
        size_t group = (size_t)(column / each) * PANEL_ROWS;
        product.depth = smaller(PIECE, smaller(each - column % each, matrix->columns - column));
        device->loops->unpack(&(struct unpacking){
            .out = weights,
            .kind = matrix->coding.kind,
            .codes = panel.codes + column * panel.column_bytes,
            .scales = panel.scales + group,
            .zeros = panel.zeros ? panel.zeros + group : NULL,
            .columns = product.depth,
        });
        device->loops->multiply(&product);
        product.x += product.depth;
    }
}
