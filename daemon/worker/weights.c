#include "worker/weights.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "worker/stack.h"

/* One thread can't read the page cache as fast as a device takes bytes, so matrices are written
 * in pieces by several. */
#define PIECE_BYTES (16 * MIB)
#define MOST_THREADS 12

struct piece {
    struct stack stack;
    struct matrix matrix;
    struct range rows;
    const void *values; /* where a file has them as they are wanted */
    enum dtype dtype;
};

struct loader {
    struct device *device;
    const struct model_config *model;
    struct shard shard;
    bool widens; /* the device would seed finer values than the model stores */
    const struct checkpoint *checkpoint; /* NULL for seeded weights */
    struct piece *pieces;
    size_t piece_count;
    size_t piece_capacity;
    atomic_bool failed;
    struct error *err;
};

static void add_pieces(struct loader *loader, const struct piece *whole)
{
    uint64_t row_bytes = (uint64_t)whole->matrix.columns * dtype_bytes(whole->dtype);
    uint32_t each = round_up(divide_up(PIECE_BYTES, row_bytes), MATRIX_ROW_GROUP);
    for (uint32_t row = 0; row < whole->rows.count; row += each) {
        loader->pieces = array_reserve(loader->pieces, &loader->piece_capacity,
                                       loader->piece_count + 1, sizeof *loader->pieces);
        struct piece *piece = &loader->pieces[loader->piece_count++];
        *piece = *whole;
        piece->rows = (struct range){whole->rows.first + row, MIN(each, whole->rows.count - row)};
        if (whole->values)
            piece->values = (const char *)whole->values + row * row_bytes;
    }
}

static bool write_quantized(struct device *device, const struct piece *piece)
{
    const struct matrix *matrix = &piece->matrix;
    struct quantized_rows quantized =
        quantized_rows_new(matrix->quant, piece->rows.count, matrix->columns);
    stack_read_quantized(&piece->stack, piece->rows, quantized);
    bool ok =
        device_quantized_write(device, matrix, piece->rows.first, piece->rows.count, &quantized);
    free(quantized.scales);
    return ok;
}

static bool write_values(struct device *device, const struct piece *piece)
{
    float *gathered = NULL;
    if (!piece->values) {
        gathered = xreallocarray(NULL, piece->rows.count, piece->matrix.columns * sizeof *gathered);
        stack_read_values(&piece->stack, piece->rows, gathered);
    }
    bool ok = device_matrix_write(device, &piece->matrix, piece->rows.first, piece->rows.count,
                                  gathered ? gathered : piece->values, piece->dtype);
    free(gathered);
    return ok;
}

static void write_piece(void *context, size_t index)
{
    struct loader *loader = context;
    const struct piece *piece = &loader->pieces[index];
    bool ok = piece->matrix.quant.kind == QUANT_NONE ? write_values(loader->device, piece)
                                                     : write_quantized(loader->device, piece);
    if (!ok && !atomic_exchange(&loader->failed, true))
        fail(loader->err, ERR_DEVICE, "loading the weights: %s", device_failure());
}

static struct stack loader_stack(const struct loader *loader, uint32_t module)
{
    return stack_of(loader->model, loader->checkpoint, loader->shard, module);
}

static struct matrix load_quantized(struct loader *loader, const struct stack *stack)
{
    struct matrix matrix = device_quantized_new(loader->device, stack->rows, stack->columns.count,
                                                stack->quant, stack_order(stack));
    add_pieces(loader, &(struct piece){*stack, matrix, {0, stack->rows}, .dtype = DTYPE_F32});
    return matrix;
}

static struct matrix load_plain(struct loader *loader, const struct stack *stack)
{
    struct matrix matrix = device_matrix_new(loader->device, stack->rows, stack->columns.count);
    for (uint32_t i = 0; i < stack->member_count; i++) {
        const struct stack_member *member = &stack->members[i];
        const struct tensor *tensor = stack_tensor(stack, i);
        struct piece piece = {*stack, matrix, member->rows, .dtype = DTYPE_F32};
        if (tensor) {
            piece.values = tensor_at(tensor, (uint64_t)member->first * matrix.columns);
            piece.dtype = tensor->dtype;
        }
        if (!loader->checkpoint && stack->whole_quant.kind == QUANT_NONE && !loader->widens)
            device_matrix_randomize(loader->device, &matrix, stack_seeding(stack, i));
        else
            add_pieces(loader, &piece);
    }
    return matrix;
}

/* The matrix of a module and of those stacked under it. */
static struct matrix load_matrix(struct loader *loader, uint32_t module)
{
    struct stack stack = loader_stack(loader, module);
    return stack.quant.kind == QUANT_NONE ? load_plain(loader, &stack)
                                          : load_quantized(loader, &stack);
}

/* A norm's weight, or the biases of a module and of those stacked under it. */
static const float *load_vector(struct loader *loader, uint32_t module, bool is_bias)
{
    struct stack stack = loader_stack(loader, module);
    float *values = xcalloc(stack.rows, sizeof *values);
    for (uint32_t at = 0; at < stack.rows; at++)
        values[at] = is_bias ? 0 : 1;
    if (loader->checkpoint)
        stack_read_vector(&stack, is_bias, values);
    const float *vector = device_vector_new(loader->device, values, stack.rows);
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
    if (model_module(loader->model, module).has_bias &&
        shard_module(loader->model, loader->shard, module).takes_bias)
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
    layer->window = loader->model->layers[index].window;
    layer->o = load_projection(loader, module_at(index, SITE_O));
    layer->mlp_norm = load_norm(loader, module_at(index, SITE_MLP_NORM));
    if (loader->model->layers[index].mlp == BLOCK_EXPERTS) {
        layer->mixture = load_mixture(loader, index);
        return;
    }
    layer->mixture = (struct mixture){0};
    layer->gate_up = load_projection(loader, module_at(index, SITE_GATE));
    layer->down = load_projection(loader, module_at(index, SITE_DOWN));
}

bool weights_load(struct device *device, const struct device_config *config,
                  const struct model_config *model, const struct checkpoint *checkpoint,
                  struct weights *out, struct error *err)
{
    struct shard shard = {config->shard, MAX(config->shards, 1)};
    struct loader loader = {.device = device,
                            .model = model,
                            .checkpoint = checkpoint,
                            .shard = shard,
                            .widens = config->weight_dtype == DTYPE_F32 &&
                                      model->stored_dtype != DTYPE_F32,
                            .err = err};
    out->embedding = load_matrix(&loader, MODULE_EMBEDDING);
    out->has_logits = shard.index == 0;
    out->layer_count = model->shape.layers;
    for (uint32_t i = 0; i < out->layer_count; i++)
        load_layer(&loader, i, &out->layers[i]);
    out->final_norm = load_norm(&loader, MODULE_FINAL_NORM);
    out->head = model->tied_head ? out->embedding : load_matrix(&loader, MODULE_HEAD);

    jobs_for_each(MIN(jobs_core_count(), MOST_THREADS), loader.piece_count, write_piece, &loader);
    free(loader.pieces);
    return !loader.failed;
}
