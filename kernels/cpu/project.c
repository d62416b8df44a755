/* project.c - y = gain * (W x + sum(B t)) + biases, with t = weight * scale * A x.
 *
 * Two rounds of tasks. The first shrinks the input to t. In the second, a task owns one block of y
 * and completes it while it is in cache: the base GEMM, then each adapter of the rows it covers.
 * No output is shared between tasks, so the order of every sum is fixed.
 */
#include "kernels/cpu/project.h"

#include <string.h>

#include "kernels/cpu/adapter.h"
#include "kernels/cpu/quantized.h"
#include "kernels/cpu/weights.h"

#define BLOCK_ROWS 96
#define BLOCK_COLUMNS TILE_COLUMNS

struct span {
    uint32_t first;
    uint32_t end;
};

struct block {
    struct span rows;
    struct span columns;
};

static struct span overlap(struct span span, uint32_t first, uint32_t count)
{
    return (struct span){larger(span.first, first), smaller(span.end, first + count)};
}

static uint32_t stacked_count(const struct projecting *job)
{
    uint32_t count = 1;
    while (count < CPU_MAX_STACKED && job->widths[count])
        count++;
    return count;
}

static uint32_t total_width(const struct projecting *job)
{
    uint32_t width = 0;
    for (uint32_t part = 0; part < CPU_MAX_STACKED; part++)
        width += job->widths[part];
    return width;
}

static const float *input_row(const struct projecting *job, uint32_t row)
{
    return job->input + (size_t)row * job->projection->weight.columns;
}

static float *output_at(const struct projecting *job, uint32_t row, uint32_t column)
{
    return job->output + row * job->output_stride + column;
}

static float *low_of(const struct projecting *job, uint32_t shrink, uint32_t part)
{
    return job->device->work.low + ((size_t)shrink * CPU_MAX_STACKED + part) * CPU_SHRINK_VALUES;
}

/* ---- The first round */

static void shrink_band(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct projecting *job = context;
    uint32_t index = task / stacked_count(job), part = task % stacked_count(job);
    const struct cpu_shrink *shrink = &job->batch->shrinks[index];
    struct adapter adapter = adapter_of(job->device, shrink->term, job->projection->module + part);
    const struct packed_module *module = adapter.module;
    if (shrink->band >= band_count(module->rank))
        return;

    float *low = low_of(job, index, part);
    size_t values = (size_t)shrink->rows * TILE_ROWS;
    memset(low, 0, values * sizeof *low);
    adapter_dot_rows(&adapter, module->a, module->rank, shrink->band * TILE_ROWS,
                     band_rows(module->rank, shrink->band),
                     (struct gemm){
                         .out = low,
                         .out_stride = TILE_ROWS,
                         .x = input_row(job, shrink->first_row),
                         .x_stride = job->projection->weight.columns,
                         .rows = shrink->rows,
                         .depth = job->projection->weight.columns,
                     });
    float scale = adapter.term->weight * module->scale;
    for (size_t i = 0; i < values; i++)
        low[i] *= scale;
}

/* Only the base GEMM sees the matrix's order. */
static void permute_row(const void *context, uint32_t row, uint32_t thread)
{
    (void)thread;
    const struct projecting *job = context;
    const struct matrix *weight = &job->projection->weight;
    const uint32_t *order = quantized_order(weight);
    float *permuted = job->device->work.base_input + (size_t)row * weight->columns;
    const float *input = input_row(job, row);
    for (uint32_t column = 0; column < weight->columns; column++)
        permuted[column] = input[order[column]];
}

static bool rounds_input(const struct projecting *job)
{
    const struct device_config *config = &job->device->config;
    uint32_t module = job->projection->module;
    bool is_expert =
        module >= router_module(&config->shape, 0) && module < extra_module(&config->shape, 0, 0);
    return config->fp8_activations && !is_expert &&
           takes_fp8_activations(job->projection->weight.quant);
}

static void round_row(const void *context, uint32_t row, uint32_t thread)
{
    (void)thread;
    const struct projecting *job = context;
    uint32_t columns = job->projection->weight.columns;
    fp8_round_row(job->device->work.base_input + (size_t)row * columns, input_row(job, row),
                  columns);
}

/* ---- The second round */

static void clear(const struct projecting *job, struct span rows, uint32_t column, size_t width)
{
    for (uint32_t row = rows.first; row < rows.end; row++)
        memset(output_at(job, row, column), 0, width * sizeof(float));
}

/* Only a device that runs in bf16 may round its activations: in f32, weights can be bf16 too. A
 * single row is rounded like a batch, or its bits would depend on its company. */
static void multiply_panel(const struct device *device, const struct gemm *gemm)
{
    const struct loops *loops = device->loops;
    if (loops->multiply_rounded && gemm->dtype == DTYPE_BF16 &&
        device->config.page.dtype == DTYPE_BF16)
        loops->multiply_rounded(gemm);
    else
        loops->multiply(gemm);
}

