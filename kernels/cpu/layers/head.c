/* head.c - from the residual stream to logits, for the rows that have an output. */
#include <math.h>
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

struct finishing {
    const struct device *device;
    const struct vocab_matrix *head;
};

static void finish_output(const void *context, uint32_t output, uint32_t thread)
{
    (void)thread;
    const struct finishing *job = context;
    if (gives_scores(job->device->step, output))
        return;
    uint32_t vocab = job->device->config.limits.vocab;
    float *logits = row_of(job->device->work.logits, output, vocab);
    float factor = job->head->factor, cap = job->head->cap;
    for (uint32_t i = 0; i < vocab; i++)
        logits[i] = cap > 0 ? cap * tanhf(logits[i] * factor / cap) : logits[i] * factor;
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
    if (head->factor != 1 || head->cap > 0)
        threads_run(device->threads, work->output_rows.rows, finish_output,
                    &(struct finishing){device, head});
}
