#include "formats/checkpoint.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/files/file.h"
#include "base/files/towers.h"
#include "base/json/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "formats/quantized.h"
#include "formats/tensors/safetensors.h"
#include "model/module_path.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

struct module_tensors {
    const struct tensor *weight, *bias;
    struct quantized packed; /* in place of the weight */
    struct tensor slice;  /* the weight, where it is a part of a source. If that is interleaved, its
                             expert's whole matrix. */
    struct tensor biases; /* of its expert, in an interleaved source; `bias` is then a copy */
    struct module_info info;
};

struct shard_file {
    struct tensor_file file;
    char *path;
    struct stat status; /* when it was opened */
};

struct checkpoint {
    struct model_config model;
    struct shard_file *shards;
    size_t shard_count;
    struct module_tensors *modules;
};

/* ---- Files */

static bool open_shard(struct checkpoint *checkpoint, const char *folder, const char *name,
                       struct error *err)
{
    checkpoint->shards =
        xreallocarray(checkpoint->shards, checkpoint->shard_count + 1, sizeof *checkpoint->shards);
    struct shard_file *shard = &checkpoint->shards[checkpoint->shard_count++];
    *shard = (struct shard_file){.path = path_join(folder, name)};
    if (stat(shard->path, &shard->status) < 0 || !S_ISREG(shard->status.st_mode))
        return fail(err, ERR_NOT_FOUND, "%s is missing: finish downloading the model", name);
    return safetensors_open(shard->path, &shard->file, err);
}

bool checkpoint_was_overwritten(const struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        const struct stat *then = &checkpoint->shards[i].status;
        struct stat now;
        if (stat(checkpoint->shards[i].path, &now) == 0 && now.st_dev == then->st_dev &&
            now.st_ino == then->st_ino &&
            (now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
             now.st_mtim.tv_nsec != then->st_mtim.tv_nsec))
            return true;
    }
    return false;
}

static bool open_listed_shards(struct checkpoint *checkpoint, const char *folder,
                               json_t *weight_map, struct error *err)
{
    if (json_object_size(weight_map) == 0)
        return fail(err, ERR_INVALID, INDEX_FILE " has no weight_map");
    json_t *opened = json_object(), *shard = NULL;
    const char *tensor = NULL;
    bool ok = true;
    json_object_foreach (weight_map, tensor, shard) {
        if (is_tower_tensor(tensor))
            continue;
        const char *name = json_string_value(shard);
        if (!name || strchr(name, '/'))
            ok = fail(err, ERR_INVALID, INDEX_FILE " must name a file of this folder for %s",
                      tensor);
        else if (!json_object_get(opened, name))
            ok = open_shard(checkpoint, folder, name, err);
        if (!ok)
            break;
        json_object_set_new(opened, name, json_true());
    }
    json_decref(opened);
    return ok;
}

static bool folder_holds(const char *folder, const char *ending)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    const struct dirent *entry = readdir(listing);
    while (entry && !text_ends_with(entry->d_name, ending))
        entry = readdir(listing);
    bool found = entry;
    closedir(listing);
    return found;
}

static bool fail_without_weights(const char *folder, struct error *err)
{
    if (folder_holds(folder, ".safetensors"))
        return fail(err, ERR_NOT_FOUND,
                    "there are safetensors files, but neither " SINGLE_FILE " nor " INDEX_FILE
                    ": download the one that the model's repository has");
    if (folder_holds(folder, ".gguf"))
        return fail(err, ERR_UNSUPPORTED,
                    "the weights are GGUF, and lorad reads safetensors: use the repository that "
                    "they were converted from");
    if (folder_holds(folder, ".bin") || folder_holds(folder, ".pth"))
        return fail(err, ERR_UNSUPPORTED,
                    "the weights are PyTorch pickles (.bin or .pth), and lorad reads safetensors: "
                    "load the model with transformers and call save_pretrained");
    return fail(err, ERR_NOT_FOUND,
                "there are no weights: expected " SINGLE_FILE " or " INDEX_FILE);
}

