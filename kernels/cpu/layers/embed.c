/* embed.c - from tokens to the residual stream. */
#include <string.h>

#include "kernels/cpu/adapter.h"
#include "kernels/cpu/layers/norm.h"
#include "kernels/cpu/weights.h"

/* With a one-hot input, A x is the token's column of A. */
static void expand_token(const struct adapter *adapter, uint32_t token, struct patch patch)
{
    const struct device_config *config = &adapter->device->config;
    const struct packed_module *module = adapter->module;
    for (uint32_t band = 0; band < band_count(module->rank); band++) {
        float low[TILE_ROWS];
        for (uint32_t i = 0; i < band_rows(module->rank, band); i++) {
            const void *a = adapter_element(adapter, module->a, module->rank, adapter->term->vocab,
                                            band * TILE_ROWS + i, token);
            dtype_convert(&low[i], DTYPE_F32, a, config->page.dtype, 1);
            low[i] *= adapter->term->weight * module->scale;
        }
        adapter_expand(adapter, config->shape.hidden, band, low, patch);
    }
}

static void adapt_embedding(const struct adapter *adapter, uint32_t token, float *values)
{
    const struct device_config *config = &adapter->device->config;
    const struct packed_module *module = adapter->module;
    uint32_t hidden = config->shape.hidden, own = adapter_find_row(adapter, token);
    bool replaced = own < module->row_count && adapter_row_token(adapter, own) == token;

    for (uint32_t column = 0; column < hidden; column += TILE_COLUMNS) {
        struct patch patch = {values + column, 0, 1, column,
                              smaller(TILE_COLUMNS, hidden - column)};
        if (replaced)
            dtype_convert(
                patch.values, DTYPE_F32,
                adapter_element(adapter, module->rows, module->row_count, hidden, own, column),
                config->page.dtype, patch.width);
        if (token < adapter->term->vocab)
            expand_token(adapter, token, patch);
        adapter_apply_vectors(adapter, patch);
    }
}

struct embedding {
    const struct vocab_matrix *table;
    struct norm norm;
};

static void embed_row(const struct device *device, const void *context, uint32_t row)
{
    const struct embedding *job = context;
    uint32_t hidden = device->config.shape.hidden, token = device->step->tokens[row];
    float *residual = row_of(device->work.residual, row, hidden);
    if (token < job->table->weight.rows)
        matrix_read_row(device, &job->table->weight, token, residual);
    else
        memset(residual, 0, hidden * sizeof *residual);

    const struct step_segment *segment = device->work.rows[row].segment;
    for (uint32_t i = 0; segment && i < segment->terms; i++) {
        struct adapter adapter = adapter_of(device, segment->first_term + i, MODULE_EMBEDDING);
        adapt_embedding(&adapter, token, residual);
    }
    for (uint32_t i = 0; i < hidden; i++)
        residual[i] *= job->table->factor;
    normalize_residual(device, row, job->norm);
}

void kernel_embed(struct device *device, const struct vocab_matrix *table, struct norm norm)
{
    for_each_row(device, embed_row, &(struct embedding){table, norm});
}
