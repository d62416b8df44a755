/* layer_inputs.cu - a further embedding of each token for each layer, and the block that takes it.
 */
#include "kernels/cuda/gemm/job.cuh"

constexpr uint32_t INPUT_WARPS = 4;

/* A projection whose partial sums are all there is to it. */
template <typename T> struct projected_rows {
    const T *sums;
    uint32_t stride;
    uint32_t partials;

    /* Of the block's row. */
    DEVICE_INLINE octet at(uint32_t column) const
    {
        octet values = {};
        add_partials<2>(values, sums + uint64_t(blockIdx.x) * stride + column, 0, partials,
                        gridDim.x * stride);
        return values;
    }
};

static struct addend project_residual(const struct pass &pass, const projection &projection)
{
    gemm_job job = job_for(pass, ROLE_RESIDUAL, projection, pass.space.residual);
    job.keeps_sums = true;
    queued_gemm gemm = queue_gemm(pass, job);
    if (lacks_nothing(pass, gemm))
        return {job.out, job.stride, gemm.partials};
    complete(pass, gemm);
    return {job.out, job.stride, 1};
}

template <typename T> static projected_rows<T> rows_of(struct addend sums)
{
    return {static_cast<const T *>(sums.values), sums.stride, sums.partials};
}

/* The grid's x is the row, and each warp has one layer. */
template <typename T>
__global__ void make_inputs(const __grid_constant__ batch batch,
                            const __grid_constant__ layer_inputs job, projected_rows<T> projected,
                            float epsilon, T *inputs_RLW)
{
    let_next_kernel_start();
    const cuda_row &row = batch.rows[blockIdx.x];
    uint64_t all = job.table.columns;
    uint32_t first = (blockIdx.y * INPUT_WARPS + warp_id()) * job.width;
    const T *embedded = static_cast<const T *>(job.table.data) + row.token * all + first;
    await_inputs();
    if (first >= all)
        return;

    /* Dividing the projection by sqrt(hidden) before its norm only makes epsilon count more. */
    float squares = 0;
    for (uint32_t column = 8 * lane_id(); column < job.width; column += 8 * 32)
        squares += sum_of_squares(projected.at(first + column));
    float scale = rsqrtf(lanes_sum<1, 16>(squares) / job.width + epsilon * batch.shape.hidden);
    for (uint32_t column = 8 * lane_id(); column < job.width; column += 8 * 32) {
        octet values = projected.at(first + column);
        multiply_by(values, norm_weights(batch, row.terms, job.norm, column), scale * rsqrtf(2));
        add_scaled(values, unpack<T>(load_if(row.token < job.table.rows, embedded + column)),
                   sqrtf(job.width / 2.0F));
        store_octet(inputs_RLW + blockIdx.x * all + first + column, values);
    }
}

void kernel_layer_inputs(struct device *device, const layer_inputs *inputs)
{
    const struct pass &pass = device->pass;
    struct addend projected = project_residual(pass, inputs->projection);
    uint32_t layers = inputs->table.columns / inputs->width;
    with_dtype(device, [&](auto element) {
        using T = decltype(element);
        launch(device, make_inputs<T>,
               {dim3(pass.sizes.rows, divide_up(layers, INPUT_WARPS)), 32 * INPUT_WARPS},
               pass.batch, *inputs, rows_of<T>(projected), pass.config().norm_epsilon,
               pass.space.layer_inputs);
    });

    /* The projection's input in FP8 has taken the place of the first layer's. */
    if (fp8_output(pass).codes)
        quantize_rows(pass, pass.space.normed, pass.sizes.rows, pass.config().shape.hidden);
}

/* One block for each row. `step_rows` has the rows' places in the whole step, or is NULL. */
template <typename T>
__global__ void gate_inputs(projected_rows<T> gates, glu_epilogue gelu, const uint32_t *step_rows,
                            const T *inputs, uint64_t stride, uint32_t width, T *activated_RW)
{
    let_next_kernel_start();
    inputs += (step_rows ? step_rows[blockIdx.x] : blockIdx.x) * stride;
    await_inputs();
    for (uint32_t column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        octet values = load_octet(inputs + column);
        gelu.apply(values, gates.at(column));
        store_octet(activated_RW + uint64_t(blockIdx.x) * width + column, values);
    }
}

void kernel_input_block(struct device *device, const input_block *block, const block_end *end)
{
    const struct pass &pass = device->pass;
    const step_metadata &metadata = pass.space.metadata;
    struct addend gates = project_residual(pass, block->gate);
    uint32_t width = block->gate.weight.rows;
    bool is_kept = pass.batch.rows == metadata.kept.rows;
    mlp activation = {};
    activation.glu = GLU_GELU_TANH;
    with_dtype(device, [&](auto element) {
        using T = decltype(element);
        launch(device, gate_inputs<T>, {pass.sizes.rows, 32}, rows_of<T>(gates), glu_of(activation),
               is_kept ? metadata.output_rows : nullptr,
               static_cast<const T *>(pass.space.layer_inputs) + block->layer * width,
               pass.config().widest.layer_inputs, width, pass.space.activated);
    });
    project_and_end(pass, block->output, pass.space.activated, *end, true);
}