static bool open_files(struct checkpoint *checkpoint, const char *folder, struct error *err)
{
    char *single = path_join(folder, SINGLE_FILE), *index_path = path_join(folder, INDEX_FILE);
    bool ok = false;
    if (path_is_file(single)) {
        ok = open_shard(checkpoint, folder, SINGLE_FILE, err);
    } else if (path_exists(index_path)) {
        json_t *index = json_parse_file(index_path, err);
        ok = index && open_listed_shards(checkpoint, folder, json_field(index, "weight_map"), err);
        json_decref(index);
    } else {
        fail_without_weights(folder, err);
    }
    free(single);
    free(index_path);
    return ok;
}

/* ---- Binding */

/* Buffers that old versions of transformers saved, and that follow from config.json. */
static bool is_irrelevant(const char *name)
{
    return text_ends_with(name, "rotary_emb.inv_freq") ||
           text_ends_with(name, "rotary_emb.cos_cached") ||
           text_ends_with(name, "rotary_emb.sin_cached");
}

static bool bind_slot(const struct tensor **slot, const struct tensor *tensor, struct error *err)
{
    if (*slot && strcmp((*slot)->name, tensor->name) != 0)
        return fail(err, ERR_INVALID, "tensors %s and %s hold the same weight", (*slot)->name,
                    tensor->name);
    if (*slot)
        return fail(err, ERR_INVALID, "tensor %s is in two shards", tensor->name);
    *slot = tensor;
    return true;
}

/* Quantizers leave some projections as they are, and then the weight is what it seems to be. */
static bool is_plain_weight(const struct module_info *info, const char *part,
                            const struct tensor *tensor)
{
    return strcmp(part, "weight") == 0 && !tensor->foreign_dtype &&
           (tensor->shape[1] != 1 || info->inputs == 1);
}

/* AutoGPTQ gives every projection a bias. */
static bool is_idle_bias(const struct module_info *info, const char *part,
                         const struct tensor *tensor)
{
    return !info->has_bias && strcmp(part, "bias") == 0 && !tensor->foreign_dtype &&
           values_are_zero(tensor->data, tensor->dtype, tensor->count);
}

static bool check_source(const struct model_config *model, const struct module_spec *spec,
                         const struct tensor *tensor, struct error *err)
{
    if (tensor->foreign_dtype)
        return fail(err, ERR_UNSUPPORTED,
                    "tensor %s has type %s, and lorad reads quantized weights only with a tensor "
                    "for each projection, as save_pretrained writes them by default",
                    tensor->name, tensor->foreign_dtype);
    if (!spec->per_expert)
        return tensor_expect(tensor, spec->source_rows, spec->inputs, err);
    const uint64_t usual[] = {model->shape.experts, spec->source_rows, spec->inputs};
    const uint64_t transposed[] = {usual[0], usual[2], usual[1]};
    return tensor_expect_shape(tensor, spec->interleaved ? transposed : usual, 3, err);
}

/* Gives each module that has this source its rows, which stay where they are in the file. */
static bool bind_source(struct checkpoint *checkpoint, const struct tensor *tensor, uint32_t module,
                        struct error *err)
{
    const struct model_config *model = &checkpoint->model;
    if (!check_source(model, &model->specs[checkpoint->modules[module].info.spec], tensor, err))
        return fail_context(err, "the weights do not fit config.json");
    do {
        struct module_tensors *bound = &checkpoint->modules[module];
        const struct module_spec *spec = &model->specs[bound->info.spec];
        uint64_t first = (uint64_t)bound->info.expert * spec->source_rows * spec->inputs;
        if (spec->interleaved)
            bound->slice =
                tensor_matrix(tensor, tensor_at(tensor, first), spec->inputs, spec->source_rows);
        else
            bound->slice = tensor_matrix(
                tensor, tensor_at(tensor, first + (uint64_t)spec->first_row * spec->inputs),
                spec->outputs, spec->inputs);
        if (!bind_slot(&bound->weight, &bound->slice, err))
            return false;
    } while (module_source_next(model, &module));
    return true;
}

static bool bind_source_bias(struct checkpoint *checkpoint, const struct tensor *tensor,
                             uint32_t module, struct error *err)
{
    const struct model_config *model = &checkpoint->model;
    uint64_t rows = model->specs[checkpoint->modules[module].info.spec].source_rows;
    if (!tensor_expect(tensor, model->shape.experts, rows, err))
        return fail_context(err, "the weights do not fit config.json");
    do {
        struct module_tensors *bound = &checkpoint->modules[module];
        struct source_rows own = spec_source_rows(&model->specs[bound->info.spec]);
        bound->biases =
            tensor_matrix(tensor, tensor_at(tensor, bound->info.expert * rows), 1, rows);
        const struct tensor *bias = tensor_gather(&checkpoint->shards->file, &bound->biases,
                                                  own.first, own.step, bound->info.outputs);
        if (!bind_slot(&bound->bias, bias, err))
            return false;
    } while (module_source_next(model, &module));
    return true;
}

