/* mixture.cu - a mixture of experts, from its router to the end of its block. */
#include "kernels/cuda/gemm/job.cuh"

/* One projection of all experts, each on its own slots. */
static queued_gemm queue_experts(const struct pass &pass, const mlp *experts,
                                 projection mlp::*which, const void *x, stacking widths = {})
{
    const model_shape &shape = pass.config().shape;
    gemm_job job = job_for(pass, ROLE_EXPERTS, experts[0].*which, x, widths);
    job.glu = glu_of(*experts);
    job.rows = routed_slots(pass);
    job.bands *= shape.active_experts;
    job.blocks = routed_blocks(pass);
    job.expert_bytes = static_cast<char *>((experts[shape.experts > 1].*which).weight.data) -
                       static_cast<char *>(job.weight->data);
    return queue_gemm(pass, job);
}

void kernel_mixture(struct device *device, const mixture *mixture, const block_end *end)
{
    const struct pass &pass = device->pass;
    const cuda_workspace &space = pass.space;
    uint32_t width = pass.config().shape.intermediate;
    queued_gemm router =
        queue_gemm(pass, job_for(pass, ROLE_ROUTER, mixture->router, space.normed));
    if (!lacks_nothing(pass, router))
        f32_epilogue(pass, router);
    route_rows(pass);
    glu_epilogue_by_block(
        pass, queue_experts(pass, mixture->experts, &mlp::gate_up, space.routed, {width, width}));
    complete(pass, queue_experts(pass, mixture->experts, &mlp::down, space.activated));
    mix_slots(pass, space.routed);
    end_block(pass, {space.routed, pass.config().shape.hidden, 1}, *end);
}
