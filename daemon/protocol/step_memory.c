#include "protocol/step_memory.h"

#include "kernels/config.h"

static struct step carve_step(struct carver *block, const struct step_limits *limits)
{
    struct step step;
    step.counts = carve(block, 1, sizeof *step.counts);
    step.tokens = carve(block, limits->rows, sizeof *step.tokens);
    step.sequences = carve(block, limits->sequences, sizeof *step.sequences);
    step.spans = carve(block, limits->sequences, sizeof *step.spans);
    step.is_long = carve(block, limits->sequences, sizeof *step.is_long);
    step.segments = carve(block, limits->sequences, sizeof *step.segments);
    step.terms = carve(block, limits->terms, sizeof *step.terms);
    step.page_ids = carve(block, limits->page_ids, sizeof *step.page_ids);
    step.outputs = carve(block, limits->outputs, sizeof *step.outputs);
    step.adjustments = carve(block, limits->adjustments, sizeof *step.adjustments);
    step.masks = carve(block, limits->outputs, mask_words(limits) * sizeof *step.masks);
    step.results = carve(block, limits->outputs, sizeof *step.results);
    step.readings = carve(block, limits->sequences, sizeof *step.readings);
    step.values = carve(block, limits->sequences, MAX_OUTPUT_VALUES * sizeof *step.values);
    return step;
}

uint64_t step_memory_bytes(const struct step_limits *limits)
{
    struct carver block = {0};
    carve_step(&block, limits);
    return block.used_bytes;
}

struct step step_in_memory(void *memory, const struct step_limits *limits)
{
    return carve_step(&(struct carver){.base = memory}, limits);
}
