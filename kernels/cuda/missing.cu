/* missing.cu - what kernels.h declares and a GPU does not run. lorad refuses these models first. */
#include "kernels/cuda/device.cuh"

matrix device_coded_new(struct device *, uint32_t rows, uint32_t columns, struct coding coding,
                        const uint32_t *)
{
    return {nullptr, rows, columns, coding};
}

bool device_coded_write(struct device *, const matrix *, uint32_t, uint32_t, const coded_rows *)
{
    return report_failure("quantized weights have no GPU kernels");
}

void kernel_mixture(struct device *, const mixture *, struct norm)
{
    report_failure("a mixture of experts has no GPU kernels");
}

bool device_join(struct device *, void *)
{
    return report_failure("shards have no GPU kernels");
}

int64_t device_exchange_us(const struct device *)
{
    return 0;
}
