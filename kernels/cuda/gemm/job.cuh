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

/* The same for an MLP's gate and up, with its GLU. */
inline gemm_job gate_up_job(const struct pass &pass, gemm_role role, const mlp &mlp, const void *x)
{
    uint32_t width = mlp.gate_up.weight.rows / 2;
    gemm_job job = job_for(pass, role, mlp.gate_up, x, {width, width});
    job.glu = glu_of(mlp);
    return job;
}

/* Whether the partial sums are all there is to the projection. */
inline bool lacks_nothing(const struct pass &pass, const queued_gemm &gemm)
{
    return gemm.fused || (pass.sizes.row_bands == 0 && !pass.sizes.features && !gemm.job.bias);
}

/* Leaves the whole projection in one partial sum. */
inline void complete(const struct pass &pass, const queued_gemm &gemm)
{
    if (gemm.fused && gemm.partials > 1) /* the epilogue kernel would add B t again */
        report_failure("a fused GEMM that is completed has to be in one sum");
    if (!lacks_nothing(pass, gemm) || gemm.partials > 1)
        sum_epilogue_by_block(pass, gemm, nullptr);
}

/* norm.cu: ends a block with the sum of y's partial sums. end_block also sums over the shards, and
 * then takes at most one partial sum. end_whole_block is for a y that every shard has all of. */
void end_block(const struct pass &pass, struct addend y, const block_end &end);
void end_whole_block(const struct pass &pass, struct addend y, const block_end &end);

/* layers.cu: ends a block with y = projection(x), which is `whole` or else summed over the shards.
 */
void project_and_end(const struct pass &pass, const projection &projection, const void *x,
                     const block_end &end, bool whole = false);
