/* norm.cu - ending a block of the model from a GEMM's partial sums. One block for each row. */
#include "kernels/cuda/epilogue/norm.cuh"
#include "kernels/cuda/gemm/job.cuh"

/* It loads AT_ONCE partial sums at a time, or has none to add. With two, the bound keeps it to 64
 * registers, so that a multiprocessor holds two rows of 4,096. */
template <typename T, int KEPT, int AT_ONCE>
__global__ __launch_bounds__(AT_ONCE == 2 ? 1024 : KEPT_OCTETS / KEPT) void add_norm(
    const __grid_constant__ batch batch, const __grid_constant__ end_arguments<T> work,
    const T *gemm_output, uint32_t stride, uint32_t partials)
{
    let_next_kernel_start();
    const T *sums = gemm_output + uint64_t(blockIdx.x) * stride;
    end_row<KEPT>(batch, work, blockIdx.x, AT_ONCE > 0 && partials > 0, [&](uint32_t column) {
        octet y = {};
        if constexpr (KEPT > 1) {
            if (column == 0 && blockDim.x < batch.shape.hidden / 8)
                prefetch(sums + 8 * blockDim.x, (batch.shape.hidden - 8 * blockDim.x) * sizeof(T));
            y = load_octet(sums + column);
        }
        add_partials<AT_ONCE ? AT_ONCE : 1>(y, sums + column, KEPT > 1, partials,
                                            gridDim.x * stride);
        return y;
    });
}

static void launch_end(const struct pass &pass, struct addend y, const block_end &end,
                       bool overlaps)
{
    launch_shape shape = end_shape(pass);
    shape.overlaps = overlaps;
    with_dtype(pass.device, [&](auto element) {
        using T = decltype(element);
        launch(pass.device,
               pass.sizes.rows <= pass.card().multiprocessors ? add_norm<T, 1, 6>
               : kept_octets_for(pass.sizes.rows) == 1        ? add_norm<T, 1, 2>
               : y.partials                                   ? add_norm<T, 4, 1>
                                                              : add_norm<T, 4, 0>,
               shape, pass.batch, end_arguments_for<T>(pass, end), y.values, y.stride, y.partials);
    });
}

void end_whole_block(const struct pass &pass, struct addend y, const block_end &end)
{
    launch_end(pass, y, end, true);
}

void end_block(const struct pass &pass, struct addend y, const block_end &end)
{
    bool sums = pass.device->group && y.partials > 0;
    if (sums)
        sum_shards(pass, y.values, uint64_t(pass.sizes.rows) * y.stride);
    launch_end(pass, y, end, !sums);
}

void add_and_norm(const struct pass &pass, struct addend addend, struct norm norm)
{
    end_block(pass, addend, {{}, 1, norm, nullptr});
}
