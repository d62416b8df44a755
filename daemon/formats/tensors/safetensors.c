#include "formats/tensors/safetensors.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/json/json.h"
#include "base/json/size.h"
#include "base/memory.h"
#include "base/size.h"

#define LENGTH_BYTES 8
#define MAX_HEADER_BYTES 100000000
#define DAMAGED "%s is not a valid safetensors file"

static const struct element_type {
    const char *name;
    uint32_t bytes;
    bool foreign;
    enum dtype dtype;
} element_types[] = {
    {"F32", 4, .dtype = DTYPE_F32},   {"F16", 2, .dtype = DTYPE_F16},
    {"BF16", 2, .dtype = DTYPE_BF16}, {"F64", 8, .foreign = true},
    {"F8_E4M3", 1, .foreign = true},  {"F8_E5M2", 1, .foreign = true},
    {"BOOL", 1, .foreign = true},     {"I8", 1, .foreign = true},
    {"U8", 1, .foreign = true},       {"I16", 2, .foreign = true},
    {"U16", 2, .foreign = true},      {"I32", 4, .foreign = true},
    {"U32", 4, .foreign = true},      {"I64", 8, .foreign = true},
    {"U64", 8, .foreign = true},
};

/* A tensor whose range is not yet known to lie within the file. */
struct entry {
    struct tensor tensor;
    uint64_t begin, end;
};

static bool read_size(const json_t *array, size_t index, uint64_t *out)
{
    const json_t *value = json_array_get(array, index);
    *out = json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static bool read_shape(const json_t *shape, struct tensor *tensor)
{
    if (!json_is_array(shape) || json_array_size(shape) > TENSOR_MAX_DIMENSIONS)
        return false;
    tensor->dimensions = json_array_size(shape);
    tensor->count = 1;
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        if (!read_size(shape, i, &tensor->shape[i]) ||
            !size_multiply(tensor->count, tensor->shape[i], &tensor->count))
            return false;
    return true;
}

static const struct element_type *find_element_type(const char *name)
{
    for (size_t i = 0; name && i < COUNT_OF(element_types); i++)
        if (strcmp(name, element_types[i].name) == 0)
            return &element_types[i];
    return NULL;
}

static bool read_entry(const json_t *description, struct entry *entry, struct error *err)
{
    struct tensor *tensor = &entry->tensor;
    const char *type_name = json_string_value(json_object_get(description, "dtype"));
    const struct element_type *type = find_element_type(type_name);
    if (!type)
        return fail(err, ERR_INVALID, "tensor %s has the unknown type '%s'", tensor->name,
                    type_name ? type_name : "");
    tensor->dtype = type->dtype;
    tensor->foreign_dtype = type->foreign ? type->name : NULL;
    if (!read_shape(json_object_get(description, "shape"), tensor))
        return fail(err, ERR_INVALID, "tensor %s has an invalid shape", tensor->name);

    const json_t *offsets = json_object_get(description, "data_offsets");
    if (json_array_size(offsets) != 2 || !read_size(offsets, 0, &entry->begin) ||
        !read_size(offsets, 1, &entry->end) || entry->end < entry->begin ||
        !size_multiply(tensor->count, type->bytes, &tensor->size_bytes) ||
        tensor->size_bytes != entry->end - entry->begin)
        return fail(err, ERR_INVALID, "the data_offsets of tensor %s do not fit its shape %s",
                    tensor->name, tensor_shape_text(tensor).text);
    return true;
}

static int compare_ranges(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

/* Fills file->count entries, in the order of their data. */
static bool read_entries(json_t *header, struct tensor_file *file, struct entry *entries,
                         struct error *err)
{
    const char *name = NULL;
    json_t *description = NULL;
    json_object_foreach (header, name, description) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        struct entry *entry = &entries[file->count++];
        entry->tensor.name = tensor_file_adopt(file, xstrdup(name));
        if (!read_entry(description, entry, err))
            return false;
    }
    qsort(entries, file->count, sizeof *entries, compare_ranges);
    for (size_t i = 0; i < file->count; i++) {
        uint64_t expected = i ? entries[i - 1].end : 0;
        if (entries[i].begin != expected)
            return fail(err, ERR_INVALID, "tensor %s %s", entries[i].tensor.name,
                        entries[i].begin < expected ? "overlaps another" : "follows a gap");
    }
    return true;
}

static bool fail_cut_off(const char *name, uint64_t size_bytes, uint64_t needed_bytes,
                         struct error *err)
{
    return fail(err, ERR_INVALID,
                "%s is cut off: it has %" PRIu64 " bytes and needs at least %" PRIu64
                "; download or copy it again",
                name, size_bytes, needed_bytes);
}

static bool place_tensors(const char *name, const struct entry *entries, uint64_t data_start,
                          struct tensor_file *file, struct error *err)
{
    uint64_t end = data_start + (file->count ? entries[file->count - 1].end : 0);
    if (end > file->mapping_bytes)
        return fail_cut_off(name, file->mapping_bytes, end, err);
    if (end < file->mapping_bytes)
        return fail(err, ERR_INVALID, DAMAGED ": %" PRIu64 " bytes follow its last tensor", name,
                    file->mapping_bytes - end);
    file->tensors = xcalloc(file->count + 1, sizeof *file->tensors);
    for (size_t i = 0; i < file->count; i++) {
        file->tensors[i] = entries[i].tensor;
        file->tensors[i].data = (const char *)file->mapping + data_start + entries[i].begin;
    }
    return true;
}

static bool read_mapping(const char *name, struct tensor_file *file, struct error *err)
{
    if (file->mapping_bytes <= LENGTH_BYTES)
        return fail_cut_off(name, file->mapping_bytes, LENGTH_BYTES + strlen("{}"), err);
    uint64_t header_bytes = 0;
    memcpy(&header_bytes, file->mapping, LENGTH_BYTES);
    header_bytes = le64toh(header_bytes);
    if (header_bytes > MAX_HEADER_BYTES && header_bytes <= file->mapping_bytes - LENGTH_BYTES)
        return fail(err, ERR_TOO_LARGE, "the header of %s is larger than the limit of %d MB", name,
                    MAX_HEADER_BYTES / 1000000);
    if (header_bytes > MAX_HEADER_BYTES)
        return fail(err, ERR_INVALID, DAMAGED ": it does not start with a header's length", name);
    uint64_t data_start = LENGTH_BYTES + header_bytes;
    if (data_start > file->mapping_bytes)
        return fail_cut_off(name, file->mapping_bytes, data_start, err);

    const char *text = (const char *)file->mapping + LENGTH_BYTES;
    if (!json_check_values(json_count_values(text, header_bytes), MAX_FILE_VALUES, name, err))
        return false;
    json_error_t problem;
    json_t *header = json_loadb(text, header_bytes, JSON_REJECT_DUPLICATES, &problem);
    if (!json_is_object(header)) {
        fail(err, ERR_INVALID, DAMAGED ": %s in its header", name,
             header ? "no object" : problem.text);
        json_decref(header);
        return false;
    }
    struct entry *entries = xcalloc(json_object_size(header) + 1, sizeof *entries);
    bool ok = (read_entries(header, file, entries, err) || fail_context(err, DAMAGED, name)) &&
              place_tensors(name, entries, data_start, file, err);
    free(entries);
    json_decref(header);
    return ok;
}

bool safetensors_open(const char *path, struct tensor_file *out, struct error *err)
{
    if (tensor_file_map(path, out, err) && read_mapping(basename(path), out, err))
        return true;
    tensor_file_close(out);
    return false;
}
