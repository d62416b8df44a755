/* The adapted matrix is M = W + L R. For a projection or the head L = s B and R = A, and an output
 * is a row. The embedding is stored the other way round, so there L = s A' and R = B', and an
 * output is a column.
 *
 * M is never stored: a few rows at a time are formed, squared and dropped. Expanding the square
 * instead would need W R', which costs the same, and would lose digits where L R cancels W.
 */
#include "adapters/pack/dora.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"

#define LANES 8
#define BLOCK_ROWS 8
/* Fixed, so that sums are added in the same order on any number of threads. */
#define SLICES 32

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) /* whose runtime starts after the choice \
                                                          */
#define WIDEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

typedef float lanes
    __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

struct norms {
    const struct peft_module *module;
    const struct checkpoint *base;
    uint32_t index; /* of the module */
    bool by_column;
    uint32_t rows, columns;
    size_t padded_columns; /* with zeros, to whole vectors */
    float *right;          /* R, as [padded_columns / LANES][rank][LANES] */
    double *squares;       /* [rows], or by column [SLICES][columns] */
};

/* Element (rank, index) of A, or of B transposed. */
static float factor_at(const struct peft_module *module, bool of_b, uint64_t rank, uint64_t index)
{
    float value = 0;
    if (of_b)
        tensor_read(module->b, index * module->rank + rank, 1, &value);
    else
        tensor_read(module->a, rank * module->inputs + index, 1, &value);
    return value;
}

static float *arrange_right(const struct norms *norms)
{
    size_t rank = norms->module->rank;
    float *right = xcalloc(norms->padded_columns * rank, sizeof *right);
    for (size_t k = 0; k < rank; k++)
        for (size_t column = 0; column < norms->columns; column++)
            right[(column / LANES * rank + k) * LANES + column % LANES] =
                factor_at(norms->module, norms->by_column, k, column);
    return right;
}

static int compare_token(const void *token, const void *row)
{
    uint32_t left = *(const uint32_t *)token, right = ((const struct peft_row *)row)->token;
    return (left > right) - (left < right);
}

/* A row of W, which the adapter may have replaced. */
static void read_weights(const struct norms *norms, uint32_t row, float *out)
{
    const struct peft_module *module = norms->module;
    const struct peft_row *own = module->row_count ? bsearch(&row, module->rows, module->row_count,
                                                             sizeof *own, compare_token)
                                                   : NULL;
    if (own)
        tensor_read(own->tensor, (uint64_t)own->index * norms->columns, norms->columns, out);
    else
        checkpoint_read_row(norms->base, norms->index, row, out);
}

/* block = (block + left R) squared, where block is [BLOCK_ROWS][padded_columns] and left is
 * [rank][BLOCK_ROWS]. A column of vectors stays in registers for all ranks. */
WIDEST_VECTORS static void adapt_and_square(const struct norms *norms, const float *left,
                                            float *block)
{
    size_t rank = norms->module->rank, vectors = norms->padded_columns / LANES;
    const lanes *right = (const lanes *)norms->right;
    lanes *rows = (lanes *)block;
    for (size_t vector = 0; vector < vectors; vector++) {
        lanes sums[BLOCK_ROWS];
#pragma GCC unroll 8
        for (size_t row = 0; row < BLOCK_ROWS; row++)
            sums[row] = rows[row * vectors + vector];
        for (size_t k = 0; k < rank; k++) {
#pragma GCC unroll 8
            for (size_t row = 0; row < BLOCK_ROWS; row++)
                sums[row] += left[k * BLOCK_ROWS + row] * right[vector * rank + k];
        }
#pragma GCC unroll 8
        for (size_t row = 0; row < BLOCK_ROWS; row++)
            rows[row * vectors + vector] = sums[row] * sums[row];
    }
}

WIDEST_VECTORS static double sum_row(const float *values, size_t padded_count)
{
    lanes sums = {0};
    for (size_t i = 0; i < padded_count / LANES; i++)
        sums += ((const lanes *)values)[i];
    double total = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        total += sums[lane];
    return total;
}

static void add_squares(struct norms *norms, size_t slice, uint32_t row, const float *squares)
{
    if (!norms->by_column) {
        norms->squares[row] = sum_row(squares, norms->padded_columns);
        return;
    }
    for (size_t column = 0; column < norms->columns; column++)
        norms->squares[slice * norms->columns + column] += squares[column];
}

static void measure_slice(void *context, size_t slice)
{
    struct norms *norms = context;
    const struct peft_module *module = norms->module;
    uint32_t slice_rows = round_up(divide_up(norms->rows, SLICES), BLOCK_ROWS);
    uint32_t end = MIN((slice + 1) * slice_rows, norms->rows);
    float *block = xcalloc(BLOCK_ROWS * norms->padded_columns, sizeof *block);
    float *left = xcalloc((size_t)BLOCK_ROWS * module->rank, sizeof *left);
    for (uint32_t first = slice * slice_rows; first < end; first += BLOCK_ROWS) {
        uint32_t count = MIN(BLOCK_ROWS, end - first);
        for (uint32_t i = 0; i < count; i++) {
            read_weights(norms, first + i, block + i * norms->padded_columns);
            for (uint32_t k = 0; k < module->rank; k++)
                left[k * BLOCK_ROWS + i] =
                    module->scale * factor_at(module, !norms->by_column, k, first + i);
        }
        adapt_and_square(norms, left, block);
        for (uint32_t i = 0; i < count; i++)
            add_squares(norms, slice, first + i, block + i * norms->padded_columns);
    }
    free(left);
    free(block);
}

void dora_gains(const struct peft_adapter *adapter, uint32_t module, unsigned threads, float *gains)
{
    const struct peft_module *bound = peft_module(adapter, module);
    bool by_column = module == MODULE_EMBEDDING;
    struct norms norms = {
        .module = bound,
        .base = peft_base(adapter),
        .index = module,
        .by_column = by_column,
        .rows = by_column ? bound->inputs : bound->outputs,
        .columns = by_column ? bound->outputs : bound->inputs,
    };
    size_t partial_sums = by_column ? SLICES : 1;
    norms.padded_columns = round_up(norms.columns, LANES);
    norms.right = arrange_right(&norms);
    norms.squares = xcalloc(partial_sums * bound->outputs, sizeof *norms.squares);
    jobs_for_each(threads, SLICES, measure_slice, &norms);

    tensor_read(bound->magnitude, 0, bound->outputs, gains);
    for (size_t output = 0; output < bound->outputs; output++) {
        double square = 0;
        for (size_t part = 0; part < partial_sums; part++)
            square += norms.squares[part * bound->outputs + output];
        gains[output] = (float)(gains[output] / sqrt(square));
    }
    free(norms.squares);
    free(norms.right);
}
