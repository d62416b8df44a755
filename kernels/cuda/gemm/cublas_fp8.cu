/* cublas_fp8.cu - a GEMM in FP8 on cards that lack Hopper's instructions, as Ada and Blackwell do.
 *
 * There cuBLAS takes no scale for each row. So it multiplies the bare codes, and a pass over its
 * sums applies the scales of x and of W.
 */
#include "kernels/cuda/gemm/chunk.cuh"

constexpr uint32_t FP8_PASS_THREADS = 256;

/* Copies the codes, row-major. A block takes 32 outputs. */
__global__
__launch_bounds__(FP8_PASS_THREADS) void copy_codes(const __grid_constant__ chunked_matrix weight,
                                                    uint8_t *codes_NK)
{
    extern __shared__ nf4_table no_table[];
    uint32_t first_output = blockIdx.x * MATRIX_ROW_GROUP;
    chunk_reader<__half, QUANT_FP8> reader(weight, *no_table, 0, first_output, evict_first());
    for (uint32_t index = warp_id(); index < weight.chunks; index += blockDim.x / 32) {
        auto loaded = reader.load(index, true);
        uint32_t column = index * CHUNK_COLUMNS + reader.column_of(0);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint64_t output = first_output + 4 * quad_id() + i;
            if (column < weight.columns)
                *reinterpret_cast<uint4 *>(codes_NK + output * weight.columns + column) =
                    loaded.pieces[i];
        }
    }
}

/* Turns the sums, in place, from f16 into T. The grid's x is the row. */
template <typename T>
__global__
__launch_bounds__(FP8_PASS_THREADS) void apply_scales(const __grid_constant__ chunked_matrix weight,
                                                      const float *row_scales, T *sums_RN,
                                                      uint32_t stride)
{
    uint32_t output = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
    if (output >= weight.outputs)
        return;
    const auto *pairs = reinterpret_cast<const uint4 *>(weight.data + weight.scales) + output / 4;
    uint4 factors[] = {pairs[0], pairs[1]};
    T *own = sums_RN + uint64_t(blockIdx.x) * stride + output;
    octet sums = load_octet(reinterpret_cast<const __half *>(own));
    float row_scale = row_scales[blockIdx.x] * fp8_sum_divisor(weight.columns);
#pragma unroll
    for (int i = 0; i < 8; i++)
        sums.at[i] *= row_scale * fp8_factor<T>(word_of(factors[i / 4], i % 4));
    store_octet(own, sums);
}

void cublas_fp8_gemm(const struct pass &pass, gemm_job job)
{
    chunked_matrix view = chunked(pass, *job.weight, 0);
    launch_shape shape = {view.outputs / MATRIX_ROW_GROUP, FP8_PASS_THREADS};
    shape.overlaps = false;
    launch(pass.device, copy_codes, shape, view, static_cast<uint8_t *>(pass.space.dequantized));

    matrix codes = *job.weight;
    codes.data = pass.space.dequantized;
    job.weight = &codes;
    job.x = pass.space.fp8.codes;
    cublas_gemm(pass, job);

    shape.grid = dim3(job.rows, divide_up(view.outputs, 8 * FP8_PASS_THREADS));
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, apply_scales<decltype(element)>, shape, view, pass.space.fp8.scales,
               job.out, job.stride);
    });
}
