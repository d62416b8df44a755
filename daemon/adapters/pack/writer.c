#include "adapters/pack/writer.h"

#include <string.h>

#include "base/size.h"
#include "formats/tensors/tensor.h"

#define TILE_VALUES (TILE_ROWS * TILE_COLUMNS)

static uint64_t offset_of(const struct pack_writer *writer, struct place at)
{
    return (uint64_t)at.page * writer->page.bytes + at.byte;
}

static void zero_up_to(struct pack_writer *writer, uint64_t offset)
{
    if (writer->run)
        memset(writer->run + writer->used_bytes, 0, offset - writer->used_bytes);
    writer->used_bytes = offset;
}

static struct place start_array(struct pack_writer *writer)
{
    zero_up_to(writer, round_up(writer->used_bytes, SECTION_ALIGNMENT));
    return (struct place){writer->used_bytes / writer->page.bytes,
                          writer->used_bytes % writer->page.bytes};
}

/* Moves the end past one more item of an array, and returns the item for the caller to fill. */
static char *add_item(struct pack_writer *writer, struct place array, uint32_t index,
                      uint32_t item_bytes)
{
    uint64_t offset =
        offset_of(writer, place_of_item(array, index, item_bytes, writer->page.bytes));
    zero_up_to(writer, offset);
    writer->used_bytes += item_bytes;
    return writer->run ? writer->run + offset : NULL;
}

struct pack_writer pack_writer_start(const struct model_shape *shape, struct page_layout page,
                                     void *run)
{
    struct pack_writer writer = {.page = page, .run = run};
    struct place last = place_of_item((struct place){0}, module_count(shape) - 1,
                                      sizeof(struct packed_module), page.bytes);
    zero_up_to(&writer, offset_of(&writer, last) + sizeof(struct packed_module));
    return writer;
}

/* The part of a matrix that one tile holds. */
struct window {
    uint32_t row, column, height, width;
};

/* A matrix, whose data is in `rows` instead when that is set. */
struct source {
    struct pack_matrix matrix;
    const struct pack_row *rows;
};

static struct pack_row row_of(const struct source *source, size_t row)
{
    const struct pack_matrix *matrix = &source->matrix;
    if (source->rows)
        return source->rows[row];
    return (struct pack_row){(const char *)matrix->data +
                                 row * matrix->columns * dtype_bytes(matrix->dtype),
                             matrix->dtype};
}

static void copy_window(char *tile, enum dtype dtype, const struct source *source,
                        struct window window)
{
    for (size_t row = 0; row < window.height; row++) {
        struct pack_row from = row_of(source, window.row + row);
        dtype_convert(tile + row * TILE_COLUMNS * dtype_bytes(dtype), dtype,
                      (const char *)from.data + (size_t)window.column * dtype_bytes(from.dtype),
                      from.dtype, window.width);
    }
}

/* Inlined for each element size, so that the copies become plain moves. */
static inline void transpose_window(char *tile, const struct pack_matrix *matrix,
                                    struct window window, size_t element_bytes)
{
    for (size_t column = 0; column < window.width; column++) {
        size_t first = (window.column + column) * matrix->rows + window.row;
        const char *from = (const char *)matrix->data + first * element_bytes;
        for (size_t row = 0; row < window.height; row++)
            memcpy(tile + (row * TILE_COLUMNS + column) * element_bytes, from + row * element_bytes,
                   element_bytes);
    }
}

static void copy_window_transposed(char *tile, enum dtype dtype, const struct pack_matrix *matrix,
                                   struct window window)
{
    float turned[TILE_VALUES];
    if (window.width < TILE_COLUMNS)
        memset(turned, 0, sizeof turned);
    if (matrix->dtype == DTYPE_F32)
        transpose_window((char *)turned, matrix, window, 4);
    else
        transpose_window((char *)turned, matrix, window, 2);
    dtype_convert(tile, dtype, turned, matrix->dtype, (size_t)window.height * TILE_COLUMNS);
}

/* Adds one array with the tiles of `bands` bands of equal height. */
static struct place add_bands(struct pack_writer *writer, const struct source *source,
                              uint32_t first_row, uint32_t bands, uint32_t height)
{
    const struct pack_matrix *matrix = &source->matrix;
    enum dtype dtype = writer->page.dtype;
    uint32_t tiles = tile_count(matrix->columns), values = height * TILE_COLUMNS;
    uint32_t tile_bytes = values * dtype_bytes(dtype);
    struct place array = start_array(writer);
    for (uint32_t index = 0; index < bands * tiles; index++) {
        char *tile = add_item(writer, array, index, tile_bytes);
        if (!tile)
            continue;
        uint32_t column = index % tiles * TILE_COLUMNS;
        struct window window = {first_row + index / tiles * height, column, height,
                                MIN(TILE_COLUMNS, matrix->columns - column)};
        if (window.width < TILE_COLUMNS)
            memset(tile, 0, tile_bytes);
        if (matrix->transposed)
            copy_window_transposed(tile, dtype, matrix, window);
        else
            copy_window(tile, dtype, source, window);
        writer->not_finite |= !values_are_finite(tile, dtype, values);
    }
    return array;
}

static struct tiled_matrix add_tiles(struct pack_writer *writer, struct source source)
{
    struct tiled_matrix tiled = {0};
    uint32_t rows = source.matrix.rows, rows_left = rows % TILE_ROWS;
    if (rows >= TILE_ROWS)
        tiled.full = add_bands(writer, &source, 0, rows / TILE_ROWS, TILE_ROWS);
    if (rows_left > 0)
        tiled.rest = add_bands(writer, &source, rows - rows_left, 1, rows_left);
    return tiled;
}

struct tiled_matrix pack_writer_add_matrix(struct pack_writer *writer, struct pack_matrix matrix)
{
    return add_tiles(writer, (struct source){.matrix = matrix});
}

struct tiled_matrix pack_writer_add_rows(struct pack_writer *writer, const struct pack_row *rows,
                                         uint32_t row_count, uint32_t columns)
{
    return add_tiles(writer, (struct source){{.rows = row_count, .columns = columns}, rows});
}

struct place pack_writer_add_vector(struct pack_writer *writer, const void *values, uint32_t count)
{
    struct place array = start_array(writer);
    const size_t line_bytes = TILE_COLUMNS * sizeof(float);
    for (uint32_t index = 0; index < tile_count(count); index++) {
        char *line = add_item(writer, array, index, line_bytes);
        if (!line)
            continue;
        size_t done_bytes = index * line_bytes;
        memset(line, 0, line_bytes);
        memcpy(line, (const char *)values + done_bytes,
               MIN(line_bytes, count * sizeof(float) - done_bytes));
    }
    return array;
}

void pack_writer_set_module(struct pack_writer *writer, uint32_t module,
                            const struct packed_module *packed)
{
    struct place at = place_of_item((struct place){0}, module, sizeof *packed, writer->page.bytes);
    if (writer->run)
        memcpy(writer->run + offset_of(writer, at), packed, sizeof *packed);
}

uint32_t pack_writer_pages(const struct pack_writer *writer)
{
    return divide_up(writer->used_bytes, writer->page.bytes);
}

void pack_writer_fill_page(struct pack_writer *writer)
{
    zero_up_to(writer, round_up(writer->used_bytes, writer->page.bytes));
}