static bool bind_source_part(struct checkpoint *checkpoint, const struct tensor *tensor,
                             uint32_t module, enum quantized_part part, struct error *err)
{
    if (checkpoint->model.quantization.packing != PACKING_MXFP4)
        return fail(err, ERR_INVALID,
                    "tensor %s is MXFP4, and config.json has no quantization_config that says so",
                    tensor->name);
    do
        if (!bind_slot(&checkpoint->modules[module].packed.parts[part], tensor, err))
            return false;
    while (module_source_next(&checkpoint->model, &module));
    return true;
}

static bool fail_without_place(const struct model_config *model, const struct tensor *tensor,
                               struct error *err)
{
    return fail(err, ERR_INVALID,
                "tensor %s has no place in the %s model that config.json describes", tensor->name,
                model->family);
}

/* For a tensor that is not named after a module. */
static bool bind_other(struct checkpoint *checkpoint, const struct tensor *tensor,
                       struct error *err)
{
    const struct model_config *model = &checkpoint->model;
    uint32_t module = 0;
    if (module_source_find(model, tensor->name, &module))
        return bind_source(checkpoint, tensor, module, err);
    if (module_source_find_with(model, tensor->name, "_bias", &module))
        return bind_source_bias(checkpoint, tensor, module, err);
    if (module_source_find_with(model, tensor->name, "_blocks", &module))
        return bind_source_part(checkpoint, tensor, module, QUANTIZED_CODES, err);
    if (module_source_find_with(model, tensor->name, "_scales", &module))
        return bind_source_part(checkpoint, tensor, module, QUANTIZED_SCALES, err);
    return module_is_unused(model, tensor->name) || fail_without_place(model, tensor, err);
}

static bool check_convolution(const struct module_info *info, const struct tensor *tensor,
                              struct error *err)
{
    if (tensor->foreign_dtype)
        return tensor_expect(tensor, 0, 0, err);
    const uint64_t shape[] = {info->outputs, 1, info->inputs};
    return (tensor->dimensions == COUNT_OF(shape) &&
            memcmp(tensor->shape, shape, sizeof shape) == 0) ||
           fail(err, ERR_INVALID, "tensor %s has shape %s where [%u, 1, %u] is expected",
                tensor->name, tensor_shape_text(tensor).text, info->outputs, info->inputs);
}

static bool bind_tensor(struct checkpoint *checkpoint, const struct tensor *tensor,
                        struct error *err)
{
    enum packing packing = checkpoint->model.quantization.packing;
    if (is_irrelevant(tensor->name) || is_tower_tensor(tensor->name) ||
        (*checkpoint->model.quantization.method && quantized_is_irrelevant(tensor->name)))
        return true;
    uint32_t module = 0;
    const char *part = module_path_find(&checkpoint->model, tensor->name, &module);

    if (!part && module_path_is(&checkpoint->model, tensor->name, &module) &&
        checkpoint->modules[module].info.kind == MODULE_PARAMETER)
        part = "weight";
    if (!part)
        return bind_other(checkpoint, tensor, err);
    struct module_tensors *bound = &checkpoint->modules[module];
    const struct module_info *info = &bound->info;
    if (packing != PACKING_NONE && module >= MODULE_FIRST_LAYER && info->kind == MODULE_LINEAR &&
        !is_plain_weight(info, part, tensor)) {
        const struct tensor **slot = quantized_slot(&bound->packed, packing, part);
        if (slot)
            return bind_slot(slot, tensor, err);
        if (is_idle_bias(info, part, tensor))
            return true;
    }

