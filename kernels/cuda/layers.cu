/* layers.cu - a layer's projections: each is a GEMM and, unless that is fused, an epilogue kernel.
 */
#include "kernels/cuda/gemm/job.cuh"

static stacking gate_and_up(const struct pass &pass)
{
    return {pass.config().shape.intermediate, pass.config().shape.intermediate};
}

void kernel_qkv(struct device *device, const struct attention *attention)
{
    const struct pass &pass = device->pass;
    const model_shape &shape = pass.config().shape;
    gemm_job job = job_for(pass, ROLE_QKV, attention->qkv, pass.space.normed,
                           {shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim});
    job.qkv = {kv_of_layer(pass.config(), attention->layer),
               attention->q_norm,
               attention->k_norm,
               pass.config().norm_epsilon,
               pass.space.rotations,
               pass.space.queries};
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
