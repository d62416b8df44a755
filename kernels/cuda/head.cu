/* head.cu - the outputs' logits, with what their adapters change in the head. */
#include "kernels/cuda/finish.cuh"

/* Overwrites the logits of the tokens for which a version has rows of its own. The grid's y is the
 * block of outputs, and its x takes turns at the bands of rows. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * SHRINK_WARPS) void replace_logits(
    const __grid_constant__ unfinished<T, float> work, const T *x_OH)
{
    await_inputs();
    row_block block = work.lists.blocks[blockIdx.y];
    packed_version version = version_of_term(work.batch, block.terms.first);
    const packed_module *packed = version.module(MODULE_HEAD);
    uint32_t rows = packed->row_count, width = work.batch.shape.hidden;
    for (uint32_t band = blockIdx.x; band < band_count(rows); band += gridDim.x) {
        dot_band<T, GROUPS>(
            version, packed->rows, rows, band, x_OH + uint64_t(block.first_row) * width, block.rows,
            width, [&](uint32_t r, uint32_t output, float sum) {
                if (r >= band_rows(rows, band) || output >= block.rows)
                    return;
                uint32_t token = *version.value<uint32_t>(packed->row_tokens, band * TILE_ROWS + r);
                work.product[uint64_t(block.first_row + output) * work.stride + token] = sum;
            });
    }
}

template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * FINISH_WARPS) void finish_logits(
    const __grid_constant__ unfinished<T, float> work)
{
    await_inputs();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t column = finishing_warp() * TILE_COLUMNS;
    if (column >= block.vocab)
        return;
    finisher<T, GROUPS, float> head(work, block, {0, 0, block.vocab}, column, TILE_COLUMNS);
    octet values[2 * GROUPS];
    head.finish(head.load(), values);
#pragma unroll
    for (int slot = 0; slot < 2 * GROUPS; slot++)
        if (head.has(slot))
            store_octet(head.product(slot), values[slot]);
}

/* The blocks of outputs are only those whose adapters touch the head. */
static void adapt_logits(struct device *device, const void *x)
{
    uint32_t stride = device->config.limits.vocab, blocks = device->sizes.output_blocks;
    with_row_groups(device, [&](auto element, auto groups) {
        using T = decltype(element);
        unfinished<T, float> work = {device->batch,
                                     device->space.plan.by_output,
                                     static_cast<const T *>(device->space.low),
                                     device->space.logits,
                                     stride,
                                     1,
                                     0,
                                     1,
                                     false,
                                     nullptr,
                                     MODULE_HEAD,
                                     FEATURE_HEAD};
        launch(device, replace_logits<T, groups()>,
               {dim3(4 * device->multiprocessors, blocks), 32 * SHRINK_WARPS}, work, x);
        launch(device, finish_logits<T, groups()>, finishing_shape(tile_count(stride), blocks),
               work);
    });
}

void kernel_logits(struct device *device, const matrix *head)
{
    const launch_sizes &sizes = device->sizes;
    if (sizes.outputs == 0)
        return;
    const void *x = device->space.normed;
    if (sizes.outputs < sizes.rows) {
        x = device->space.gathered;
        gather_rows(device, device->space.plan.output_rows, sizes.outputs, device->space.gathered, true);
    }
    multiply(device, {head, MODULE_HEAD, 1, sizes.output_bands, x, sizes.outputs,
                      device->space.logits, DTYPE_F32, device->config.limits.vocab});
    if (sizes.output_blocks > 0)
        adapt_logits(device, x);
}