    bool is_bias = info->has_bias && strcmp(part, "bias") == 0;
    if (!is_bias && strcmp(part, "weight") != 0)
        return fail_without_place(&checkpoint->model, tensor, err);
    if (!bind_slot(is_bias ? &bound->bias : &bound->weight, tensor, err))
        return false;
    uint32_t outputs = module_whole_outputs(&checkpoint->model, info);
    bool fits = info->kind == MODULE_CONVOLUTION ? check_convolution(info, tensor, err)
                : info->kind == MODULE_TABLE
                    ? tensor_expect(tensor, info->inputs, info->outputs, err)
                    : tensor_expect(tensor, outputs, is_bias ? 0 : info->inputs, err);
    return fits || fail_context(err, "the weights do not fit config.json");
}

/* The tensors of a fused linear layer were bound to its first part. Each part gets its rows. */
static void share_fused(struct checkpoint *checkpoint, uint32_t module)
{
    const struct tensor *whole = checkpoint->modules[module].weight;
    const struct quantized packed = checkpoint->modules[module].packed;
    do {
        struct module_tensors *bound = &checkpoint->modules[module];
        const struct module_spec *spec = &checkpoint->model.specs[bound->info.spec];
        bound->packed = packed;
        if (!whole)
            continue;
        const void *rows = tensor_at(whole, (uint64_t)spec->first_row * spec->inputs);
        bound->slice = tensor_matrix(whole, rows, spec->outputs, spec->inputs);
        bound->weight = &bound->slice;
    } while (module_next_part(&checkpoint->model, &module));
}

/* The first of the modules that run as one GEMM with this one. */
static const struct module_tensors *stack_top(const struct module_tensors *bound)
{
    while (bound->info.stacked)
        bound--;
    return bound;
}

static bool can_stay_packed(const struct module_tensors *bound)
{
    const uint32_t *order = bound->packed.order, *shared = stack_top(bound)->packed.order;
    return !bound->weight &&
           (!order || !shared || memcmp(order, shared, bound->info.inputs * sizeof *order) == 0);
}

static bool check_packed(struct module_tensors *bound, const struct model_config *model,
                         struct error *err)
{
    if (!bound->weight)
        return quantized_check(&bound->packed, model, &bound->info, err);
    for (size_t part = 0; part < QUANTIZED_PART_COUNT; part++)
        if (bound->packed.parts[part])
            return fail(err, ERR_INVALID, "tensor %s belongs to a weight that is not quantized",
                        bound->packed.parts[part]->name);
    return true;
}

/* The tensors say which projections of a quantized checkpoint are quantized. Those that are
 * stacked, or the same part of each expert, run as one GEMM. So if the quantizer skipped one of
 * them, or sorted their columns differently, they are all unpacked. */
static bool settle_quantized(struct checkpoint *checkpoint, struct error *err)
{
    struct quantization *scheme = &checkpoint->model.quantization;
    if (scheme->packing == PACKING_NONE)
        return true;
    uint32_t count = module_count(&checkpoint->model.shape);
    uint64_t plain_stacks[MAX_LAYERS] = {0}; /* a bit for the spec of each one's top */
    for (uint32_t i = MODULE_FIRST_LAYER; i < count; i++) {
        struct module_tensors *bound = &checkpoint->modules[i];
        if (bound->info.kind != MODULE_LINEAR)
            continue;
        if (!check_packed(bound, &checkpoint->model, err))
            return false;
        if (!can_stay_packed(bound))
            plain_stacks[bound->info.layer] |= 1ULL << stack_top(bound)->info.spec;
    }
    memset(scheme->specs, 0, sizeof scheme->specs);
    for (uint32_t i = MODULE_FIRST_LAYER; i < count; i++) {
        struct module_tensors *bound = &checkpoint->modules[i];
        struct module_info *info = &bound->info;
        if (info->kind != MODULE_LINEAR)
            continue;
        info->quantized = !(plain_stacks[info->layer] >> stack_top(bound)->info.spec & 1);
        scheme->specs[info->layer] |= (uint64_t)info->quantized << info->spec;
        scheme->unpacks |= !info->quantized && !bound->weight;
    }
    return true;
}

static void settle_tying(struct checkpoint *checkpoint)
{
    const struct tensor **table = &checkpoint->modules[MODULE_EMBEDDING].weight;
    const struct tensor **head = &checkpoint->modules[MODULE_HEAD].weight;
    if (!checkpoint->model.tied_head)
        return;
    if (*table && *head && !tensors_agree(*table, *head, 0, (*table)->count))
        checkpoint->model.tied_head = false;
    else if (*table)
        *head = *table;
    else
        *table = *head;
}

