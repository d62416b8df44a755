/* gemm.cu - queues W x and A x with the kernels that choice.h names. */
#include "kernels/cuda/gemm/gemm.cuh"

static void shrink_apart(const struct pass &pass, const gemm_job &job, gemm_choice choice)
{
    const struct device *device = pass.device;
    if (choice.kernel == GEMM_FUSED)
        return pass.sizes.side_shrink ? void() : shrink_segments(pass, job);
    if (choice.shrink == SHRINK_BEFORE)
        return shrink_blocks(pass, job, device->stream);
    CHECK(cudaEventRecord(device->forked, device->stream));
    CHECK(cudaStreamWaitEvent(device->branch, device->forked));
    shrink_blocks(pass, job, device->branch);
    CHECK(cudaEventRecord(device->joined, device->branch));
}

/* Returns the number of partial sums. */
static uint32_t multiply(const struct pass &pass, gemm_job job, gemm_choice choice)
{
    const void *x = ordered_input(pass, job);
    if (choice.in_fp8 && job.x != pass.space.normed)
        quantize_rows(pass, x, job.rows, job.weight->columns);

    switch (choice.kernel) {
    case GEMM_MMA:
        return mma_gemm(pass, job, x, choice.shrink == SHRINK_INSIDE);
    case GEMM_STREAM_K:
        return stream_k_gemm(pass, job);
    case GEMM_SPLIT_K:
        split_k_gemm(pass, job, x, choice);
        break;
    case GEMM_FUSED:
        fused_gemm(pass, job, x, choice);
        break;
    case GEMM_CUBLAS:
        if (choice.in_fp8) {
            cublas_fp8_gemm(pass, job);
            break;
        }
        matrix plain =
            job.weight->quant.kind == QUANT_NONE ? *job.weight : dequantized(pass, *job.weight);
        job.weight = &plain;
        job.x = x;
        cublas_gemm(pass, job);
    }
    return choice.adds_residual ? 0 : choice.splits;
}

queued_gemm queue_gemm(const struct pass &pass, const gemm_job &job)
{
    gemm_problem problem = problem_of(pass, job);
    gemm_choice choice = choose_gemm(&problem, pass.card());
    bool shrinks_apart = job.bands > 0 && choice.shrink != SHRINK_INSIDE;
    if (shrinks_apart)
        shrink_apart(pass, job, choice);
    uint32_t partials = multiply(pass, job, choice);
    if (shrinks_apart && choice.shrink == SHRINK_BESIDE)
        CHECK(cudaStreamWaitEvent(pass.device->stream, pass.device->joined));
    return {job, partials, choice.kernel == GEMM_FUSED};
}
