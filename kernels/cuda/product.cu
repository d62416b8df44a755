/* product.cu - W x and A x, the fastest way for their size.
 *
 * For few rows on Hopper that is stream.cu, and for experts and most steps on quantized weights it is
 * chunked_product.cu. Otherwise cuBLASLt does W x, and A x runs on a branch beside it, with one
 * block for each band of each projection, so that the cost follows the ranks that are in the step.
 * The branch has the higher priority: its few blocks get in first.
 */
#include "kernels/cuda/tune.cuh"
#include "kernels/cuda/shrink.cuh"

template <typename T, int GROUPS>
__global__
    __launch_bounds__(32 *
                      SHRINK_WARPS) void shrink(const __grid_constant__ shrink_arguments<T> work)
{
    shrink_items<T, GROUPS>(work, gridDim.x);
}

static void fork_shrink(struct device *device, const product_job &job)
{
    launch_shape shape = {job.bands * job.stacked, 32 * SHRINK_WARPS};
    shape.stream = device->branch;
    shape.overlaps = false;
    CHECK(cudaEventRecord(device->forked, device->stream));
    CHECK(cudaStreamWaitEvent(device->branch, device->forked));
    with_row_groups(device, [&](auto element, auto groups) {
        using T = decltype(element);
        launch(device, shrink<T, groups()>, shape, shrink_arguments_for<T>(device, job));
    });
    CHECK(cudaEventRecord(device->joined, device->branch));
}

/* Beyond this, cuBLAS gains more than expanding a quantized matrix for it costs. */
constexpr uint32_t MOST_CHUNKED_ROWS = 256;

uint32_t multiply(struct device *device, const product_job &job)
{
    bool coded = job.weight->coding.kind != CODES_NONE, short_blocks = device->sizes.block_rows == 8;
    bool chunked = job.routed || (coded && job.rows <= tune("CHUNKED", MOST_CHUNKED_ROWS));
    if (chunked && short_blocks)
        return chunked_multiply(device, job, ordered_input(device, job), true);
    if (!coded && short_blocks && device->is_hopper && job.rows <= STREAMED_ROWS &&
        job.bands <= streamable_bands(device))
        return stream_multiply(device, job);

    if (job.bands > 0)
        fork_shrink(device, job);
    product_job base = job;
    base.x = ordered_input(device, job);
    if (chunked) {
        chunked_multiply(device, job, base.x, false);
    } else {
        matrix plain = coded ? expanded(device, *job.weight) : *job.weight;
        base.weight = &plain;
        blas_multiply(device, base);
    }
    if (job.bands > 0)
        CHECK(cudaStreamWaitEvent(device->stream, device->joined));
    return 1;
}
