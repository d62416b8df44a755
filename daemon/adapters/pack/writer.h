/* writer.h - lays plain arrays out as a packed run: the module table, tiles and vectors.
 *
 * Make the same calls twice: with a NULL run to learn the size, then with a run of that size.
 * Every byte up to the end is written, so equal input gives equal bytes.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/layout.h"

struct pack_writer {
    struct page_layout page;
    char *run;
    uint64_t used_bytes;
    bool not_finite; /* a tile holds a NaN or an infinity */
};

/* A row-major matrix of `rows` x `columns`, at any alignment. */
struct pack_matrix {
    const void *data;
    enum dtype dtype;
    uint32_t rows;
    uint32_t columns;
    bool transposed; /* `data` is columns x rows instead, as PEFT stores B */
};

/* Starts with a table in which every module is untouched. */
struct pack_writer pack_writer_start(const struct model_shape *shape, struct page_layout page,
                                     void *run);

struct tiled_matrix pack_writer_add_matrix(struct pack_writer *writer, struct pack_matrix matrix);

/* The same for a matrix whose rows lie apart. */
struct pack_row {
    const void *data;
    enum dtype dtype;
};
struct tiled_matrix pack_writer_add_rows(struct pack_writer *writer, const struct pack_row *rows,
                                         uint32_t row_count, uint32_t columns);

/* `values` are floats or uint32_t. */
struct place pack_writer_add_vector(struct pack_writer *writer, const void *values, uint32_t count);

void pack_writer_set_module(struct pack_writer *writer, uint32_t module,
                            const struct packed_module *packed);

uint32_t pack_writer_pages(const struct pack_writer *writer);

/* Adds zeros up to the end of the last page. */
void pack_writer_fill_page(struct pack_writer *writer);
