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

void gather_rows(struct device *device, const uint32_t *rows, uint32_t count, enum activation from,
                 void *to, bool overlaps)
{
    launch_shape shape = {count, 512};
    shape.overlaps = overlaps;
    launch(device, gather, shape, rows, static_cast<const uint4 *>(address_of(device, from)),
           activation_width(&device->config, from) / 8, to);
}

/* step.cu puts back what this changes, when the forward pass ends. */
bool kernel_keep_outputs(struct device *device)
{
    uint32_t outputs = device->sizes.outputs;
    if (outputs == 0 || outputs == device->sizes.rows)
        return outputs > 0;
    cuda_workspace &space = device->space;
    cuda_plan &plan = space.plan;
    gather_rows(device, plan.output_rows, outputs, ACTIVATION_RESIDUAL, space.gathered, true);
    gather_rows(device, plan.output_rows, outputs, ACTIVATION_ATTENDED, space.queries, true);
    space.residual = space.gathered;
    space.attended = space.queries;
    device->batch.header = plan.header = plan.kept_header;
    device->batch.rows = plan.kept_rows;
    plan.by_row = plan.by_kept_row;
    device->sizes = device->kept_sizes;
    return true;
}
