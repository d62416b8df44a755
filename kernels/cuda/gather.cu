/* gather.cu - some rows of normed, side by side, for the head or for the experts. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/warp.cuh"

__global__ void gather(const uint32_t *rows, const uint4 *normed, uint64_t octets, uint4 *gathered)
{
    let_next_kernel_start();
    const uint4 *row = normed + rows[blockIdx.x] * octets;
    await_inputs();
    for (uint32_t i = threadIdx.x; i < octets; i += blockDim.x)
        gathered[blockIdx.x * octets + i] = row[i];
}

void gather_rows(struct device *device, const uint32_t *rows, uint32_t count, void *to, bool overlaps)
{
    launch_shape shape = {count, 512};
    shape.overlaps = overlaps;
    launch(device, gather, shape, rows, device->space.normed, device->config.shape.hidden / 8, to);
}
