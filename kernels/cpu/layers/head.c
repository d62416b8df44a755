/* head.c - from the residual stream to logits, for the rows that have an output. */
#include <string.h>

#include "kernels/cpu/layers/rows.h"

bool kernel_keep_outputs(struct device *device)
{
    return device->work.output_rows.rows > 0;
}

void kernel_logits(struct device *device, const struct vocab_matrix *head)
{
    const struct cpu_workspace *work = &device->work;
    uint32_t hidden = device->config.shape.hidden;
    for (uint32_t i = 0; i < work->output_rows.rows; i++)
        memcpy(row_of(work->gathered, i, hidden),
               row_of(work->normed, device->step->outputs[i].row, hidden), hidden * sizeof(float));
    project(&(struct projecting){
        .device = device,
        .projection = &(struct projection){.weight = head->weight, .module = MODULE_HEAD},
        .batch = &work->output_rows,
        .input = work->gathered,
        .output = work->logits,
        .output_stride = device->config.limits.vocab,
        .widths = {device->config.limits.vocab},
    });
    size_t count = (size_t)work->output_rows.rows * device->config.limits.vocab;
    for (size_t i = 0; head->factor != 1 && i < count; i++)
        work->logits[i] *= head->factor;
}
