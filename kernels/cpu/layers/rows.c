#include "kernels/cpu/layers/rows.h"

/* A row is about a microsecond of work, too little to hand to another thread. */
#define TASK_ROWS 8

struct row_job {
    const struct device *device;
    row_function *function;
    const void *context;
};

static void run_rows(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct row_job *job = context;
    uint32_t end = smaller((task + 1) * TASK_ROWS, job->device->work.all_rows.rows);
    for (uint32_t row = task * TASK_ROWS; row < end; row++)
        job->function(job->device, job->context, row);
}

void for_each_row(const struct device *device, row_function *function, const void *context)
{
    threads_run(device->threads, divide_up(device->work.all_rows.rows, TASK_ROWS), run_rows,
                &(struct row_job){device, function, context});
}

struct projecting projecting_rows(const struct device *device, const struct projection *projection,
                                  const float *input)
{
    return (struct projecting){
        .device = device,
        .projection = projection,
        .batch = &device->work.all_rows,
        .input = input,
        .output = device->work.projected,
        .output_stride = cpu_projected_stride(&device->config),
        .widths = {projection->weight.rows},
    };
}
