/* layers.cu - a layer's projections: each is a GEMM and, unless that is fused, an epilogue kernel.
 */
#include "kernels/cuda/gemm/job.cuh"

void kernel_qkv(struct device *device, const struct attention *attention)
{
    const struct pass &pass = device->pass;
    const attention_params &params = attention->params;
    uint32_t width = device->pass.attended_width = params.heads * params.head_dim;
    gemm_job job = job_for(
        pass, ROLE_QKV, attention->qkv, pass.space.normed,
        {params.gated ? 2 * width : width, params.borrows ? 0 : params.kv_heads * params.head_dim});
    job.qkv = qkv_epilogue_for(pass, *attention);
    job.keeps_sums = !job.qkv.is_plain();
    queued_gemm gemm = queue_gemm(pass, job);
    if (gemm.fused && !job.keeps_sums)
        return;
    if (!gemm.fused && pass.sizes.rowwise)
        return (lacks_nothing(pass, gemm) ? qkv_epilogue_of_sums : qkv_epilogue_by_row)(pass, gemm);
    if (!job.keeps_sums)
        return qkv_epilogue_by_block(pass, gemm);
    if (!lacks_nothing(pass, gemm)) {
        complete(pass, gemm);
        gemm.partials = 1;
    }
    qkv_epilogue_of_sums(pass, gemm);
}

void kernel_glu(struct device *device, const struct mlp *mlp)
{
    const struct pass &pass = device->pass;
    queued_gemm gemm = queue_gemm(pass, gate_up_job(pass, ROLE_GATE_UP, *mlp, pass.space.normed));
    if (!gemm.fused)
        (pass.sizes.rowwise ? glu_epilogue_by_row : glu_epilogue_by_block)(pass, gemm);
}

void project_and_end(const struct pass &pass, const projection &projection, const void *x,
                     const block_end &end, bool whole)
{
    gemm_job job = job_for(pass, ROLE_RESIDUAL, projection, x);
    job.keeps_sums = end.output_norm.weight || end.factor != 1 || end.scale;
    queued_gemm gemm = queue_gemm(pass, job);
    struct addend y = {job.out, job.stride, gemm.partials};
    if (pass.device->group && !whole) {
        complete(pass, gemm);
        return end_block(pass, {job.out, job.stride, 1}, end);
    }
    if (!lacks_nothing(pass, gemm)) {
        if (pass.sizes.rowwise)
            return end_block_by_row(pass, gemm, end);
        sum_epilogue_by_block(pass, gemm, job.keeps_sums ? nullptr : pass.space.residual);
        y.partials = job.keeps_sums;
    }
    end_whole_block(pass, y, end);
}

void kernel_residual(struct device *device, enum activation input, const projection *projection,
                     const block_end *end)
{
    project_and_end(device->pass, *projection, address_of(device->pass, input), *end);
}
