/* job.cuh - the GEMM for a projection of the step's rows, and what it leaves undone. */
#pragma once

#include "kernels/cuda/lora/expand.cuh"

inline gemm_job job_for(const struct pass &pass, gemm_role role, const projection &projection,
                        const void *x, stacking widths = {})
{
    uint32_t outputs = projection.weight.rows;
    widths.first_width = widths.other_width ? widths.first_width : outputs;
    return {role,
            &projection.weight,
            projection.bias,
            projection.module,
            widths.other_width ? 1 + (outputs - widths.first_width) / widths.other_width : 1,
            widths,
            pass.sizes.row_bands,
            pass.sizes.row_blocks,
            x,
            pass.sizes.rows,
            pass.space.gemm_output,
            output_stride(outputs)};
}

/* Whether the partial sums are all there is to the projection. */
inline bool lacks_nothing(const struct pass &pass, const queued_gemm &gemm)
{
    return gemm.fused || (pass.sizes.row_bands == 0 && !pass.sizes.features && !gemm.job.bias);
}

/* Leaves the whole projection in one partial sum. */
inline void complete(const struct pass &pass, const queued_gemm &gemm)
{
    if (!lacks_nothing(pass, gemm) || gemm.partials > 1)
        sum_epilogue_by_block(pass, gemm, nullptr);
}