static bool check_complete(const struct checkpoint *checkpoint, struct error *err)
{
    for (uint32_t module = 0; module < module_count(&checkpoint->model.shape); module++) {
        const struct module_tensors *bound = &checkpoint->modules[module];
        bool has_weight = bound->weight || bound->packed.scheme;
        if (bound->info.kind != MODULE_ABSENT &&
            (!has_weight || (bound->info.has_bias && !bound->bias)))
            return fail(err, ERR_INVALID, "tensor %s%s is missing, though config.json implies it",
                        bound->info.path,
                        bound->info.kind == MODULE_PARAMETER ? ""
                        : has_weight                         ? ".bias"
                                                             : ".weight");
    }
    return true;
}

/* Neither 16-bit type holds the other. Vectors don't count: they are always kept in f32. */
static enum dtype common_dtype(const struct checkpoint *checkpoint)
{
    enum dtype dtype = checkpoint->modules[MODULE_EMBEDDING].weight->dtype;
    for (uint32_t module = 0; module < module_count(&checkpoint->model.shape); module++) {
        const struct tensor *weight = checkpoint->modules[module].weight;
        if (weight && weight->dimensions == 2 && weight->dtype != dtype)
            return DTYPE_F32;
    }
    return dtype;
}

static bool bind_all(struct checkpoint *checkpoint, struct error *err)
{
    for (size_t shard = 0; shard < checkpoint->shard_count; shard++) {
        const struct tensor_file *file = &checkpoint->shards[shard].file;
        for (size_t i = 0; i < file->count; i++)
            if (!bind_tensor(checkpoint, &file->tensors[i], err))
                return false;
    }
    for (uint32_t module = 0; module < module_count(&checkpoint->model.shape); module++) {
        const struct module_spec *spec =
            &checkpoint->model.specs[checkpoint->modules[module].info.spec];
        if (spec_is_part(spec) && spec->first_row == 0)
            share_fused(checkpoint, module);
    }
    settle_tying(checkpoint);
    if (!settle_quantized(checkpoint, err) || !check_complete(checkpoint, err))
        return false;
    checkpoint->model.stored_dtype = common_dtype(checkpoint);
    return true;
}

struct checkpoint *checkpoint_open(const char *folder, const struct model_config *model,
                                   struct error *err)
{
    struct checkpoint *checkpoint = xcalloc(1, sizeof *checkpoint);
    memcpy(&checkpoint->model, model, sizeof *model);
    checkpoint->modules = xcalloc(module_count(&model->shape), sizeof *checkpoint->modules);
    for (uint32_t module = 0; module < module_count(&model->shape); module++)
        checkpoint->modules[module].info = model_module(model, module);
    if (open_files(checkpoint, folder, err) && bind_all(checkpoint, err))
        return checkpoint;
    error_prefix(err, "%s", folder);
    checkpoint_close(checkpoint);
    return NULL;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t shard = 0; shard < checkpoint->shard_count; shard++) {
        tensor_file_close(&checkpoint->shards[shard].file);
        free(checkpoint->shards[shard].path);
    }
    for (uint32_t module = 0; module < module_count(&checkpoint->model.shape); module++)
        free(checkpoint->modules[module].packed.order);
    free(checkpoint->shards);
    free(checkpoint->modules);
    free(checkpoint);
}

const struct model_config *checkpoint_model(const struct checkpoint *checkpoint)
{
    return &checkpoint->model;
}

static const struct module_spec *spec_of(const struct checkpoint *checkpoint,
                                         const struct module_tensors *bound)
{
    return &checkpoint->model.specs[bound->info.spec];
}

static bool is_interleaved(const struct checkpoint *checkpoint, const struct module_tensors *bound)
{
    return bound->weight == &bound->slice && spec_of(checkpoint, bound)->interleaved;
}

const struct tensor *checkpoint_weight(const struct checkpoint *checkpoint, uint32_t module)
{
    const struct module_tensors *bound = &checkpoint->modules[module];
    return is_interleaved(checkpoint, bound) ? NULL : bound->weight;
}

