/* head.c - from the residual stream to logits, for the rows that have an output. */
#include <string.h>

#include "kernels/cpu/layers/rows.h"

bool kernel_keep_outputs(struct device *device)
{
    return device->work.output_rows.rows > 0;
}

/* A classifier's scores come from its own matrix, and what a family does to logits is not for them.
 */
static bool gives_scores(const struct step *step, uint32_t output)
{
    for (uint32_t i = 0; i < step->counts->readings; i++)
        if (step->readings[i].kind == OUTPUT_SCORES && step->readings[i].outputs > 0 &&
            step->readings[i].first_output == output)
            return true;
    return false;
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
    uint32_t vocab = device->config.limits.vocab;
    for (uint32_t output = 0; head->factor != 1 && output < work->output_rows.rows; output++) {
        if (gives_scores(device->step, output))
            continue;
        for (uint32_t i = 0; i < vocab; i++)
            row_of(work->logits, output, vocab)[i] *= head->factor;
    }
}
