/* fp8.cu - quantizing a GEMM's input where no norm has done it. One block for each row. */
#include "kernels/cuda/epilogue/fp8.cuh"

constexpr uint32_t MOST_THREADS = 512;
constexpr uint32_t KEPT = 4; /* octets in a thread's registers; those beyond are read again */

/* The whole block calls it, once. */
DEVICE_INLINE float block_max(float size)
{
    __shared__ float of_warp[32];
    size = lanes_max<1, 16>(size);
    if (lane_id() == 0)
        of_warp[warp_id()] = size;
    __syncthreads();
    return lanes_max<1, 16>(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0);
}

template <typename T>
__global__ __launch_bounds__(MOST_THREADS) void quantize(const T *x_RK, uint32_t width,
                                                         fp8_rows out)
{
    let_next_kernel_start();
    const T *x = x_RK + uint64_t(blockIdx.x) * width;
    uint32_t first = 8 * threadIdx.x, step = 8 * blockDim.x;
    await_inputs();

    uint4 kept[KEPT];
    float largest = 0;
#pragma unroll
    for (uint32_t i = 0; i < KEPT; i++)
        kept[i] = load_if(first + i * step < width, x + first + i * step);
    for (uint32_t column = first + KEPT * step; column < width; column += step)
        largest = largest_size(load_octet(x + column), largest);
#pragma unroll
    for (uint32_t i = 0; i < KEPT; i++)
        largest = largest_size(unpack<T>(kept[i]), largest);

    fp8_row_writer writer(out, blockIdx.x, width, block_max(largest));
#pragma unroll
    for (uint32_t i = 0; i < KEPT; i++)
        if (first + i * step < width)
            writer.store(first + i * step, unpack<T>(kept[i]));
    for (uint32_t column = first + KEPT * step; column < width; column += step)
        writer.store(column, load_octet(x + column));
}

void quantize_rows(const struct pass &pass, const void *x, uint32_t rows, uint32_t width)
{
    uint32_t threads = std::min<uint32_t>(round_up(divide_up(width, 8 * KEPT), 32), MOST_THREADS);
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, quantize<decltype(element)>, {rows, threads}, x, width, pass.space.fp8);
    });
}