struct stored_tensors checkpoint_stored(const struct checkpoint *checkpoint, uint32_t module)
{
    const struct module_tensors *bound = &checkpoint->modules[module];
    bool is_first = spec_of(checkpoint, bound)->first_row == 0;
    struct stored_tensors stored = {bound->weight, bound->bias};
    if (is_interleaved(checkpoint, bound) && !is_first)
        stored.weight = NULL;
    if (bound->biases.data)
        stored.bias = is_first ? &bound->biases : NULL;
    return stored;
}

/* Of a weight that is not stored quantized. */
static void read_plain_row(const struct checkpoint *checkpoint, const struct module_tensors *bound,
                           uint64_t row, float *out)
{
    const struct tensor *weight = bound->weight;
    if (!is_interleaved(checkpoint, bound)) {
        tensor_read(weight, row * weight->shape[1], weight->shape[1], out);
        return;
    }
    struct source_rows own = spec_source_rows(spec_of(checkpoint, bound));
    tensor_read_column(weight, own.first + row * own.step, out);
}

const struct tensor *checkpoint_bias(const struct checkpoint *checkpoint, uint32_t module)
{
    return checkpoint->modules[module].bias;
}

/* ---- Quantized weights */

const struct quantized *checkpoint_quantized(const struct checkpoint *checkpoint, uint32_t module)
{
    const struct quantized *matrix = &checkpoint->modules[module].packed;
    return matrix->scheme ? matrix : NULL;
}

const uint32_t *checkpoint_order(const struct checkpoint *checkpoint, uint32_t module)
{
    const struct module_tensors *bound = &checkpoint->modules[module];
    return bound->info.quantized ? bound->packed.order : NULL;
}

const uint32_t *checkpoint_channel_order(const struct checkpoint *checkpoint, uint32_t module)
{
    const struct module_spec *specs = checkpoint->model.specs;
    const struct module_spec *own = &specs[checkpoint->modules[module].info.spec];
    if (!checkpoint->model.quantization.quant.permuted || own->cut == CUT_NOTHING || own->cut_head)
        return NULL;
    while (specs[checkpoint->modules[module].info.spec].cut != CUT_INPUTS)
        module++;
    return checkpoint_order(checkpoint, module);
}

struct quantized_rows quantized_rows_new(struct quant_format quant, uint32_t rows, uint32_t columns)
{
    size_t groups = (size_t)rows * group_count(quant, columns);
    float *scales = xcalloc(groups * (sizeof *scales + 1) + (size_t)rows * columns, 1);
    uint8_t *zeros = (uint8_t *)(scales + groups);
    return (struct quantized_rows){quant, columns, zeros + groups, scales, zeros};
}

static void encode_rows(const struct checkpoint *checkpoint, const struct module_tensors *bound,
                        uint32_t first_row, uint32_t rows, struct quantized_rows out)
{
    float *values = xcalloc(out.columns, sizeof *values);
    for (uint64_t row = 0; row < rows; row++) {
        read_plain_row(checkpoint, bound, first_row + row, values);
        quantize_row(quantized_rows_after(out, row), values);
    }
    free(values);
}

void checkpoint_read_quantized(const struct checkpoint *checkpoint, uint32_t module,
                               uint32_t first_row, uint32_t rows, struct quantized_rows out)
{
    for (const struct module_tensors *bound = &checkpoint->modules[module]; rows; bound++) {
        uint32_t skipped = MIN(first_row, bound->info.outputs);
        uint32_t count = MIN(rows, bound->info.outputs - skipped);
        if (count && bound->weight)
            encode_rows(checkpoint, bound, skipped, count, out);
        else if (count)
            quantized_read(&bound->packed, skipped, count, out);
        out = quantized_rows_after(out, count);
        first_row -= skipped;
        rows -= count;
    }
}

void checkpoint_read_row(const struct checkpoint *checkpoint, uint32_t module, uint32_t row,
                         float *out)
{
    const struct module_tensors *bound = &checkpoint->modules[module];
    if (bound->weight && !bound->info.quantized) {
        read_plain_row(checkpoint, bound, row, out);
        return;
    }
    struct quantized_rows quantized =
        quantized_rows_new(checkpoint->model.quantization.quant, 1, bound->info.inputs);
    checkpoint_read_quantized(checkpoint, module, row, 1, quantized);
    dequantize_row(quantized, bound->packed.order, out);
    free(quantized.scales);
}
