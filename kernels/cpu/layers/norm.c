#include "kernels/cpu/layers/norm.h"

#include <math.h>

#include "kernels/cpu/adapter.h"

static float inverse_size(const struct device *device, const float *x, uint32_t width)
{
    float squares = 0;
    device->loops->multiply_transposed(&(struct gemm){.out = &squares,
                                                      .x = x,
                                                      .w = x,
                                                      .dtype = DTYPE_F32,
                                                      .rows = 1,
                                                      .depth = width,
                                                      .width = 1});
    return 1 / sqrtf(squares / (float)width + device->config.norm_epsilon);
}

void normalize_bare(const struct device *device, float *out, const float *x, uint32_t width)
{
    float scale = inverse_size(device, x, width);
    for (uint32_t i = 0; i < width; i++)
        out[i] = x[i] * scale;
}

void normalize(const struct device *device, uint32_t row, struct norm norm, float *out,
               const float *x, uint32_t width)
{
    float scale = inverse_size(device, x, width);
    const struct step_segment *segment = device->work.rows[row].segment;
    struct adapter adapter = {0};
    if (segment && segment->terms)
        adapter = adapter_of(device, segment->first_term, norm.module);
    bool replaced = adapter.module && adapter.module->has_gain;

    for (uint32_t first = 0; first < width; first += TILE_COLUMNS) {
        const float *weight =
            replaced ? adapter_value(&adapter, adapter.module->gain, first) : norm.weight + first;
        for (uint32_t i = 0; i < smaller(TILE_COLUMNS, width - first); i++)
            out[first + i] = weight[i] * (x[first + i] * scale);
    }
}

void normalize_residual(const struct device *device, uint32_t row, struct norm norm)
{
    uint32_t hidden = device->config.shape.hidden;
    normalize(device, row, norm, row_of(device->work.normed, row, hidden),
              row_of(device->work.residual, row, hidden), hidden);
}

struct ending {
    float *results;
    size_t stride;
    const struct block_end *end;
};

static void end_row(const struct device *device, const void *context, uint32_t row)
{
    const struct ending *job = context;
    uint32_t hidden = device->config.shape.hidden;
    float *result = row_of(job->results, row, job->stride);
    float *residual = row_of(device->work.residual, row, hidden), factor = job->end->factor;
    if (job->end->output_norm.weight)
        normalize(device, row, job->end->output_norm, result, result, hidden);
    for (uint32_t i = 0; i < hidden; i++)
        residual[i] += factor * result[i];
    for (uint32_t i = 0; job->end->scale && i < hidden; i++)
        residual[i] *= *job->end->scale;
    if (job->end->next_norm.weight)
        normalize_residual(device, row, job->end->next_norm);
}

void end_whole_block(struct device *device, float *results, size_t stride,
                     const struct block_end *end)
{
    for_each_row(device, end_row, &(struct ending){results, stride, end});
}

void end_block(struct device *device, float *results, size_t stride, const struct block_end *end)
{
    cpu_sum_shards(device, results, stride);
    end_whole_block(device, results, stride, end);
}

void kernel_residual(struct device *device, enum activation input,
                     const struct projection *projection, const struct block_end *end)
{
    const struct cpu_workspace *work = &device->work;
    struct projecting job = projecting_rows(
        device, projection, input == ACTIVATION_ATTENDED ? work->attended : work->activated);
    project(&job);
    end_block(device, job.output, job.output_stride, end);
}
