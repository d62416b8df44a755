#include "worker/weights.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/jobs.h"
#include "base/memory.h"
#include "base/size.h"
#include "formats/checkpoint.h"
#include "kernels/random.h"

/* One thread can't read the page cache as fast as a device takes bytes, so matrices are written
 * in slices by several. */
#define SLICE_BYTES (16 * MIB)
#define MOST_THREADS 12

struct slice {
    struct matrix matrix;
    uint32_t first_row;
    uint32_t rows;
    const void *values; /* for a plain matrix */
    enum dtype dtype;
    uint32_t module; /* for a quantized one, the first of its stack */
};

struct loader {
    struct device *device;
    const struct model_config *model;
    struct checkpoint *checkpoint; /* NULL for seeded weights */
    struct slice *slices;
    size_t slice_count;
    size_t slice_capacity;
    atomic_bool failed;
    struct error *err;
};

/* Adds `whole` in pieces. */
static void add_slices(struct loader *loader, struct slice whole)
{
    uint64_t row_bytes = (uint64_t)whole.matrix.columns * dtype_bytes(whole.dtype);
    uint32_t each = round_up(divide_up(SLICE_BYTES, row_bytes), MATRIX_ROW_GROUP);
    for (uint32_t row = 0; row < whole.rows; row += each) {
        loader->slices = array_reserve(loader->slices, &loader->slice_capacity,
                                       loader->slice_count + 1, sizeof *loader->slices);
        struct slice *slice = &loader->slices[loader->slice_count++];
        *slice = whole;
        slice->first_row += row;
        slice->rows = MIN(each, whole.rows - row);
        if (whole.values)
            slice->values = (const char *)whole.values + row * row_bytes;
    }
}

/* This scale keeps a product's outputs as large as its inputs. */
static float seeded_scale(const struct matrix *matrix)
{
    return sqrtf(3.0F / (float)matrix->columns);
}

/* What device_matrix_randomize would make, quantized a row at a time. */
static void seed_codes(const struct slice *slice, struct coded_rows out)
{
    float *values = xcalloc(out.columns, sizeof *values), scale = seeded_scale(&slice->matrix);
    for (uint64_t row = 0; row < slice->rows; row++) {
        uint64_t first = (slice->first_row + row) * out.columns;
        for (uint32_t column = 0; column < out.columns; column++)
            values[column] = scale * random_signed(slice->module, first + column);
        codes_encode(coded_rows_after(out, row), values);
    }
    free(values);
}

static bool write_codes(const struct loader *loader, const struct slice *slice)
{
    const struct matrix *matrix = &slice->matrix;
    struct coded_rows codes = coded_rows_new(matrix->coding, slice->rows, matrix->columns);
    if (!loader->checkpoint)
        seed_codes(slice, codes);
    /* A few rows at a time, so that turning a transposed format round stays in the cache. */
    for (uint32_t row = 0; loader->checkpoint && row < slice->rows; row += MATRIX_ROW_GROUP)
        checkpoint_read_codes(loader->checkpoint, slice->module, slice->first_row + row,
                              MIN(MATRIX_ROW_GROUP, slice->rows - row),
                              coded_rows_after(codes, row));
    bool ok = device_coded_write(loader->device, matrix, slice->first_row, slice->rows, &codes);
    free(codes.scales);
    return ok;
}

static void write_slice(void *context, size_t index)
{
    struct loader *loader = context;
    const struct slice *slice = &loader->slices[index];
    bool ok = slice->values ? device_matrix_write(loader->device, &slice->matrix, slice->first_row,
                                                  slice->rows, slice->values, slice->dtype)
                            : write_codes(loader, slice);
    if (!ok && !atomic_exchange(&loader->failed, true))
        fail(loader->err, ERR_DEVICE, "loading the weights: %s", device_failure());
}

static struct matrix load_quantized(struct loader *loader, uint32_t module, uint32_t columns)
{
    struct matrix matrix =
        device_coded_new(loader->device, model_stacked_outputs(loader->model, module), columns,
                         loader->model->quantization.coding,
                         loader->checkpoint ? checkpoint_order(loader->checkpoint, module) : NULL);
    add_slices(loader, (struct slice){.matrix = matrix, .rows = matrix.rows, .module = module});
    return matrix;
}

