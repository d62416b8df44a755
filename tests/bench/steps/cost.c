#include "tests/bench/steps/cost.h"

#include <math.h>

#define ELEMENT_BYTES 2
#define DELTA_CHUNK 64

/* As checkpoints store them: a scale has 16 bits, or 8 in MXFP4, and may serve several rows. */
static double stored_bytes(const struct model_config *model, const struct module_info *info)
{
    const struct quantization *scheme = &model->quantization;
    double elements = (double)info->inputs * info->outputs;
    if (!info->quantized)
        return elements * ELEMENT_BYTES;
    double scales = (double)group_count(scheme->quant, info->inputs) * info->outputs;
    return elements * code_bits(scheme->quant.kind) / 8 +
           scales / fmax(scheme->scale_rows, 1) * (scheme->quant.kind == QUANT_MXFP4 ? 1 : 2);
}

static bool follows_last_mixer(const struct model_config *model, const struct module_info *info)
{
    uint32_t site = model->specs[info->spec].site;
    return info->layer + 1 == model->shape.layers && site > SITE_V &&
           (site < SITE_DELTA_Z || site > SITE_DELTA_A);
}

static void add_projection(const struct model_config *model, const struct module_info *info,
                           struct batch_cost_input batch, struct cost *cost)
{
    const struct module_spec *spec = &model->specs[info->spec];
    double rows = (double)batch.sequences * batch.rows;
    double share =
        spec->per_expert ? (double)model->shape.active_experts / model->shape.experts : 1;
    cost->weight_bytes += (1 - pow(1 - share, rows)) * stored_bytes(model, info);

    /* The parts of a fused layer have one A. */
    double widths = info->outputs + (spec->first_row ? 0 : info->inputs);
    if (batch.adapters)
        cost->adapter_bytes += batch.adapters * (1 - pow(1 - share, rows / batch.adapters)) *
                               BENCH_RANK * widths * ELEMENT_BYTES;

    double operations = 2 * rows * share * info->inputs * info->outputs;
    cost->gemm_operations += operations;
    if (info->quantized && model->quantization.quant.kind == QUANT_FP8)
        cost->fp8_operations += operations;
    if (follows_last_mixer(model, info))
        cost->last_operations += operations;
}

/* How many keys the first `tokens` tokens of a sequence see, all together. */
static double keys_seen(double tokens, double window)
{
    double growing = window ? fmin(tokens, window) : tokens;
    return growing * (growing + 1) / 2 + (tokens - growing) * window;
}

static void add_attention(const struct attention_params *own, struct batch_cost_input batch,
                          struct cost *cost)
{
    double end = batch.position + batch.rows;
    double tokens = own->window ? fmin(end, own->window + batch.rows - 1) : end;
    double head_bytes = batch.kv_in_fp8 ? own->head_dim + 2 : own->head_dim * ELEMENT_BYTES;
    cost->cache_bytes += batch.sequences * tokens * 2 * own->kv_heads * head_bytes;
    cost->mixer_operations +=
        4.0 * batch.sequences * own->heads * own->head_dim *
        (keys_seen(end, own->window) - keys_seen(batch.position, own->window));
}

/* A chunk multiplies k k', q k' and its triangle by k; its triangle by v, and the scores by the new
 * v; and three times with the state. */
static void add_delta_net(const struct delta_params *own, struct batch_cost_input batch,
                          struct cost *cost)
{
    double matrix = (double)own->key_dim * own->value_dim;
    double state = own->value_heads * matrix + (own->conv_width - 1.0) * delta_channels(own);
    cost->cache_bytes += 2 * state * batch.sequences * sizeof(float);
    cost->mixer_operations +=
        2.0 * batch.sequences * batch.rows * own->value_heads *
        (DELTA_CHUNK * (3.0 * own->key_dim + 2.0 * own->value_dim) + 3 * matrix);
}

struct cost batch_cost(const struct model_config *model, struct batch_cost_input batch)
{
    double head = (double)model->shape.vocab * model->shape.hidden;
    struct cost cost = {.weight_bytes = head * ELEMENT_BYTES,
                        .gemm_operations = 2 * head * batch.sequences};
    for (uint32_t module = MODULE_FIRST_LAYER; module < module_count(&model->shape); module++) {
        struct module_info info = model_module(model, module);
        if (info.kind == MODULE_LINEAR)
            add_projection(model, &info, batch, &cost);
    }
    for (const struct layer *own = model->layers; own < model->layers + model->shape.layers; own++)
        if (own->mixer == BLOCK_ATTENTION)
            add_attention(&own->attention, batch, &cost);
        else
            add_delta_net(&own->delta, batch, &cost);
    return cost;
}
