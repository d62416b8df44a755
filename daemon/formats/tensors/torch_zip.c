#include "formats/tensors/torch_zip.h"

#include <stdlib.h>
#include <string.h>
#include <zip.h>

#include "base/memory.h"
#include "base/size.h"
#include "formats/tensors/pickle.h"

/* Compression, views and repeated names let a small file describe much; weights never need this. */
#define MAX_EXPANSION 4
#define SAVE_AGAIN "save the adapter as safetensors"

struct member {
    const char *bytes;
    uint64_t size_bytes;
};

struct archive {
    zip_t *zip;
    char *folder;           /* torch puts every member in one, named after the file */
    struct member *members; /* by index; read when first needed */
    struct tensor_file *file;
    uint64_t budget_bytes;
};

/* Where a tensor's elements lie in its storage. */
struct view {
    struct member storage;
    uint64_t offset;
    uint64_t strides[TENSOR_MAX_DIMENSIONS];
};

/* A block that lives as long as the file. */
static char *allocate(struct archive *archive, uint64_t size_bytes, struct error *err)
{
    if (size_bytes > archive->budget_bytes) {
        fail(err, ERR_TOO_LARGE, "it unpacks to more than %d times its size", MAX_EXPANSION);
        return NULL;
    }
    archive->budget_bytes -= size_bytes;
    char *block = malloc(size_bytes + 1);
    if (!block)
        fail(err, ERR_MEMORY, "it needs another %s of RAM", size_text(size_bytes).text);
    return block ? tensor_file_adopt(archive->file, block) : NULL;
}

static bool load_member(struct archive *archive, const zip_stat_t *entry, struct error *err)
{
    char *bytes = allocate(archive, entry->size, err);
    if (!bytes)
        return false;
    /* Reading past the end is what makes libzip compare the checksum. */
    zip_file_t *stream = zip_fopen_index(archive->zip, entry->index, 0);
    bool ok = stream && zip_fread(stream, bytes, entry->size) == (zip_int64_t)entry->size &&
              zip_fread(stream, bytes + entry->size, 1) == 0;
    if (stream)
        zip_fclose(stream);
    if (!ok)
        return fail(err, ERR_INVALID, "member %s is damaged", entry->name);
    archive->members[entry->index] = (struct member){bytes, entry->size};
    return true;
}

/* ERR_NOT_FOUND would speak of the adapter, so a missing member is ERR_INVALID. */
static bool read_member(struct archive *archive, const char *prefix, const char *name,
                        struct member *out, struct error *err)
{
    char *path = xasprintf("%s/%s%s", archive->folder, prefix, name);
    zip_stat_t entry;
    bool ok = zip_stat(archive->zip, path, 0, &entry) == 0
                  ? archive->members[entry.index].bytes || load_member(archive, &entry, err)
                  : fail(err, ERR_INVALID, "member %.200s is missing", path);
    if (ok)
        *out = archive->members[entry.index];
    free(path);
    return ok;
}

static bool read_size(const struct pickle_value *value, uint64_t *out)
{
    *out = (uint64_t)value->integer;
    return value->kind == PICKLE_INTEGER && value->integer >= 0;
}

static bool read_sizes(const struct pickle_value *tuple, size_t count, uint64_t *out)
{
    bool ok = tuple->kind == PICKLE_TUPLE && tuple->count == count;
    for (size_t i = 0; ok && i < count; i++)
        ok = read_size(tuple->items[i], &out[i]);
    return ok;
}

/* The id is ("storage", type, key, device, count). */
static bool read_storage(struct archive *archive, const struct pickle_value *id, enum dtype *dtype,
                         struct member *out, struct error *err)
{
    if (id->kind != PICKLE_PERSISTENT || id->count != 5 || id->items[1]->kind != PICKLE_GLOBAL ||
        id->items[1]->integer < GLOBAL_F32_STORAGE || id->items[2]->kind != PICKLE_STRING)
        return fail(err, ERR_INVALID, "it has no storage");
    int64_t type = id->items[1]->integer;
    *dtype = type == GLOBAL_F32_STORAGE   ? DTYPE_F32
             : type == GLOBAL_F16_STORAGE ? DTYPE_F16
                                          : DTYPE_BF16;
    return read_member(archive, "data/", id->items[2]->text, out, err);
}

/* Also sets the tensor's count. */
static bool view_fits(const struct view *view, struct tensor *tensor)
{
    uint64_t last = view->offset, size_bytes = 0;
    tensor->count = 1;
    for (uint32_t i = 0; i < tensor->dimensions; i++) {
        uint64_t reach = 0;
        if (!size_multiply(tensor->count, tensor->shape[i], &tensor->count) ||
            !size_multiply(MAX(tensor->shape[i], 1) - 1, view->strides[i], &reach) ||
            !size_add(last, reach, &last))
            return false;
    }
    return size_multiply(tensor->count, dtype_bytes(tensor->dtype), &size_bytes) &&
           (tensor->count == 0 || last < view->storage.size_bytes / dtype_bytes(tensor->dtype));
}

static bool is_row_major(const struct view *view, const struct tensor *tensor)
{
    uint64_t stride = 1;
    for (uint32_t i = tensor->dimensions; i-- > 0; stride *= tensor->shape[i])
        if (tensor->shape[i] != 1 && view->strides[i] != stride)
            return false;
    return true;
}

