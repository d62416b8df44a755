/* inspect.cu - reading and writing activations and pages from the host. */
#include <vector>

#include "kernels/cuda/runtime/device.cuh"

void *address_of(const struct pass &pass, enum activation which)
{
    const cuda_workspace &space = pass.space;
    void *addresses[] = {space.residual, space.normed,    space.queries,
                         space.attended, space.activated, space.logits};
    return addresses[which];
}

static enum dtype dtype_of(const struct device *device, enum activation which)
{
    return which == ACTIVATION_LOGITS ? DTYPE_F32 : device->config.weight_dtype;
}

static bool copy_now(const struct device *device, void *to, const void *from, size_t size_bytes)
{
    return CHECK(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, device->stream)) &&
           CHECK(cudaStreamSynchronize(device->stream)) && !has_failed();
}

bool device_activation_write(struct device *device, enum activation which, uint32_t rows,
                             const float *values)
{
    size_t count = size_t(rows) * activation_width(&device->config, which);
    std::vector<char> stored(count * dtype_bytes(dtype_of(device, which)));
    dtype_convert(stored.data(), dtype_of(device, which), values, DTYPE_F32, count);
    struct pass pass = whole_pass(device, {});
    pass.sizes.rows = rows;
    bool ok = copy_now(device, address_of(pass, which), stored.data(), stored.size());

    /* A norm would have left this too. */
    if (which == ACTIVATION_NORMED && fp8_output(pass).codes)
        quantize_rows(pass, pass.space.normed, rows, device->config.shape.hidden);
    return ok && !has_failed();
}

bool device_activation_read(struct device *device, enum activation which, uint32_t rows,
                            float *values)
{
    size_t count = size_t(rows) * activation_width(&device->config, which);
    std::vector<char> stored(count * dtype_bytes(dtype_of(device, which)));
    if (!copy_now(device, stored.data(), address_of(whole_pass(device, {}), which), stored.size()))
        return false;
    dtype_convert(values, DTYPE_F32, stored.data(), dtype_of(device, which), count);
    return true;
}

/* After kernel_keep_outputs both activations have one row for each output. */
bool device_output_read(struct device *device, const step *, uint32_t output, enum output_kind kind,
                        uint32_t count, float *values)
{
    enum activation which = kind == OUTPUT_SCORES ? ACTIVATION_LOGITS : ACTIVATION_NORMED;
    size_t value_bytes = dtype_bytes(dtype_of(device, which));
    const char *row = static_cast<const char *>(address_of(whole_pass(device, {}), which)) +
                      size_t(output) * activation_width(&device->config, which) * value_bytes;
    std::vector<char> stored(count * value_bytes);
    if (!copy_now(device, stored.data(), row, stored.size()))
        return false;
    dtype_convert(values, DTYPE_F32, stored.data(), dtype_of(device, which), count);
    return true;
}

bool device_page_read(struct device *device, uint32_t page, void *bytes)
{
    uint64_t page_bytes = device->config.page.bytes;
    return copy_now(device, bytes, device->pool + page * page_bytes, page_bytes);
}