static void multiply_base(const struct projecting *job, struct block block)
{
    const struct matrix *weight = &job->projection->weight;
    struct span columns = overlap(block.columns, 0, weight->rows);
    clear(job, block.rows, block.columns.first,
          round_up(block.columns.end - block.columns.first, PANEL_ROWS));
    const float *input =
        weight->quant.permuted || rounds_input(job) ? job->device->work.base_input : job->input;
    for (uint32_t column = columns.first; column < columns.end; column += PANEL_ROWS) {
        struct gemm gemm = {
            .out = output_at(job, block.rows.first, column),
            .out_stride = job->output_stride,
            .x = input + (size_t)block.rows.first * weight->columns,
            .x_stride = weight->columns,
            .w_stride = PANEL_ROWS,
            .dtype = job->device->config.weight_dtype,
            .rows = block.rows.end - block.rows.first,
            .depth = weight->columns,
            .width = PANEL_ROWS,
        };
        if (weight->quant.kind == QUANT_NONE) {
            gemm.w = matrix_element(job->device, weight, column, 0);
            multiply_panel(job->device, &gemm);
        } else {
            quantized_multiply(job->device, weight, column, gemm);
        }
    }
}

/* Recomputes the head's outputs for which the version has rows of its own, taking together those
 * that are neighbours both as tokens and in a band. */
static void replace_rows(const struct projecting *job, const struct adapter *adapter,
                         struct block block)
{
    const struct packed_module *module = adapter->module;
    uint32_t end = adapter_find_row(adapter, block.columns.end);
    for (uint32_t row = adapter_find_row(adapter, block.columns.first); row < end;) {
        uint32_t token = adapter_row_token(adapter, row), count = 1;
        while (row + count < end && (row + count) % TILE_ROWS &&
               adapter_row_token(adapter, row + count) == token + count)
            count++;
        clear(job, block.rows, token, count);
        adapter_dot_rows(adapter, module->rows, module->row_count, row, count,
                         (struct gemm){
                             .out = output_at(job, block.rows.first, token),
                             .out_stride = job->output_stride,
                             .x = input_row(job, block.rows.first),
                             .x_stride = job->projection->weight.columns,
                             .rows = block.rows.end - block.rows.first,
                             .depth = job->projection->weight.columns,
                         });
        row += count;
    }
}

/* Applies one term to the part of a block that belongs to its segment and to one stacked module,
 * whose outputs start at column `origin`. */
static void adapt(const struct projecting *job, const struct step_segment *segment, uint32_t term,
                  uint32_t part, uint32_t origin, struct block block)
{
    struct adapter adapter = adapter_of(job->device, term, job->projection->module + part);
    uint32_t outputs =
        job->projection->module == MODULE_HEAD ? adapter.term->vocab : job->widths[part];
    struct span columns = overlap(block.columns, origin, outputs);
    if (adapter.module->row_count)
        replace_rows(job, &adapter, block);

    /* Cut at the edges of B's tiles, and of the groups of rows that were shrunk together. */
    struct patch patch = {.stride = job->output_stride};
    for (uint32_t column = columns.first; column < columns.end; column += patch.width) {
        patch.column = column - origin;
        patch.width = smaller(TILE_COLUMNS - patch.column % TILE_COLUMNS, columns.end - column);
        for (uint32_t row = block.rows.first; row < block.rows.end; row += patch.rows) {
            uint32_t group = (row - segment->first_row) / TILE_ROWS;
            size_t within = (row - segment->first_row) % TILE_ROWS;
            uint32_t shrink =
                job->batch->first_shrink[term] + group * band_count(adapter.term->rank);
            patch.rows = smaller(TILE_ROWS - within, block.rows.end - row);
            patch.values = output_at(job, row, column);
            for (uint32_t band = 0; band < band_count(adapter.module->rank); band++)
                adapter_expand(&adapter, outputs, band,
                               low_of(job, shrink + band, part) + within * TILE_ROWS, patch);
            adapter_apply_vectors(&adapter, patch);
        }
    }
}

static void adapt_segment(const struct projecting *job, const struct step_segment *segment,
                          struct block block)
{
    block.rows = overlap(block.rows, segment->first_row, segment->rows);
    if (block.rows.first >= block.rows.end)
        return;
    for (uint32_t part = 0, origin = 0; part < CPU_MAX_STACKED; origin += job->widths[part++]) {
        struct span columns = overlap(block.columns, origin, job->widths[part]);
        for (uint32_t i = 0; columns.first < columns.end && i < segment->terms; i++)
            adapt(job, segment, segment->first_term + i, part, origin, block);
    }
}

static void add_base_bias(const struct projecting *job, struct block block)
{
    for (uint32_t row = block.rows.first; row < block.rows.end; row++)
        for (uint32_t column = block.columns.first; column < block.columns.end; column++)
            *output_at(job, row, column) += job->projection->bias[column];
}

static void project_block(const void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct projecting *job = context;
    uint32_t width = total_width(job), across = divide_up(width, BLOCK_COLUMNS);
    struct block block = {
        overlap((struct span){0, job->batch->rows}, task / across * BLOCK_ROWS, BLOCK_ROWS),
        overlap((struct span){0, width}, task % across * BLOCK_COLUMNS, BLOCK_COLUMNS),
    };
    multiply_base(job, block);
    for (uint32_t s = 0; s < job->batch->segment_count; s++)
        adapt_segment(job, &job->batch->segments[s], block);
    if (job->projection->bias)
        add_base_bias(job, block);
}

void project(const struct projecting *job)
{
    struct threads *threads = job->device->threads;
    uint32_t blocks =
        divide_up(job->batch->rows, BLOCK_ROWS) * divide_up(total_width(job), BLOCK_COLUMNS);
    threads_run(threads, job->batch->shrink_count * stacked_count(job), shrink_band, job);
    if (job->projection->weight.quant.permuted)
        threads_run(threads, job->batch->rows, permute_row, job);
    else if (rounds_input(job))
        threads_run(threads, job->batch->rows, round_row, job);
    threads_run(threads, blocks, project_block, job);
}
