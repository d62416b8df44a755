/* gather.cu - some rows of an activation, side by side: those of the outputs, or of the experts. */
#include "kernels/cuda/runtime/device.cuh"
#include "kernels/cuda/runtime/warp.cuh"

__global__ void gather(const uint32_t *rows, const uint4 *from, uint64_t octets, uint4 *gathered)
{
    let_next_kernel_start();
    const uint4 *row = from + rows[blockIdx.x] * octets;
    await_inputs();
    for (uint32_t i = threadIdx.x; i < octets; i += blockDim.x)
        gathered[blockIdx.x * octets + i] = row[i];
}

void gather_rows(const struct pass &pass, const uint32_t *rows, uint32_t count, const void *from,
                 uint32_t width, void *to, bool overlaps)
{
    launch_shape shape = {count, 512};
    shape.overlaps = overlaps;
    launch(pass.device, gather, shape, rows, static_cast<const uint4 *>(from), width / 8, to);
}

void gather_rows(const struct pass &pass, const uint32_t *rows, uint32_t count,
                 enum activation from, void *to, bool overlaps)
{
    uint32_t width =
        from == ACTIVATION_ATTENDED ? pass.attended_width : activation_width(&pass.config(), from);
    gather_rows(pass, rows, count, address_of(pass, from), width, to, overlaps);
}

/* Gathers the outputs' rows, and returns a pass over those alone. */
static struct pass kept_pass(const struct pass &whole)
{
    const step_metadata &metadata = whole.space.metadata;
    struct pass kept = whole;
    kept.sizes = whole.device->kept_sizes;
    kept.space.residual = whole.space.gathered;
    kept.space.attended = whole.space.queries;
    kept.space.metadata.all = metadata.kept;
    kept.batch.header = metadata.kept.header;
    kept.batch.rows = metadata.kept.rows;
    gather_rows(whole, metadata.output_rows, whole.sizes.outputs, ACTIVATION_RESIDUAL,
                kept.space.residual, true);
    gather_rows(whole, metadata.output_rows, whole.sizes.outputs, whole.space.attended,
                whole.attended_width, kept.space.attended, true);
    return kept;
}

bool kernel_keep_outputs(struct device *device)
{
    uint32_t outputs = device->pass.sizes.outputs;
    if (outputs > 0 && outputs < device->pass.sizes.rows)
        device->pass = kept_pass(device->pass);
    return outputs > 0;
}
