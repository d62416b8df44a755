/* norm.cu - the residual sum and RMSNorm. One block for each row. */
#include "kernels/cuda/pages.cuh"

constexpr int NORM_THREADS = 512;

/* A thread keeps its first eight columns in registers, which covers a row of up to 4,096. Those
 * beyond are read again. Room for several planes costs registers, which a step of many rows needs.
 */
template <typename T, int PLANES_AT_ONCE>
__global__
__launch_bounds__(NORM_THREADS) void add_norm(const __grid_constant__ batch batch, const T *product,
                                              uint32_t stride, uint32_t planes, struct norm norm,
                                              float epsilon, T *residual_RH, T *normed_RH)
{
    let_next_kernel_start();
    uint32_t width = batch.shape.hidden, first = 8 * threadIdx.x, step = 8 * blockDim.x;
    uint64_t row = blockIdx.x;
    term_list terms = batch.rows[row].terms;
    T *residual = residual_RH + row * width;
    octet kept = {}, weights = first < width ? norm_weights(batch, terms, norm, first) : octet{};

    await_inputs();
    float squares = 0;
    for (uint32_t column = first; column < width; column += step) {
        octet values = load_octet(residual + column);
        if (planes > 0) {
            add_planes<PLANES_AT_ONCE>(values, product + row * stride + column, 0, planes,
                                       gridDim.x * stride);
            store_octet(residual + column, values);
        }
        squares += sum_of_squares(values);
        if (column == first)
            kept = values;
    }

    __shared__ float of_warp[NORM_THREADS / 32];
    of_warp[warp_id()] = lanes_sum<1, 16>(squares);
    __syncthreads();
    squares = lanes_sum<1, 16>(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0);
    float scale = rsqrtf(squares / width + epsilon);

    for (uint32_t column = first; column < width; column += step) {
        if (column != first) {
            kept = load_octet(residual + column);
            weights = norm_weights(batch, terms, norm, column);
        }
        multiply_by(kept, weights, scale);
        store_octet(normed_RH + row * width + column, kept);
    }
}

void add_and_norm(struct device *device, struct addend addend, struct norm norm)
{
    uint32_t rows = device->sizes.rows;
    launch_shape shape = {rows, std::min<uint32_t>(round_up(device->config.shape.hidden / 8, 32), NORM_THREADS)};
    if (device->group && addend.planes > 0) {
        sum_ranks(device, addend.values, uint64_t(rows) * addend.stride);
        shape.overlaps = false;
    }
    with_dtype(device, [&](auto element) {
        using T = decltype(element);
        launch(device, addend.planes > 1 ? add_norm<T, 6> : add_norm<T, 1>, shape, device->batch,
               addend.values, addend.stride, addend.planes, norm, device->config.norm_epsilon,
               device->space.residual, device->space.normed);
    });
}