static bool place_data(struct archive *archive, const struct view *view, struct tensor *tensor,
                       struct error *err)
{
    size_t element_bytes = dtype_bytes(tensor->dtype);
    if (tensor->count > 0 && is_row_major(view, tensor)) {
        tensor->data = view->storage.bytes + view->offset * element_bytes;
        return true;
    }
    char *data = allocate(archive, tensor->count * element_bytes, err);
    for (uint64_t index = 0; data && index < tensor->count; index++) {
        uint64_t from = view->offset, rest = index;
        for (uint32_t i = tensor->dimensions; i-- > 0; rest /= tensor->shape[i])
            from += rest % tensor->shape[i] * view->strides[i];
        memcpy(data + index * element_bytes, view->storage.bytes + from * element_bytes,
               element_bytes);
    }
    tensor->data = data;
    return data;
}

static bool is_call(const struct pickle_value *value, enum pickle_global callee, size_t arguments)
{
    return value->kind == PICKLE_CALL && value->integer == callee && value->count == arguments;
}

/* The arguments are (storage, offset, shape, strides, requires_grad, hooks). */
static bool read_tensor(struct archive *archive, const struct pickle_value *value,
                        struct tensor *tensor, struct error *err)
{
    if (is_call(value, GLOBAL_REBUILD_PARAMETER, 3))
        value = value->items[0];
    if (!is_call(value, GLOBAL_REBUILD_TENSOR, 6))
        return fail(err, ERR_INVALID, "it is not a tensor");
    struct view view = {0};
    if (!read_storage(archive, value->items[0], &tensor->dtype, &view.storage, err))
        return false;
    tensor->dimensions = MIN(value->items[2]->count, TENSOR_MAX_DIMENSIONS);
    if (!read_size(value->items[1], &view.offset) ||
        !read_sizes(value->items[2], tensor->dimensions, tensor->shape) ||
        !read_sizes(value->items[3], tensor->dimensions, view.strides) || !view_fits(&view, tensor))
        return fail(err, ERR_INVALID, "its shape and strides reach outside its storage");
    return place_data(archive, &view, tensor, err);
}

static bool read_tensors(struct archive *archive, const struct pickle_value *dict,
                         struct error *err)
{
    if (dict->kind != PICKLE_DICT)
        return fail(err, ERR_INVALID, "it holds no dictionary of tensors");
    struct tensor_file *file = archive->file;
    file->tensors = xcalloc(dict->count / 2 + 1, sizeof *file->tensors);
    for (size_t i = 0; i < dict->count; i += 2) {
        const char *key = dict->items[i]->text;
        if (!key)
            return fail(err, ERR_INVALID, "its dictionary has a key that is no name");
        char *name = allocate(archive, strlen(key), err);
        if (!name)
            return false;
        struct tensor *tensor = &file->tensors[file->count++];
        tensor->name = memcpy(name, key, strlen(key) + 1);
        if (!read_tensor(archive, dict->items[i + 1], tensor, err))
            return fail_context(err, "entry %.200s", name);
    }
    return true;
}

/* Files from before torch 2.1 don't say, and are little-endian. */
static bool check_byte_order(struct archive *archive, struct error *err)
{
    struct member order;
    struct error absent;
    if (!read_member(archive, "", "byteorder", &order, &absent) ||
        (order.size_bytes == strlen("little") && !memcmp(order.bytes, "little", order.size_bytes)))
        return true;
    return fail(err, ERR_UNSUPPORTED, "it is not little-endian");
}

static bool read_archive(zip_t *zip, struct tensor_file *file, struct error *err)
{
    const char *first = zip_get_name(zip, 0, 0);
    if (!first)
        return fail(err, ERR_INVALID, "it has no members");
    struct archive archive = {
        .zip = zip,
        .folder = xmemdup(first, strcspn(first, "/")),
        .members = xcalloc(zip_get_num_entries(zip, 0), sizeof *archive.members),
        .file = file,
        .budget_bytes = MAX_EXPANSION * file->mapping_bytes + MIB,
    };
    struct member data;
    struct pickle pickle = {0};
    bool ok = check_byte_order(&archive, err) &&
              read_member(&archive, "", "data.pkl", &data, err) &&
              pickle_read((const uint8_t *)data.bytes, data.size_bytes, &pickle, err) &&
              read_tensors(&archive, pickle.root, err);
    pickle_free(&pickle);
    free(archive.members);
    free(archive.folder);
    return ok;
}

static zip_t *open_zip(const struct tensor_file *file, const char *name, struct error *err)
{
    zip_error_t problem;
    zip_error_init(&problem);
    zip_source_t *source =
        zip_source_buffer_create(file->mapping, file->mapping_bytes, 0, &problem);
    zip_t *zip = source ? zip_open_from_source(source, ZIP_RDONLY, &problem) : NULL;
    zip_error_fini(&problem);
    if (zip)
        return zip;
    zip_source_free(source);
    uint8_t first_byte = *(const uint8_t *)file->mapping;
    if (first_byte == 'P') /* of a ZIP's "PK" */
        fail(err, ERR_INVALID, "%s is cut off or damaged: download or copy it again", name);
    else if (first_byte == 0x80) /* a pickle's first opcode */
        fail(err, ERR_UNSUPPORTED, "%s is a bare pickle, as before torch 1.6: " SAVE_AGAIN, name);
    else
        fail(err, ERR_INVALID, "%s is not a file that torch.save wrote: " SAVE_AGAIN, name);
    return NULL;
}

bool torch_zip_open(const char *path, struct tensor_file *out, struct error *err)
{
    if (!tensor_file_map(path, out, err))
        return false;
    zip_t *zip = open_zip(out, basename(path), err);
    bool ok = zip && (read_archive(zip, out, err) ||
                      fail_context(err, "%s cannot be read (copy it again, or " SAVE_AGAIN ")",
                                   basename(path)));
    if (zip)
        zip_discard(zip);
    if (!ok)
        tensor_file_close(out);
    return ok;
}
