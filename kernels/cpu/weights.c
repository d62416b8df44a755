#include "kernels/cpu/weights.h"

#include <string.h>

/* Rows are converted this many values at a time, on their way into or out of a panel. */
#define PIECE 256

void *take_weight_bytes(struct device *device, uint64_t size_bytes)
{
    if (device->weight_carver.used_bytes + size_bytes > device->weights.size_bytes) {
        device->fault = "the weights need more memory than the device was opened with";
        return NULL;
    }
    return carve(&device->weight_carver, size_bytes, 1);
}

struct matrix device_matrix_new(struct device *device, uint32_t rows, uint32_t columns)
{
    uint64_t size_bytes = matrix_bytes(rows, columns, device->config.weight_dtype);
    return (struct matrix){
        .data = take_weight_bytes(device, size_bytes), .rows = rows, .columns = columns};
}

const float *device_vector_new(struct device *device, const float *values, uint32_t length)
{
    float *vector = take_weight_bytes(device, vector_bytes(length));
    if (vector)
        memcpy(vector, values, length * sizeof *vector);
    return vector;
}

/* Steps count elements. The two sizes are spelled out so that each copy is one move. */
static void copy_strided(char *to, size_t to_step, const char *from, size_t from_step,
                         uint32_t count, enum dtype dtype)
{
    if (dtype_bytes(dtype) == 4)
        for (size_t i = 0; i < count; i++)
            memcpy(to + i * to_step * 4, from + i * from_step * 4, 4);
    else
        for (size_t i = 0; i < count; i++)
            memcpy(to + i * to_step * 2, from + i * from_step * 2, 2);
}

static void write_piece(const struct device *device, const struct matrix *matrix, uint32_t row,
                        uint32_t column, const void *values, enum dtype dtype)
{
    char piece[PIECE * sizeof(float)];
    enum dtype stored = device->config.weight_dtype;
    uint32_t count = smaller(PIECE, matrix->columns - column);
    dtype_convert(piece, stored, values, dtype, count);
    copy_strided(matrix_element(device, matrix, row, column), PANEL_ROWS, piece, 1, count, stored);
}

bool matrix_has_rows(const struct matrix *matrix, uint32_t first_row, uint32_t rows)
{
    return (matrix->data && (uint64_t)first_row + rows <= matrix->rows) ||
           cpu_fail("%u rows from row %u do not fit a matrix of %u rows", rows, first_row,
                    matrix->data ? matrix->rows : 0);
}

bool device_matrix_write(struct device *device, const struct matrix *matrix, uint32_t first_row,
                         uint32_t rows, const void *values, enum dtype dtype)
{
    if (!matrix_has_rows(matrix, first_row, rows))
        return false;
    for (uint32_t row = 0; row < rows; row++) {
        for (uint32_t column = 0; column < matrix->columns; column += PIECE) {
            uint64_t index = (uint64_t)row * matrix->columns + column;
            write_piece(device, matrix, first_row + row, column,
                        (const char *)values + index * dtype_bytes(dtype), dtype);
        }
    }
    return true;
}

void matrix_read_row(const struct device *device, const struct matrix *matrix, uint32_t row,
                     float *values)
{
    char piece[PIECE * sizeof(float)];
    enum dtype stored = device->config.weight_dtype;
    for (uint32_t column = 0; column < matrix->columns; column += PIECE) {
        uint32_t count = smaller(PIECE, matrix->columns - column);
        copy_strided(piece, 1, matrix_element(device, matrix, row, column), PANEL_ROWS, count,
                     stored);
        dtype_convert(values + column, DTYPE_F32, piece, stored, count);
    }
}

struct randomizing {
    const struct device *device;
    const struct matrix *matrix;
    struct seeded_rows seeded;
};

/* Panels count from the one that holds the first row. */
static void randomize_panel(const void *context, uint32_t panel, uint32_t thread)
{
    (void)thread;
    const struct randomizing *job = context;
    struct seeded_rows seeded = job->seeded;
    uint32_t start = (seeded.first_row / PANEL_ROWS + panel) * PANEL_ROWS;
    uint32_t first_row = larger(start, seeded.first_row);
    uint32_t rows = smaller(start + PANEL_ROWS, seeded.first_row + seeded.rows) - first_row;
    for (uint32_t column = 0; column < job->matrix->columns; column++) {
        float values[PANEL_ROWS];
        for (uint32_t i = 0; i < rows; i++)
            values[i] = seeded_value(seeded, first_row - seeded.first_row + i, column);
        dtype_convert(matrix_element(job->device, job->matrix, first_row, column),
                      job->device->config.weight_dtype, values, DTYPE_F32, rows);
    }
}

void device_matrix_randomize(struct device *device, const struct matrix *matrix,
                             struct seeded_rows seeded)
{
    struct randomizing job = {device, matrix, seeded};
    uint32_t panels = divide_up(seeded.first_row % PANEL_ROWS + seeded.rows, PANEL_ROWS);
    if (matrix->data)
        threads_run(device->threads, panels, randomize_panel, &job);
}
