#include "kernels/cpu/layers/mlp.h"

#include <math.h>

/* An expert often has one row, and then this makes one task, which wakes no thread. */
#define TASK_VALUES 16384

struct activating {
    const struct device *device;
    const struct mlp *mlp;
    uint32_t width;
    uint32_t rows;
    uint32_t task_rows;
};

float gelu_tanh(float x)
{
    const float root_of_two_over_pi = 0.7978845608F;
    return 0.5F * x * (1 + tanhf(root_of_two_over_pi * (x + 0.044715F * x * x * x)));
}

/* It overwrites gate and up. silu(slope * g) / slope is g * sigmoid(slope * g). */
static void clamp_row(struct glu_clamp clamp, float *gate, float *up, uint32_t width)
{
    float limit = clamp.limit;
    for (uint32_t i = 0; i < width; i++) {
        gate[i] = clamp.slope * (gate[i] > limit ? limit : gate[i]);
        up[i] = (1 + (up[i] > limit ? limit : up[i] < -limit ? -limit : up[i])) / clamp.slope;
    }
}

static void activate_row(const struct activating *job, uint32_t row)
{
    float *gate = projected_row(job->device, row), *up = gate + job->width;
    float *out = row_of(job->device->work.activated, row, job->width);
    switch (job->mlp->glu) {
    case GLU_SILU:
        job->device->loops->swiglu(out, gate, up, job->width);
        break;
    case GLU_CLAMPED:
        clamp_row(job->mlp->clamp, gate, up, job->width);
        job->device->loops->swiglu(out, gate, up, job->width);
        break;
    case GLU_GELU_TANH:
        for (uint32_t i = 0; i < job->width; i++)
            out[i] = gelu_tanh(gate[i]) * up[i];
        break;
    }
}

static void activate_rows(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct activating *job = context;
    uint32_t end = smaller((task + 1) * job->task_rows, job->rows);
    for (uint32_t row = task * job->task_rows; row < end; row++)
        activate_row(job, row);
}

void mlp_activate(const struct device *device, const struct mlp *mlp, const struct cpu_batch *batch,
                  const float *input)
{
    uint32_t width = mlp->gate_up.weight.rows / 2;
    struct projecting projecting = projecting_rows(device, &mlp->gate_up, input);
    projecting.batch = batch;
    projecting.widths[0] = projecting.widths[1] = width;
    project(&projecting);

    struct activating job = {device, mlp, width, batch->rows, divide_up(TASK_VALUES, width)};
    threads_run(device->threads, divide_up(job.rows, job.task_rows), activate_rows, &job);
}

void kernel_glu(struct device *device, const struct mlp *mlp)
{
    mlp_activate(device, mlp, &device->work.all_rows, device->work.normed);
}
