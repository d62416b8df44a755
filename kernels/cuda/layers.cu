/* layers.cu - a layer's projections: each is a GEMM and, unless that is fused, an epilogue kernel.
 */
#include "kernels/cuda/lora/expand.cuh"

static gemm_job job_for(const struct pass &pass, gemm_role role, const projection &projection,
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

static stacking gate_and_up(const struct pass &pass)
{
    return {pass.config().shape.intermediate, pass.config().shape.intermediate};
}

/* One projection of all experts, each on its own slots. */
static queued_gemm queue_experts(const struct pass &pass, const mlp *experts,
                                 projection mlp::*which, const void *x, stacking widths = {})
{
    const model_shape &shape = pass.config().shape;
    gemm_job job = job_for(pass, ROLE_EXPERTS, experts[0].*which, x, widths);
    job.rows = routed_slots(pass);
    job.bands *= shape.active_experts;
    job.blocks = routed_blocks(pass);
    job.expert_bytes = static_cast<char *>((experts[shape.experts > 1].*which).weight.data) -
                       static_cast<char *>(job.weight->data);
    return queue_gemm(pass, job);
}

/* Whether the partial sums are all there is to the projection. */
static bool lacks_nothing(const struct pass &pass, const queued_gemm &gemm)
{
    return gemm.fused || (pass.sizes.row_bands == 0 && !pass.sizes.features && !gemm.job.bias);
}

/* Leaves the whole projection in one partial sum. */
static void complete(const struct pass &pass, const queued_gemm &gemm)
{
    if (!lacks_nothing(pass, gemm) || gemm.partials > 1)
        sum_epilogue_by_block(pass, gemm, nullptr);
}

void kernel_qkv(struct device *device, const struct attention *attention)
{
    const struct pass &pass = device->pass;
    const model_shape &shape = pass.config().shape;
    gemm_job job = job_for(pass, ROLE_QKV, attention->qkv, pass.space.normed,
                           {shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim});
    job.qkv = {attention->layer,           attention->q_norm,    attention->k_norm,
               pass.config().norm_epsilon, pass.space.rotations, pass.space.queries};
    queued_gemm gemm = queue_gemm(pass, job);
    if (!gemm.fused)
        (pass.sizes.rowwise ? qkv_epilogue_by_row : qkv_epilogue_by_block)(pass, gemm);
}

void kernel_glu(struct device *device, const struct mlp *mlp)
{
    const struct pass &pass = device->pass;
    queued_gemm gemm = queue_gemm(
        pass, job_for(pass, ROLE_GATE_UP, mlp->gate_up, pass.space.normed, gate_and_up(pass)));
    if (!gemm.fused)
        (pass.sizes.rowwise ? swiglu_epilogue_by_row : swiglu_epilogue_by_block)(pass, gemm);
}

void kernel_residual(struct device *device, enum activation input, const projection *projection,
                     const block_end *end)
{
    const struct pass &pass = device->pass;
    queued_gemm gemm =
        queue_gemm(pass, job_for(pass, ROLE_RESIDUAL, *projection, address_of(pass, input)));
    struct addend addend = {pass.space.gemm_output, gemm.job.stride, gemm.partials};
    if (device->group) {
        complete(pass, gemm);
        addend.partials = 1;
    } else if (!lacks_nothing(pass, gemm) && pass.sizes.rowwise) {
        return add_and_norm_by_row(pass, gemm, end->next_norm);
    } else if (!lacks_nothing(pass, gemm)) {
        sum_epilogue_by_block(pass, gemm, pass.space.residual);
        addend = {};
    }
    add_and_norm(pass, addend, end->next_norm);
}

void kernel_mixture(struct device *device, const mixture *mixture, const block_end *end)
{
    const struct pass &pass = device->pass;
    const cuda_workspace &space = pass.space;
    queued_gemm router =
        queue_gemm(pass, job_for(pass, ROLE_ROUTER, mixture->router, space.normed));
    if (!lacks_nothing(pass, router))
        f32_epilogue(pass, router);
    route_rows(pass);
    swiglu_epilogue_by_block(pass, queue_experts(pass, mixture->experts, &mlp::gate_up,
                                                 space.routed, gate_and_up(pass)));
    complete(pass, queue_experts(pass, mixture->experts, &mlp::down, space.activated));
    mix_slots(pass, space.routed);
    add_and_norm(pass, {space.routed, pass.config().shape.hidden, 1}, end->next_norm);
}

/* lorad refuses such a model before it starts a worker. */
void kernel_delta_net(struct device *, const delta_net *)
{
    report_failure("there is no Gated DeltaNet kernel for a GPU");
}

void kernel_layer_inputs(struct device *, const layer_inputs *)
{
    report_failure("there are no kernels for per-layer inputs on a GPU");
}

void kernel_input_block(struct device *device, const input_block *, const block_end *)
{
    kernel_layer_inputs(device, nullptr);
}
