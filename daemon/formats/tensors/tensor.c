#include "formats/tensors/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/files/lfs.h"
#include "base/memory.h"
#include "base/size.h"

static bool check_not_gguf(const void *bytes, uint64_t size_bytes, const char *name,
                           struct error *err)
{
    return size_bytes < 4 || memcmp(bytes, "GGUF", 4) != 0 ||
           fail(err, ERR_UNSUPPORTED,
                "%s is GGUF, llama.cpp's format: use the files that it was converted from", name);
}

static bool map_descriptor(int fd, const char *path, uint64_t size_bytes, struct tensor_file *file,
                           struct error *err)
{
    if (size_bytes == 0)
        return fail(err, ERR_INVALID, "%s is empty: download or copy it again", basename(path));
    void *mapping = mmap(NULL, size_bytes, PROT_READ, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED)
        return fail_errno(err, "cannot map %s", path);
    *file = (struct tensor_file){.mapping = mapping, .mapping_bytes = size_bytes};
    if (lfs_check_not_pointer(mapping, size_bytes, basename(path), err) &&
        check_not_gguf(mapping, size_bytes, basename(path), err))
        return true;
    tensor_file_close(file);
    return false;
}

bool tensor_file_map(const char *path, struct tensor_file *file, struct error *err)
{
    int fd = -1;
    uint64_t size_bytes = 0;
    *file = (struct tensor_file){0};
    if (!file_open(path, &fd, &size_bytes, err))
        return false;
    bool ok = map_descriptor(fd, path, size_bytes, file, err);
    close(fd);
    return ok;
}

void *tensor_file_adopt(struct tensor_file *file, void *block)
{
    file->blocks = array_reserve(file->blocks, &file->block_capacity, file->block_count + 1,
                                 sizeof *file->blocks);
    file->blocks[file->block_count++] = block;
    return block;
}

void tensor_file_close(struct tensor_file *file)
{
    if (file->mapping)
        munmap(file->mapping, file->mapping_bytes);
    for (size_t i = 0; i < file->block_count; i++)
        free(file->blocks[i]);
    free(file->blocks);
    free(file->tensors);
    *file = (struct tensor_file){0};
}

struct shape_text tensor_shape_text(const struct tensor *tensor)
{
    struct buffer sizes = {0};
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        buffer_printf(&sizes, "%s%" PRIu64, i ? ", " : "", tensor->shape[i]);
    struct shape_text out;
    snprintf(out.text, sizeof out.text, "[%s]", buffer_text(&sizes));
    buffer_free(&sizes);
    return out;
}

bool tensor_expect(const struct tensor *tensor, uint64_t rows, uint64_t columns, struct error *err)
{
    if (tensor->foreign_dtype)
        return fail(err, ERR_UNSUPPORTED, "tensor %s has type %s; lorad reads F32, F16 and BF16",
                    tensor->name, tensor->foreign_dtype);
    return tensor_expect_shape(tensor, (uint64_t[]){rows, columns}, columns ? 2 : 1, err);
}

bool tensor_expect_shape(const struct tensor *tensor, const uint64_t *shape, uint32_t dimensions,
                         struct error *err)
{
    struct tensor expected = {.dimensions = dimensions};
    memcpy(expected.shape, shape, dimensions * sizeof *shape);
    if (tensor->dimensions == dimensions &&
        memcmp(tensor->shape, shape, dimensions * sizeof *shape) == 0)
        return true;
    return fail(err, ERR_INVALID, "tensor %s has shape %s where %s is expected", tensor->name,
                tensor_shape_text(tensor).text, tensor_shape_text(&expected).text);
}

#define WIDEN_RUN 16

/* Runs of a fixed length, which the compiler turns into vector instructions. */
static void widen_bf16(const char *from, size_t runs, float *out)
{
    for (size_t run = 0; run < runs; run++) {
        uint16_t halves[WIDEN_RUN];
        uint32_t singles[WIDEN_RUN];
        memcpy(halves, from + run * sizeof halves, sizeof halves);
        for (size_t i = 0; i < WIDEN_RUN; i++)
            singles[i] = (uint32_t)halves[i] << 16;
        memcpy(out + run * WIDEN_RUN, singles, sizeof singles);
    }
}

/* DoRA's norms read a whole base model through this, and most bases are bf16. */
struct tensor tensor_matrix(const struct tensor *like, const void *data, uint64_t rows,
                            uint64_t columns)
{
    return (struct tensor){.name = like->name,
                           .data = data,
                           .dtype = like->dtype,
                           .dimensions = 2,
                           .shape = {rows, columns},
                           .count = rows * columns,
                           .size_bytes = rows * columns * dtype_bytes(like->dtype)};
}

