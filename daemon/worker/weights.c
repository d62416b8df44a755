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

/* A quantized matrix, and the next module whose matrix has the same values, or 0. */
struct repeat {
    struct matrix matrix;
    uint32_t next;
};

struct loader {
    struct device *device;
    const struct model_config *model;
    struct shard shard;
    bool widens; /* the device would seed finer values than the model stores */
    const struct checkpoint *checkpoint; /* NULL for seeded weights */
    struct repeat *repeats;              /* one for each module */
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

static bool write_quantized(const struct loader *loader, const struct piece *piece)
{
    const struct matrix *matrix = &piece->matrix;
    struct quantized_rows quantized =
        quantized_rows_new(matrix->quant, piece->rows.count, matrix->columns);
    stack_read_quantized(&piece->stack, piece->rows, quantized);
    bool ok = true;
    for (uint32_t at = piece->stack.module; ok && at; at = loader->repeats[at].next)
        ok = device_quantized_write(loader->device, &loader->repeats[at].matrix, piece->rows.first,
                                    piece->rows.count, &quantized);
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
                                                     : write_quantized(loader, piece);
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
    struct repeat *first = &loader->repeats[stack->seed];
    bool repeats = first->matrix.rows == matrix.rows;
    loader->repeats[stack->module] = (struct repeat){matrix, repeats ? first->next : 0};
    if (repeats)
        first->next = stack->module;
    else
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
    const struct model_config *model = loader->model;
    bool adds_one =
        loader->checkpoint ? model->specs[model_module(model, module).spec].adds_one : !is_bias;
    if (loader->checkpoint)
        stack_read_vector(&stack, is_bias, values);
    for (uint32_t at = 0; adds_one && at < stack.rows; at++)
        values[at] += 1;
    const float *vector = device_vector_new(loader->device, values, stack.rows);
    free(values);
    return vector;
}

/* It has no weight if the layer lacks it. */
static struct norm load_norm(struct loader *loader, uint32_t layer, enum site site)
{
    struct norm norm = {.module = site < SITE_COUNT ? module_at(layer, site) : 0};
    if (model_find_site(loader->model, layer, site, &norm.module))
        norm.weight = load_vector(loader, norm.module, false);
    return norm;
}

/* NULL if the layer lacks it. */
static const float *load_parameter(struct loader *loader, uint32_t layer, enum site site)
{
    return load_norm(loader, layer, site).weight;
}

/* The norm before a layer, or after the last. */
static struct norm load_norm_before(struct loader *loader, uint32_t layer)
{
    if (layer < loader->model->shape.layers)
        return load_norm(loader, layer, SITE_ATTENTION_NORM);
    return (struct norm){load_vector(loader, MODULE_FINAL_NORM, false), MODULE_FINAL_NORM};
}

static struct projection load_projection(struct loader *loader, uint32_t module)
{
    struct projection projection = {.weight = load_matrix(loader, module), .module = module};
    if (model_module(loader->model, module).has_bias &&
        shard_module(loader->model, loader->shard, module).takes_bias)
        projection.bias = load_vector(loader, module, true);
    return projection;
}

/* It has no rows if the layer lacks it. */
static struct projection load_site(struct loader *loader, uint32_t layer, enum site site)
{
    uint32_t module = 0;
    return model_find_site(loader->model, layer, site, &module) ? load_projection(loader, module)
                                                                : (struct projection){0};
}

static void load_attention(struct loader *loader, uint32_t layer, struct attention *attention)
{
    attention->layer = layer;
    attention->params = shard_layer(loader->model, layer, loader->shard.count).attention;
    attention->qkv = load_site(loader, layer, SITE_Q);
    attention->q_norm = load_norm(loader, layer, SITE_Q_NORM);
    attention->k_norm = load_norm(loader, layer, SITE_K_NORM);
    attention->sinks = load_parameter(loader, layer, SITE_SINKS);
}

/* As [tap][channel], for the channels that this shard has of the outputs of `qkv`. */
static const float *load_convolution(struct loader *loader, uint32_t layer,
                                     const struct projection *qkv)
{
    uint32_t module = 0, taps = loader->model->layers[layer].delta.conv_width;
    model_find_site(loader->model, layer, SITE_DELTA_CONV, &module);
    struct stack stack = loader_stack(loader, qkv->module);
    float *values = xcalloc(stack.rows, taps * sizeof *values);
    for (uint32_t i = 0; i < stack.member_count; i++) {
        const struct stack_member *member = &stack.members[i];
        for (uint64_t at = 0; at < (uint64_t)member->rows.count * taps; at++) {
            uint64_t index = (uint64_t)(member->whole_row + member->first) * taps + at;
            float *value = &values[at % taps * stack.rows + member->rows.first + at / taps];
            *value = random_signed(module, index);
            if (loader->checkpoint)
                tensor_read(checkpoint_weight(loader->checkpoint, module), index, 1, value);
        }
    }
    const float *vector = device_vector_new(loader->device, values, stack.rows * taps);
    free(values);
    return vector;
}

static void load_delta_net(struct loader *loader, uint32_t layer, struct delta_net *net)
{
    net->layer = layer;
    net->params = shard_layer(loader->model, layer, loader->shard.count).delta;
    net->qkv = load_site(loader, layer, SITE_Q);
    net->z = load_site(loader, layer, SITE_DELTA_Z);
    net->ba = load_site(loader, layer, SITE_DELTA_B);
    net->conv = load_convolution(loader, layer, &net->qkv);
    net->a_log = load_parameter(loader, layer, SITE_DELTA_A_LOG);
    net->dt_bias = load_parameter(loader, layer, SITE_DELTA_DT_BIAS);
    net->norm = load_norm(loader, layer, SITE_DELTA_NORM);
}

static void load_dense_mlp(struct loader *loader, uint32_t layer, struct mlp *mlp)
{
    mlp->gate_up = load_site(loader, layer, SITE_GATE);
    mlp->down = load_site(loader, layer, SITE_DOWN);
    mlp->glu = loader->model->layers[layer].glu;
}

static void load_mixture(struct loader *loader, uint32_t layer, struct mixture *mixture)
{
    const struct model_shape *shape = &loader->model->shape;
    mixture->router = load_site(loader, layer, SITE_ROUTER);
    mixture->experts = xcalloc(shape->experts, sizeof *mixture->experts);
    for (uint32_t i = 0; i < shape->experts; i++) {
        struct mlp *expert = &mixture->experts[i];
        expert->gate_up = load_projection(loader, expert_module(shape, layer, i, SITE_GATE));
        expert->down = load_projection(loader, expert_module(shape, layer, i, SITE_DOWN));
        expert->glu = loader->model->layers[layer].glu;
        expert->clamp = loader->model->layers[layer].clamp;
    }
    mixture->shared_gate = load_site(loader, layer, SITE_SHARED_GATE);
    load_dense_mlp(loader, layer, &mixture->shared);
    mixture->router_norm = load_norm(loader, layer, SITE_ROUTER_NORM);
    mixture->experts_norm = load_norm(loader, layer, SITE_EXPERTS_NORM);
    mixture->experts_output_norm = load_norm(loader, layer, SITE_EXPERTS_OUTPUT_NORM);
    mixture->shared_output_norm = load_norm(loader, layer, SITE_SHARED_OUTPUT_NORM);
    mixture->expert_scales = load_parameter(loader, layer, SITE_EXPERT_SCALES);
}

static void load_layer(struct loader *loader, uint32_t index, struct layer_weights *out)
{
    const struct layer *layer = &loader->model->layers[index];
    *out = (struct layer_weights){.mixer = layer->mixer, .mlp = layer->mlp};
    out->mixer_end.factor = out->mlp_end.factor = out->input_end.factor = layer->residual_factor;

    if (layer->mixer == BLOCK_DELTA_NET)
        load_delta_net(loader, index, &out->delta_net);
    else
        load_attention(loader, index, &out->attention);
    out->mixer_output = load_site(loader, index, SITE_O);
    out->mixer_end.output_norm = load_norm(loader, index, SITE_ATTENTION_OUTPUT_NORM);
    out->mixer_end.next_norm = load_norm(loader, index, SITE_MLP_NORM);

    if (layer->mlp == BLOCK_EXPERTS)
        load_mixture(loader, index, &out->mixture);
    else
        load_dense_mlp(loader, index, &out->dense);
    out->mlp_end.output_norm = load_norm(loader, index, SITE_MLP_OUTPUT_NORM);

    out->input =
        (struct input_block){.layer = index, .gate = load_site(loader, index, SITE_INPUT_GATE)};
    out->input.output = load_site(loader, index, SITE_INPUT_OUTPUT);
    out->input_end.output_norm = load_norm(loader, index, SITE_INPUT_OUTPUT_NORM);

    struct block_end *last = loader->model->layer_input_width ? &out->input_end : &out->mlp_end;
    last->scale = load_parameter(loader, index, SITE_LAYER_SCALE);
    last->next_norm = load_norm_before(loader, index + 1);
}

static void load_layer_inputs(struct loader *loader, struct layer_inputs *inputs)
{
    inputs->width = loader->model->layer_input_width;
    inputs->table = load_site(loader, 0, SITE_INPUTS_TABLE).weight;
    inputs->projection = load_site(loader, 0, SITE_INPUTS_PROJECTION);
    inputs->norm = load_norm(loader, 0, SITE_INPUTS_NORM);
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
    loader.repeats = xcalloc(module_count(&model->shape), sizeof *loader.repeats);
    out->embedding = (struct vocab_matrix){load_matrix(&loader, MODULE_EMBEDDING),
                                           .factor = model->embedding_factor};
    out->first_norm = load_norm_before(&loader, 0);
    load_layer_inputs(&loader, &out->layer_inputs);
    out->has_logits = shard.index == 0;
    out->layer_count = model->shape.layers;
    for (uint32_t i = 0; i < out->layer_count; i++)
        load_layer(&loader, i, &out->layers[i]);
    out->head.weight = model->tied_head ? out->embedding.weight : load_matrix(&loader, MODULE_HEAD);
    out->head.factor = model->logit_factor;
    out->head.cap = model->logit_cap;

    jobs_for_each(MIN(jobs_core_count(), MOST_THREADS), loader.piece_count, write_piece, &loader);
    free(loader.pieces);
    free(loader.repeats);
    return !loader.failed;
}
