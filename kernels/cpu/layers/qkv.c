/* qkv.c - attention's queries, keys and values: their projection, norms and RoPE. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/layers/kv.h"
#include "kernels/cpu/layers/norm.h"

static uint32_t query_stride(const struct attention_params *params)
{
    return params->gated ? 2 * params->head_dim : params->head_dim;
}

static void turn(const struct device *device, uint32_t row, uint32_t rope, float *head)
{
    uint32_t pairs = device->config.ropes[rope].pairs;
    const float *cosines = turns_of(device, row, rope), *sines = cosines + pairs;
    for (uint32_t i = 0; i < pairs; i++) {
        float first = head[i], second = head[pairs + i];
        head[i] = first * cosines[i] - second * sines[i];
        head[pairs + i] = second * cosines[i] + first * sines[i];
    }
}

static void norm_and_turn(const struct device *device, uint32_t row,
                          const struct attention_params *params, struct norm norm, float *head)
{
    if (norm.weight)
        normalize(device, row, norm, head, head, params->head_dim);
    if (params->rope != NO_ROPE)
        turn(device, row, params->rope, head);
}

static void grow_query(struct query_growth growth, uint32_t position, float *head, size_t head_dim)
{
    uint32_t spans = growth.span ? position / growth.span : 0;
    float factor = spans ? 1 + growth.beta * logf((float)(1 + spans)) : 1;
    for (size_t i = 0; spans && i < head_dim; i++)
        head[i] *= factor;
}

static void store_kv(const struct device *device, const struct attention *attention, uint32_t row,
                     enum kv_side side, uint32_t kv_head, const float *values)
{
    const struct cpu_row *at = &device->work.rows[row];
    kv_write((struct kv_head){device, at, attention->layer, side, kv_head}, values);
}

static void place_qkv(const struct device *device, const void *context, uint32_t row)
{
    const struct attention *attention = context;
    const struct attention_params *params = &attention->params;
    size_t head_dim = params->head_dim;
    float *q = projected_row(device, row);
    float *k = row_of(q, params->heads, query_stride(params));
    float *v = row_of(k, params->kv_heads, head_dim);

    for (uint32_t h = 0; h < params->heads; h++) {
        float *head = row_of(q, h, query_stride(params));
        size_t offset = ((size_t)row * params->heads + h) * head_dim;
        norm_and_turn(device, row, params, attention->q_norm, head);
        grow_query(params->growth, device->work.rows[row].position, head, head_dim);
        memcpy(device->work.queries + offset, head, head_dim * sizeof *head);
        if (params->gated)
            memcpy(device->work.attended + offset, head + head_dim, head_dim * sizeof *head);
    }
    if (params->keys_as_values && !params->borrows)
        memcpy(v, k, params->kv_heads * head_dim * sizeof *v);
    for (uint32_t h = 0; !params->borrows && h < params->kv_heads; h++) {
        if (params->norms_values)
            normalize_bare(device, row_of(v, h, head_dim), row_of(v, h, head_dim), head_dim);
        norm_and_turn(device, row, params, attention->k_norm, row_of(k, h, head_dim));
        store_kv(device, attention, row, KV_KEYS, h, row_of(k, h, head_dim));
        store_kv(device, attention, row, KV_VALUES, h, row_of(v, h, head_dim));
    }
}

void kernel_qkv(struct device *device, const struct attention *attention)
{
    const struct attention_params *params = &attention->params;
    struct projecting job = projecting_rows(device, &attention->qkv, device->work.normed);
    job.widths[0] = params->heads * query_stride(params);
    job.widths[1] = params->borrows ? 0 : params->kv_heads * params->head_dim;
    job.widths[2] = params->keys_as_values ? 0 : job.widths[1];
    project(&job);
    for_each_row(device, place_qkv, attention);
}