const struct tensor *tensor_gather(struct tensor_file *file, const struct tensor *from,
                                   uint64_t first, uint64_t step, uint64_t count)
{
    uint64_t item_bytes = dtype_bytes(from->dtype);
    char *values = tensor_file_adopt(file, xmalloc(count * item_bytes));
    for (uint64_t i = 0; i < count; i++)
        memcpy(values + i * item_bytes, tensor_at(from, first + i * step), item_bytes);
    struct tensor vector = tensor_matrix(from, values, count, 1);
    vector.dimensions = 1;
    return tensor_file_adopt(file, xmemdup(&vector, sizeof vector));
}

void tensor_read(const struct tensor *tensor, uint64_t first, size_t count, float *out)
{
    size_t runs = tensor->dtype == DTYPE_BF16 ? count / WIDEN_RUN : 0, done = runs * WIDEN_RUN;
    widen_bf16(tensor_at(tensor, first), runs, out);
    dtype_convert(out + done, DTYPE_F32, tensor_at(tensor, first + done), tensor->dtype,
                  count - done);
}

#define COLUMN_RUN 256

void tensor_read_column(const struct tensor *tensor, uint64_t column, float *out)
{
    uint64_t rows = tensor->shape[0], item_bytes = dtype_bytes(tensor->dtype);
    uint64_t row_bytes = tensor->shape[1] * item_bytes;
    const char *from = tensor_at(tensor, column);
    char items[COLUMN_RUN * sizeof(float)] = {0};
    struct tensor run = tensor_matrix(tensor, items, 1, COLUMN_RUN);
    for (uint64_t first = 0; first < rows; first += COLUMN_RUN) {
        uint64_t count = MIN(COLUMN_RUN, rows - first);
        for (uint64_t i = 0; i < count; i++, from += row_bytes)
            if (item_bytes == sizeof(uint16_t)) /* a constant size makes it one move */
                memcpy(items + i * item_bytes, from, sizeof(uint16_t));
            else
                memcpy(items + i * item_bytes, from, sizeof(float));
        tensor_read(&run, 0, count, out + first);
    }
}

bool tensors_agree(const struct tensor *a, const struct tensor *b, uint64_t first, uint64_t count)
{
    if (a->dtype == b->dtype)
        return memcmp(tensor_at(a, first), tensor_at(b, first), count * dtype_bytes(a->dtype)) == 0;
    float left[256], right[COUNT_OF(left)];
    for (uint64_t done = 0; done < count; done += COUNT_OF(left)) {
        size_t part = MIN(COUNT_OF(left), count - done);
        tensor_read(a, first + done, part, left);
        tensor_read(b, first + done, part, right);
        for (size_t i = 0; i < part; i++)
            if (left[i] != right[i])
                return false;
    }
    return true;
}

/* The scans below look at eight bytes at a time. These masks repeat for each value in them. */
static const struct {
    uint64_t sign, exponent, exponent_one;
} masks[] = {
    [DTYPE_F32] = {0x8000000080000000, 0x7f8000007f800000, 0x0080000000800000},
    [DTYPE_F16] = {0x8000800080008000, 0x7c007c007c007c00, 0x0400040004000400},
    [DTYPE_BF16] = {0x8000800080008000, 0x7f807f807f807f80, 0x0080008000800080},
};

/* Eight bytes, with zeros for those past the end. */
static inline uint64_t word_at(const char *bytes, size_t at, size_t size_bytes)
{
    uint64_t word = 0;
    if (size_bytes - at >= sizeof word)
        memcpy(&word, bytes + at, sizeof word);
    else
        memcpy(&word, bytes + at, size_bytes - at);
    return word;
}

bool values_are_finite(const void *values, enum dtype dtype, size_t count)
{
    /* Adding one to an exponent of all ones, and to no other, carries into the sign's place. */
    uint64_t exponent = masks[dtype].exponent, one = masks[dtype].exponent_one, carries = 0;
    size_t size_bytes = count * dtype_bytes(dtype);
    for (size_t at = 0; at < size_bytes; at += sizeof(uint64_t))
        carries |= (word_at(values, at, size_bytes) & exponent) + one;
    return !(carries & masks[dtype].sign);
}

bool values_are_zero(const void *values, enum dtype dtype, size_t count)
{
    size_t size_bytes = count * dtype_bytes(dtype);
    for (size_t at = 0; at < size_bytes; at += sizeof(uint64_t))
        if (word_at(values, at, size_bytes) & ~masks[dtype].sign)
            return false;
    return true;
}
