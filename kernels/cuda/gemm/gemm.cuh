/* gemm.cuh - a projection's GEMM: what it is asked to do, and the kernels that can do it. */
#pragma once

#include "kernels/cuda/epilogue/epilogue.cuh"

/* Where `stacked` is above MAX_STACKED: the first of the modules beyond those, and their `low`. */
struct further_stack {
    uint32_t module;
    void *low;
};

/* out = W x, and space.low = A x for `stacked` consecutive modules. For experts there is no A x,
 * the rows are slots, and the weight is the first expert's. */
struct gemm_job {
    enum gemm_role role;
    const matrix *weight;
    const float *bias;
    uint32_t module;
    uint32_t stacked;
    stacking widths;
    uint32_t bands; /* these two to launch for */
    uint32_t blocks;
    const void *x;
    uint32_t rows;
    void *out;
    uint32_t stride;            /* between the rows of `out` */
    uint64_t expert_bytes = 0;  /* from one expert's weight to the next */
    further_stack further = {}; /* not for a fused GEMM */
    qkv_epilogue qkv = {};
    glu_epilogue glu = {};
    bool keeps_sums = false; /* even a fused GEMM leaves them in `out`; not for gate and up */
    bool in_one_sum = false; /* a fused GEMM may not leave several partial sums, as on a shard */

    /* For experts in the fused GEMM, whose roles are a dense MLP's. */
    bool grouped = false;
    int64_t bias_stride = 0; /* from one expert's bias to the next */

    bool x_by_row = false; /* for experts in mma.cu: a slot has its row of `x` */

    bool is_routed() const
    {
        return role == ROLE_EXPERTS || grouped;
    }

    bool is_f32() const
    {
        return role == ROLE_HEAD || role == ROLE_ROUTER;
    }

    output_vectors vectors() const
    {
        return {bias, uint32_t(role == ROLE_HEAD ? FEATURE_HEAD : FEATURE_VECTORS)};
    }
};

inline gemm_problem problem_of(const struct pass &pass, const gemm_job &job)
{
    return {job.role,
            job.rows,
            pass.sizes.block_rows,
            job.bands,
            job.weight->rows,
            job.weight->columns,
            job.widths.first_width,
            job.widths.other_width,
            job.weight->quant,
            pass.config().fp8_activations,
            pass.config().weight_dtype == DTYPE_F16,
            pass.device->group != nullptr || job.in_one_sum,
            job.keeps_sums};
}

/* The result is the sum of `partials` partial sums, which follow each other in `out`. In f32 there
 * is one. A fused GEMM has added B t, gains and biases. For q, k and v, and for gate and up, it has
 * also run the epilogue, and leaves nothing in `out`. With no partial sum, it has added the result
 * to the residual. */
struct queued_gemm {
    gemm_job job;
    uint32_t partials;
    bool fused;
};

/* gemm.cu: queues the kernels that choose_gemm names. */
queued_gemm queue_gemm(const struct pass &pass, const gemm_job &job);

/* The kernels. `x` is job.x in the order of the weight's columns. Those that don't take their
 * splits from the choice return the number of partial sums. */
void cublas_gemm(const struct pass &pass, const gemm_job &job);
void cublas_fp8_gemm(const struct pass &pass, gemm_job job);
uint32_t mma_gemm(const struct pass &pass, const gemm_job &job, const void *x, bool shrinks);
uint32_t stream_k_gemm(const struct pass &pass, const gemm_job &job);
void split_k_gemm(const struct pass &pass, const gemm_job &job, const void *x, gemm_choice choice);
void fused_gemm(const struct pass &pass, const gemm_job &job, const void *x, gemm_choice choice);

/* cublas_gemm takes a plain weight, or else FP8 codes for it and for x, row-major. It then leaves
 * its sums in f16 and divided by this, which keeps the largest, 448^2 for each column, finite. */
SHARED_INLINE float fp8_sum_divisor(uint32_t columns)
{
    return 4.0F * columns;
}

/* grouped.cu: where takes_grouped says so, runs the experts on the slots of space.routing. `x` has
 * the step's rows, and each slot's result goes to space.gemm_output. */
bool takes_grouped(const struct pass &pass, const mlp *experts);
void grouped_experts(const struct pass &pass, const mlp *experts, const void *x);

/* quantized.cu: x as the job's weight reads it, and a quantized matrix as a plain one. */
const void *ordered_input(const struct pass &pass, const gemm_job &job);
matrix dequantized(const struct pass &pass, const matrix &weight);

/* shrink.cu: A x in a kernel of its own, for the row blocks or, before a fused GEMM, the segments.
 */
void shrink_blocks(const struct pass &pass, const gemm_job &job, cudaStream_t stream);
void shrink_segments(const struct pass &pass, const gemm_job &job);

/* shrink_slots.cu: the same for experts, in pieces of up to LONG_PIECE_ROWS slots. With an
 * `x_by_row`, it first gathers job.x from that, for the slots that have adapters. */
void shrink_slots(const struct pass &pass, const gemm_job &job, const void *x_by_row);