/* The matrix of a module and of those stacked under it. */
static struct matrix load_matrix(struct loader *loader, uint32_t module)
{
    struct module_info info = model_module(loader->model, module);
    if (info.quantized)
        return load_quantized(loader, module, info.inputs);
    struct matrix matrix =
        info.kind == MODULE_TABLE
            ? device_matrix_new(loader->device, info.inputs, info.outputs)
            : device_matrix_new(loader->device, model_stacked_outputs(loader->model, module),
                                info.inputs);
    if (!loader->checkpoint) {
        device_matrix_randomize(loader->device, &matrix,
                                (struct seeded_rows){module, seeded_scale(&matrix),
                                                     .rows = matrix.rows,
                                                     .whole_columns = matrix.columns});
        return matrix;
    }
    for (uint32_t row = 0; row < matrix.rows; module++) {
        const struct tensor *tensor = checkpoint_weight(loader->checkpoint, module);
        add_slices(loader, (struct slice){matrix, row, tensor->shape[0], tensor->data,
                                          tensor->dtype, module});
        row += tensor->shape[0];
    }
    return matrix;
}

/* A norm's weight, or the biases of a module and of those stacked under it. */
static const float *load_vector(struct loader *loader, uint32_t module, bool is_bias)
{
    uint32_t length = model_stacked_outputs(loader->model, module);
    float *values = xcalloc(length, sizeof *values);
    for (uint32_t at = 0; !loader->checkpoint && at < length; at++)
        values[at] = is_bias ? 0 : 1;
    for (uint32_t at = 0; loader->checkpoint && at < length; module++) {
        const struct tensor *tensor = is_bias ? checkpoint_bias(loader->checkpoint, module)
                                              : checkpoint_weight(loader->checkpoint, module);
        dtype_convert(values + at, DTYPE_F32, tensor->data, tensor->dtype, tensor->shape[0]);
        at += tensor->shape[0];
    }
    const float *vector = device_vector_new(loader->device, values, length);
    free(values);
    return vector;
}

static struct norm load_norm(struct loader *loader, uint32_t module)
{
    bool present = model_module(loader->model, module).kind == MODULE_NORM;
    return (struct norm){present ? load_vector(loader, module, false) : NULL, module};
}

static struct projection load_projection(struct loader *loader, uint32_t module)
{
    struct projection projection = {.weight = load_matrix(loader, module), .module = module};
    if (model_module(loader->model, module).has_bias)
        projection.bias = load_vector(loader, module, true);
    return projection;
}

static struct mixture load_mixture(struct loader *loader, uint32_t layer)
{
    const struct model_shape *shape = &loader->model->shape;
    struct mixture mixture = {load_projection(loader, router_module(shape, layer)),
                              xcalloc(shape->experts, sizeof *mixture.experts)};
    for (uint32_t i = 0; i < shape->experts; i++) {
        struct expert *expert = &mixture.experts[i];
        expert->gate_up = load_projection(loader, expert_module(shape, layer, i, SITE_GATE));
        expert->down = load_projection(loader, expert_module(shape, layer, i, SITE_DOWN));
    }
    return mixture;
}

static void load_layer(struct loader *loader, uint32_t index, struct layer_weights *layer)
{
    layer->attention_norm = load_norm(loader, module_at(index, SITE_ATTENTION_NORM));
    layer->qkv = load_projection(loader, module_at(index, SITE_Q));
    layer->q_norm = load_norm(loader, module_at(index, SITE_Q_NORM));
    layer->k_norm = load_norm(loader, module_at(index, SITE_K_NORM));
    layer->window = loader->model->windows[index];
    layer->o = load_projection(loader, module_at(index, SITE_O));
    layer->mlp_norm = load_norm(loader, module_at(index, SITE_MLP_NORM));
    if (loader->model->shape.experts) {
        layer->mixture = load_mixture(loader, index);
        return;
    }
    layer->mixture = (struct mixture){0};
    layer->gate_up = load_projection(loader, module_at(index, SITE_GATE));
    layer->down = load_projection(loader, module_at(index, SITE_DOWN));
}

bool weights_load(struct device *device, const struct model_config *model, const char *folder,
                  struct weights *out, struct error *err)
{
    struct loader loader = {.device = device, .model = model, .err = err};
    if (folder) {
        loader.checkpoint = checkpoint_open(folder, model, err);
        if (!loader.checkpoint)
            return false;
    }
    out->embedding = load_matrix(&loader, MODULE_EMBEDDING);
    out->layer_count = model->shape.layers;
    for (uint32_t i = 0; i < out->layer_count; i++)
        load_layer(&loader, i, &out->layers[i]);
    out->final_norm = load_norm(&loader, MODULE_FINAL_NORM);
    out->head = model->tied_head ? out->embedding : load_matrix(&loader, MODULE_HEAD);

    jobs_for_each(MIN(jobs_core_count(), MOST_THREADS), loader.slice_count, write_slice, &loader);
    free(loader.slices);
    checkpoint_close(loader.checkpoint);
    return !loader.failed;
}
