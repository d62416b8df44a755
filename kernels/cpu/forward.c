/* forward.c - turns a step into the tables that every layer's kernels look things up in. */
#include <math.h>

#include "kernels/cpu/device.h"

static void describe_rows(struct device *device, const struct step *step)
{
    const struct cache_shape *cache = &device->config.cache.shape;
    struct cpu_row *rows = device->work.rows;
    for (uint32_t s = 0; s < step->counts->sequences; s++) {
        const struct step_sequence *sequence = &step->sequences[s];
        struct cpu_row row = {.position = sequence->position};
        row.is_long = device->config.limits.short_context && step->is_long[s];
        const uint32_t *pages = step->page_ids + sequence->first_page_id;
        for (int group = 0; group < KV_GROUPS; group++) {
            row.pages[group] = pages;
            row.first_blocks[group] = cache_first_block(cache, group, sequence->position);
            pages += cache_step_pages(cache, group, sequence->position, sequence->rows);
        }
        for (uint32_t i = 0; i < sequence->rows; i++, row.position++)
            rows[sequence->first_row + i] = row;
    }
    for (uint32_t s = 0; s < step->counts->segments; s++)
        for (uint32_t i = 0; i < step->segments[s].rows; i++)
            rows[step->segments[s].first_row + i].segment = &step->segments[s];
}

static void compute_turns(const void *context, uint32_t row, uint32_t thread)
{
    (void)thread;
    const struct device *device = context;
    for (uint32_t rope = 0; rope < MAX_ROPES; rope++) {
        const struct rope_table *table =
            &device->config.ropes[device->work.rows[row].is_long ? 1 : rope];
        float *turns = turns_of(device, row, rope);
        for (uint32_t i = 0; i < table->pairs; i++) {
            float angle = (float)device->work.rows[row].position * table->frequencies[i];
            turns[i] = cosf(angle) * table->scale;
            turns[table->pairs + i] = sinf(angle) * table->scale;
        }
    }
}

static void add_segment(struct device *device, struct cpu_batch *batch, struct step_segment segment)
{
    batch->segments[batch->segment_count++] = segment;
    for (uint32_t term = segment.first_term; term < segment.first_term + segment.terms; term++) {
        uint32_t bands = band_count(device->step->terms[term].rank);
        if (batch->shrink_count + band_count(segment.rows) * bands > device->config.limits.bands) {
            device->fault = "a step has more adapter ranks than its limits allow";
            return;
        }
        batch->first_shrink[term] = batch->shrink_count;
        for (uint32_t group = 0; group < band_count(segment.rows); group++)
            for (uint32_t band = 0; band < bands; band++)
                batch->shrinks[batch->shrink_count++] = (struct cpu_shrink){
                    .term = term,
                    .band = band,
                    .first_row = segment.first_row + group * TILE_ROWS,
                    .rows = band_rows(segment.rows, group),
                };
    }
}

static void start_batch(struct cpu_batch *batch, uint32_t rows)
{
    batch->rows = rows;
    batch->segment_count = 0;
    batch->shrink_count = 0;
}

static uint32_t row_at(const uint32_t *rows, size_t stride_bytes, uint32_t index)
{
    return rows[index * stride_bytes / sizeof *rows];
}

/* The rows are in order, so those of a segment are a segment among them. */
void cpu_select_rows(struct device *device, struct cpu_batch *batch, const uint32_t *rows,
                     size_t stride_bytes, uint32_t count)
{
    start_batch(batch, count);
    for (uint32_t s = 0, next = 0; s < device->step->counts->segments; s++) {
        struct step_segment segment = device->step->segments[s];
        while (next < count && row_at(rows, stride_bytes, next) < segment.first_row)
            next++;
        uint32_t first = next;
        while (next < count && row_at(rows, stride_bytes, next) < segment.first_row + segment.rows)
            next++;
        segment.first_row = first;
        segment.rows = next - first;
        if (segment.rows)
            add_segment(device, batch, segment);
    }
}

static void describe_batches(struct device *device, const struct step *step)
{
    struct cpu_workspace *work = &device->work;
    start_batch(&work->all_rows, step->counts->rows);
    for (uint32_t s = 0; s < step->counts->segments; s++)
        add_segment(device, &work->all_rows, step->segments[s]);
    cpu_select_rows(device, &work->output_rows, step->outputs ? &step->outputs->row : NULL,
                    sizeof *step->outputs, step->counts->outputs);
}

void device_forward(struct device *device, const struct step *step, forward_pass *forward,
                    const void *model)
{
    device->step = step;
    describe_rows(device, step);
    describe_batches(device, step);
    threads_run(device->threads, step->counts->rows, compute_turns, device);
    if (!device->fault)
        forward(device, model);
    device->step = NULL;
}
