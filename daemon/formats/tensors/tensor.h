/* tensor.h - named arrays, and the open file that holds them, whatever its format. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/dtype.h"

#define TENSOR_MAX_DIMENSIONS 8

struct tensor {
    const char *name;
    const void *data; /* row-major, and not always aligned: read it with dtype_convert or memcpy */
    enum dtype dtype;
    const char *foreign_dtype; /* NULL, or the name of a type such as "I32" that `dtype` lacks */
    uint32_t dimensions;
    uint64_t shape[TENSOR_MAX_DIMENSIONS];
    uint64_t count;      /* of elements */
    uint64_t size_bytes; /* kept for safetensors only, where a type may be foreign */
};

struct tensor_file {
    struct tensor *tensors;
    size_t count;

    /* What the names and the data lie in. */
    void *mapping;
    uint64_t mapping_bytes;
    void **blocks;
    size_t block_count;
    size_t block_capacity;
};

/* Maps a file for a format's reader. An empty file and a Git LFS pointer are refused. */
bool tensor_file_map(const char *path, struct tensor_file *file, struct error *err);

/* Gives the file a block from malloc to free when it closes, and returns the block. */
void *tensor_file_adopt(struct tensor_file *file, void *block);

/* Leaves the struct zeroed. A zeroed one is allowed. */
void tensor_file_close(struct tensor_file *file);

/* Refuses all but a floating-point matrix of this shape or, with 0 columns, such a vector. */
bool tensor_expect(const struct tensor *tensor, uint64_t rows, uint64_t columns, struct error *err);

/* "[16, 4096]". Returned by value, for use as tensor_shape_text(t).text in a call. */
struct shape_text {
    char text[96];
};
struct shape_text tensor_shape_text(const struct tensor *tensor);

/* The address of an element. */
static inline const void *tensor_at(const struct tensor *tensor, uint64_t index)
{
    return (const char *)tensor->data + index * dtype_bytes(tensor->dtype);
}

/* A matrix with the name and the floating-point type of `like`, over other values. */
struct tensor tensor_matrix(const struct tensor *like, const void *data, uint64_t rows,
                            uint64_t columns);

/* Refuses all but this shape, whatever the type. */
bool tensor_expect_shape(const struct tensor *tensor, const uint64_t *shape, uint32_t dimensions,
                         struct error *err);

/* A vector of copies, which the file owns, of the elements first, first + step and so on. */
const struct tensor *tensor_gather(struct tensor_file *file, const struct tensor *from,
                                   uint64_t first, uint64_t step, uint64_t count);

/* Reads `count` elements, from index `first`, as floats. */
void tensor_read(const struct tensor *tensor, uint64_t first, size_t count, float *out);

/* Reads a column of a matrix, as floats. */
void tensor_read_column(const struct tensor *tensor, uint64_t column, float *out);

/* Whether `count` elements, from index `first` of both, have the same values in whatever types. */
bool tensors_agree(const struct tensor *a, const struct tensor *b, uint64_t first, uint64_t count);

/* Whether no value is NaN or infinite, and whether every value is zero. */
bool values_are_finite(const void *values, enum dtype dtype, size_t count);
bool values_are_zero(const void *values, enum dtype dtype, size_t count);
