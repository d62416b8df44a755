/* head.cu - the outputs' logits, with what their adapters change in the head. */
#include "kernels/cuda/lora/expand.cuh"

/* Overwrites the logits of the tokens for which a version has rows of its own. The grid's y is the
 * block of outputs, and its x takes turns at the bands of rows. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * SHRINK_WARPS) void replace_logits(
    const __grid_constant__ epilogue_arguments<T, float> work, const T *x_OH)
{
    await_inputs();
    row_block block = work.lists.blocks[blockIdx.y];
    packed_version version = version_of_term(work.batch, block.terms.first);
    const packed_module *packed = version.module(MODULE_HEAD);
    uint32_t rows = packed->row_count, width = work.batch.shape.hidden;
    for (uint32_t band = blockIdx.x; band < band_count(rows); band += gridDim.x) {
        dot_band<T, GROUPS>(
            version, packed->rows, rows, band, x_OH + uint64_t(block.first_row) * width, block.rows,
            width, 0, shrink_rounds(width), [&](uint32_t r, uint32_t output, float sum) {
                if (r >= band_rows(rows, band) || output >= block.rows)
                    return;
                uint32_t token = *version.value<uint32_t>(packed->row_tokens, band * TILE_ROWS + r);
                work.gemm_output[uint64_t(block.first_row + output) * work.stride + token] = sum;
            });
    }
}

/* The head's width is each block's own vocabulary. */
template <typename T, int GROUPS>
__global__ __launch_bounds__(32 * EPILOGUE_WARPS) void logits_by_block(
    const __grid_constant__ epilogue_arguments<T, float> work, uint32_t width)
{
    let_next_kernel_start();
    row_block block = work.lists.blocks[blockIdx.y];
    uint32_t column = epilogue_warp() * TILE_COLUMNS;
    width = work.module == MODULE_HEAD ? block.vocab : width;
    if (column >= width)
        return;
    block_fragment<T, GROUPS, float> out(work, block, {0, 0, width}, column, TILE_COLUMNS);
    await_inputs();
    out.complete_in_place();
}

void f32_epilogue(const struct pass &pass, const queued_gemm &gemm)
{
    with_row_groups(pass, [&](auto element, auto groups) {
        using T = decltype(element);
        launch(pass.device, logits_by_block<T, groups()>,
               epilogue_shape(tile_count(gemm.job.stride), gemm.job.blocks),
               epilogue_arguments_for<T, float>(pass, gemm, 1), gemm.job.weight->rows);
    });
}

static void project_outputs(struct pass pass, const matrix *head)
{
    launch_sizes &sizes = pass.sizes;
    const cuda_workspace &space = pass.space;
    const void *x = space.normed;
    if (sizes.outputs < sizes.rows) {
        x = space.gathered;
        gather_rows(pass, space.metadata.output_rows, sizes.outputs, ACTIVATION_NORMED,
                    space.gathered, true);
        sizes.block_rows = block_rows_for(sizes.outputs);
    }

    /* The blocks of outputs are only those whose adapters touch the head. */
    queued_gemm gemm = queue_gemm(pass, {ROLE_HEAD,
                                         head,
                                         nullptr,
                                         MODULE_HEAD,
                                         1,
                                         {head->rows, 0},
                                         sizes.output_bands,
                                         sizes.output_blocks,
                                         x,
                                         sizes.outputs,
                                         space.logits,
                                         pass.config().limits.vocab});
    if (gemm.job.blocks == 0)
        return;
    with_row_groups(pass, [&](auto element, auto groups) {
        using T = decltype(element);
        launch(pass.device, replace_logits<T, groups()>,
               {dim3(4 * pass.card().multiprocessors, gemm.job.blocks), 32 * SHRINK_WARPS},
               epilogue_arguments_for<T, float>(pass, gemm, 1), x);
    });
    f32_epilogue(pass, gemm);
}

constexpr uint32_t FINISHING_THREADS = 256;

/* The grid's y is the output, whose row is in `output_rows` unless that is NULL. A classifier's
 * scores come from its own matrix, and what a family does to logits is not for them. */
__global__ void finish_logits(const cuda_row *rows, const uint32_t *output_rows, float factor,
                              float cap, uint32_t vocab, float *logits_OV)
{
    let_next_kernel_start();
    uint32_t token = 8 * (blockIdx.x * FINISHING_THREADS + threadIdx.x);
    bool are_scores = rows[output_rows ? output_rows[blockIdx.y] : blockIdx.y].gives_scores;
    await_inputs();
    if (token >= vocab || are_scores)
        return;
    float *logits = logits_OV + uint64_t(blockIdx.y) * vocab + token;
    octet values = load_octet(logits);
    scale_by(values, cap > 0 ? factor / cap : factor);
#pragma unroll
    for (int i = 0; i < 8 && cap > 0; i++)
        values.at[i] = cap * tanhf(values.at[i]);
    store_octet(logits, values);
}

void kernel_logits(struct device *device, const vocab_matrix *head)
{
    const struct pass &pass = device->pass;
    uint32_t outputs = pass.sizes.outputs, vocab = pass.config().limits.vocab;
    if (outputs == 0)
        return;
    project_outputs(pass, &head->weight);
    if (head->factor != 1 || head->cap > 0)
        launch(device, finish_logits,
               {dim3(divide_up(vocab, 8 * FINISHING_THREADS), outputs), FINISHING_THREADS},
               pass.batch.rows,
               outputs < pass.sizes.rows ? pass.space.metadata.output_rows : nullptr, head->factor,
               head->cap, vocab, pass.space.logits);
}
