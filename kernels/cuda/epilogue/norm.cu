/* norm.cu - the residual sum and RMSNorm. One block for each row. */
#include "kernels/cuda/epilogue/fp8.cuh"
#include "kernels/cuda/runtime/pages.cuh"

constexpr int NORM_THREADS = 512;

/* A thread keeps its first KEPT octets in registers, which covers a row of up to 4,096. Those
 * beyond are read again. A small step has one for each thread, and room for several partial sums. A
 * large one has several, so that more rows are on their way at once. */
template <typename T, int KEPT>
__global__ __launch_bounds__(NORM_THREADS /
                             KEPT) void add_norm(const __grid_constant__ batch batch,
                                                 const T *gemm_output, uint32_t stride,
                                                 uint32_t partials, struct norm norm, float epsilon,
                                                 T *residual_RH, T *normed_RH, fp8_rows fp8)
{
    let_next_kernel_start();
    uint32_t width = batch.shape.hidden, first = 8 * threadIdx.x, step = 8 * blockDim.x;
    uint64_t row = blockIdx.x;
    term_list terms = batch.rows[row].terms;
    T *residual = residual_RH + row * width;
    octet weights = KEPT == 1 && first < width ? norm_weights(batch, terms, norm, first) : octet{};

    auto weighted = [&](uint32_t column, octet values) {
        multiply_by(values, KEPT == 1 && column == first
                                ? weights
                                : norm_weights(batch, terms, norm, column));
        return values;
    };
    float squares = 0, largest = 0;
    auto add = [&](uint32_t column, octet values) {
        if (partials > 0) {
            add_partials<KEPT == 1 ? 6 : 1>(values, gemm_output + row * stride + column, 0,
                                            partials, gridDim.x * stride);
            store_octet(residual + column, values);
        }
        squares += sum_of_squares(values);
        values = weighted(column, values);
        largest = largest_size(values, largest);
        return values;
    };
    await_inputs();
    uint4 before[KEPT];
    octet kept[KEPT];
#pragma unroll
    for (uint32_t i = 0, column = first; i < KEPT; i++, column += step) {
        before[i] = load_if(column < width, residual + column);
        if (i > 0 && partials > 0 && column < width)
            prefetch_line(gemm_output + row * stride + column);
    }
#pragma unroll
    for (uint32_t i = 0, column = first; i < KEPT; i++, column += step)
        kept[i] = column < width ? add(column, unpack<T>(before[i])) : octet{};

    /* What is read again has been rounded, so the largest is taken from that. */
    for (uint32_t column = first + KEPT * step; column < width; column += step) {
        float before_rounding = largest;
        add(column, load_octet(residual + column));
        largest = largest_size(weighted(column, load_octet(residual + column)), before_rounding);
    }

    __shared__ float2 of_warp[NORM_THREADS / 32];
    float2 both = {lanes_sum<1, 16>(squares), lanes_max<1, 16>(largest)};
    if (lane_id() == 0)
        of_warp[warp_id()] = both;
    __syncthreads();
    both = lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : float2{};
    normed_writer<T> writer(normed_RH, fp8, row, width,
                            rsqrtf(lanes_sum<1, 16>(both.x) / width + epsilon),
                            lanes_max<1, 16>(both.y));
#pragma unroll
    for (uint32_t i = 0, column = first; i < KEPT; i++, column += step)
        if (column < width)
            writer.store(column, kept[i]);
    for (uint32_t column = first + KEPT * step; column < width; column += step)
        writer.store(column, weighted(column, load_octet(residual + column)));
}

void add_and_norm(const struct pass &pass, struct addend addend, struct norm norm)
{
    uint32_t rows = pass.sizes.rows, kept = rows > LARGEST_GRAPH_ROWS ? 4 : 1;
    uint32_t octets = std::min<uint32_t>(pass.config().shape.hidden / 8, NORM_THREADS);
    launch_shape shape = {rows, uint32_t(round_up(divide_up(octets, kept), 32))};
    if (pass.device->group && addend.partials > 0) {
        sum_shards(pass, addend.values, uint64_t(rows) * addend.stride);
        shape.overlaps = false;
    }
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch(pass.device, kept == 1 ? add_norm<T, 1> : add_norm<T, 4>, shape, pass.batch,
               addend.values, addend.stride, addend.partials, norm, pass.config().norm_epsilon,
               pass.space.residual, pass.space.normed, fp8_output(pass));
    });
}
