/* experts.c - a mixture of experts: route the rows, then run each expert once on all of its own.
 *
 * A row adds up its experts in the order of their numbers, so its sum is the same in any batch.
 */
#include <math.h>
#include <string.h>

#include "kernels/cpu/layers/mlp.h"
#include "kernels/cpu/layers/norm.h"

/* Turns a row's logits into each expert's share of it, which is 0 for those not chosen. A softmax
 * over all that is renormalized over the chosen equals a softmax over the chosen. */
static void share_out(const struct device *device, const void *context, uint32_t row)
{
    const struct model_shape *shape = context;
    float *values = row_of(device->work.shares, row, cpu_share_stride(shape));
    float weights[MAX_EXPERTS] = {0}, largest = 0, sum = 0;
    bool chosen[MAX_EXPERTS] = {0};
    for (uint32_t turn = 0; turn < shape->active_experts; turn++) {
        uint32_t best = 0;
        for (uint32_t i = 1; i < shape->experts; i++)
            if (!chosen[i] && (chosen[best] || values[i] > values[best] || isnan(values[i])))
                best = i;
        chosen[best] = true;
        largest = turn ? largest : values[best];
        weights[best] = expf(values[best] - largest);
        sum += weights[best];
    }
    for (uint32_t i = 0; i < shape->experts; i++)
        values[i] = weights[i] / sum;
}

static void norm_for_router(const struct device *device, const void *context, uint32_t row)
{
    const struct mixture *mixture = context;
    uint32_t hidden = device->config.shape.hidden;
    float *input = row_of(device->work.routed, row, hidden), factor = 1 / sqrtf((float)hidden);
    normalize(device, row, mixture->router_norm, input, row_of(device->work.residual, row, hidden),
              hidden);
    for (uint32_t i = 0; i < hidden; i++)
        input[i] *= factor;
}

static void route(const struct device *device, const struct mixture *mixture)
{
    const struct cpu_workspace *work = &device->work;
    const struct model_shape *shape = &device->config.shape;
    if (mixture->router_norm.weight)
        for_each_row(device, norm_for_router, mixture);
    project(&(struct projecting){
        .device = device,
        .projection = &mixture->router,
        .batch = &work->all_rows,
        .input = mixture->router_norm.weight ? work->routed : work->normed,
        .output = work->shares,
        .output_stride = cpu_share_stride(shape),
        .widths = {shape->experts},
    });
    for_each_row(device, share_out, shape);
}

static float share_of(const struct device *device, uint32_t row, uint32_t expert)
{
    return device->work.shares[row * cpu_share_stride(&device->config.shape) + expert];
}

/* Makes work.expert_rows the batch of the expert's rows, and gathers their inputs. */
static void gather(struct device *device, struct norm norm, uint32_t expert)
{
    struct cpu_workspace *work = &device->work;
    size_t hidden = device->config.shape.hidden;
    uint32_t count = 0;
    for (uint32_t row = 0; row < work->all_rows.rows; row++) {
        if (share_of(device, row, expert) == 0)
            continue;
        float *input = work->routed + count * hidden;
        if (norm.weight)
            normalize(device, row, norm, input, work->residual + row * hidden, hidden);
        else
            memcpy(input, work->normed + row * hidden, hidden * sizeof *input);
        work->routed_rows[count++] = row;
    }
    cpu_select_rows(device, &work->expert_rows, work->routed_rows, sizeof *work->routed_rows,
                    count);
}

/* From the batch's input to work.projected. */
static void run_expert(const struct device *device, const struct mlp *expert,
                       const struct cpu_batch *batch, const float *input)
{
    mlp_activate(device, expert, batch, input);
    struct projecting job = projecting_rows(device, &expert->down, device->work.activated);
    job.batch = batch;
    project(&job);
}

static void add_shares(const struct device *device, uint32_t expert, float scale)
{
    const struct cpu_workspace *work = &device->work;
    size_t hidden = device->config.shape.hidden;
    for (size_t i = 0; i < work->expert_rows.rows; i++) {
        float share = scale * share_of(device, work->routed_rows[i], expert);
        float *sum = work->mixed + work->routed_rows[i] * hidden;
        const float *output = projected_row(device, i);
        for (size_t column = 0; column < hidden; column++)
            sum[column] += share * output[column];
    }
}

static void add_shared_row(const struct device *device, const void *context, uint32_t row)
{
    (void)context;
    uint32_t hidden = device->config.shape.hidden;
    float share = sigmoid(share_of(device, row, 0)), *sum = row_of(device->work.mixed, row, hidden);
    const float *output = projected_row(device, row);
    for (uint32_t column = 0; column < hidden; column++)
        sum[column] += share * output[column];
}

/* Its gate overwrites the other experts' shares. */
static void add_shared_expert(const struct device *device, const struct mixture *mixture)
{
    const struct cpu_workspace *work = &device->work;
    struct projecting gate = projecting_rows(device, &mixture->shared_gate, work->normed);
    gate.output = work->shares;
    gate.output_stride = cpu_share_stride(&device->config.shape);
    project(&gate);
    run_expert(device, &mixture->shared, &work->all_rows, work->normed);
    for_each_row(device, add_shared_row, NULL);
}

static void add_normed_row(const struct device *device, const void *context, uint32_t row)
{
    const struct mixture *mixture = context;
    uint32_t hidden = device->config.shape.hidden;
    float *sum = row_of(device->work.mixed, row, hidden), *shared = projected_row(device, row);
    normalize(device, row, mixture->experts_output_norm, sum, sum, hidden);
    normalize(device, row, mixture->shared_output_norm, shared, shared, hidden);
    for (uint32_t column = 0; column < hidden; column++)
        sum[column] += shared[column];
}

/* A norm needs the whole of its input, so the shards add up each of the two results. */
static void end_with_both_normed(struct device *device, const struct mixture *mixture,
                                 const struct block_end *end)
{
    const struct cpu_workspace *work = &device->work;
    run_expert(device, &mixture->shared, &work->all_rows, work->normed);
    cpu_sum_shards(device, work->projected, cpu_projected_stride(&device->config));
    cpu_sum_shards(device, work->mixed, device->config.shape.hidden);
    for_each_row(device, add_normed_row, mixture);
    end_whole_block(device, work->mixed, device->config.shape.hidden, end);
}

void kernel_mixture(struct device *device, const struct mixture *mixture,
                    const struct block_end *end)
{
    const struct cpu_workspace *work = &device->work;
    size_t hidden = device->config.shape.hidden;
    memset(work->mixed, 0, sizeof *work->mixed * work->all_rows.rows * hidden);
    route(device, mixture);
    for (uint32_t expert = 0; expert < device->config.shape.experts; expert++) {
        gather(device, mixture->experts_norm, expert);
        if (!work->expert_rows.rows)
            continue;
        run_expert(device, &mixture->experts[expert], &work->expert_rows, work->routed);
        add_shares(device, expert, mixture->expert_scales ? mixture->expert_scales[expert] : 1);
    }
    if (mixture->shared_output_norm.weight) {
        end_with_both_normed(device, mixture, end);
        return;
    }
    if (mixture->shared.down.weight.rows)
        add_shared_expert(device, mixture);
    end_block(device, work->mixed, hidden, end);
}
