/* layer_inputs.c - a further embedding of each token for each layer, and the block that takes it.
 */
#include <math.h>

#include "kernels/cpu/layers/mlp.h"
#include "kernels/cpu/layers/norm.h"
#include "kernels/cpu/weights.h"

static float *inputs_of(const struct device *device, uint32_t row)
{
    return row_of(device->work.layer_inputs, row, device->config.widest.layer_inputs);
}

static void make_row(const struct device *device, const void *context, uint32_t row)
{
    const struct layer_inputs *job = context;
    uint32_t token = device->step->tokens[row];
    float *inputs = inputs_of(device, row), *projected = projected_row(device, row);
    float gain = sqrtf((float)job->width), loss = 1 / sqrtf((float)device->config.shape.hidden);
    if (token < job->table.rows)
        matrix_read_row(device, &job->table, token, inputs);
    else
        memset(inputs, 0, job->table.columns * sizeof *inputs);
    for (uint32_t i = 0; i < job->table.columns; i++)
        projected[i] *= loss;
    for (uint32_t first = 0; first < job->table.columns; first += job->width)
        normalize(device, row, job->norm, projected + first, projected + first, job->width);
    for (uint32_t i = 0; i < job->table.columns; i++)
        inputs[i] = (gain * inputs[i] + projected[i]) * (float)M_SQRT1_2;
}

void kernel_layer_inputs(struct device *device, const struct layer_inputs *inputs)
{
    struct projecting job = projecting_rows(device, &inputs->projection, device->work.residual);
    project(&job);
    for_each_row(device, make_row, inputs);
}

static void gate_row(const struct device *device, const void *context, uint32_t row)
{
    const struct input_block *block = context;
    uint32_t width = block->gate.weight.rows;
    const float *gate = projected_row(device, row);
    const float *input = row_of(inputs_of(device, row), block->layer, width);
    float *out = row_of(device->work.activated, row, width);
    for (uint32_t i = 0; i < width; i++)
        out[i] = gelu_tanh(gate[i]) * input[i];
}

void kernel_input_block(struct device *device, const struct input_block *block,
                        const struct block_end *end)
{
    struct projecting job = projecting_rows(device, &block->gate, device->work.residual);
    project(&job);
    for_each_row(device, gate_row, block);
    job = projecting_rows(device, &block->output, device->work.activated);
    project(&job);
    end_whole_block(device, job.output, job.output_stride, end);
}
