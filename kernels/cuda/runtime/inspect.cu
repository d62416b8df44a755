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

/* One copy serves all readings of a kind. After kernel_keep_outputs, both activations have one row
 * for each output. */
static bool take_readings(struct device *device, const step *step, enum output_kind kind)
{
    std::vector<step_reading> readings;
    uint32_t width = 0;
    for (uint32_t i = 0; i < step->counts->readings; i++)
        if (step->readings[i].kind == kind) {
            readings.push_back(step->readings[i]);
            width = std::max(width, readings.back().values);
        }
    if (readings.empty())
        return true;

    enum activation which = kind == OUTPUT_SCORES ? ACTIVATION_LOGITS : ACTIVATION_NORMED;
    enum dtype dtype = dtype_of(device, which);
    size_t row_bytes = size_t(width) * dtype_bytes(dtype);
    size_t stride_bytes = size_t(activation_width(&device->config, which)) * dtype_bytes(dtype);
    uint32_t first = readings.front().first_output;
    uint32_t rows = readings.back().first_output + readings.back().outputs - first;
    const char *from = static_cast<const char *>(address_of(whole_pass(device, {}), which));
    std::vector<char> stored(rows * row_bytes);
    if (!CHECK(cudaMemcpy2DAsync(stored.data(), row_bytes, from + first * stride_bytes,
                                 stride_bytes, row_bytes, rows, cudaMemcpyDeviceToHost,
                                 device->stream)) ||
        !CHECK(cudaStreamSynchronize(device->stream)))
        return false;

    std::vector<float> values(width);
    for (const step_reading &own : readings) {
        float *sums = step->values + own.first_value;
        std::fill_n(sums, own.values, 0.0F);
        for (uint32_t i = 0; i < own.outputs; i++) {
            const char *row = &stored[(own.first_output - first + i) * row_bytes];
            dtype_convert(values.data(), DTYPE_F32, row, dtype, own.values);
            for (uint32_t j = 0; j < own.values; j++)
                sums[j] += values[j];
        }
    }
    return true;
}

bool device_take_readings(struct device *device, const step *step)
{
    return take_readings(device, step, OUTPUT_SCORES) && take_readings(device, step, OUTPUT_VECTOR);
}

bool device_page_read(struct device *device, uint32_t page, void *bytes)
{
    uint64_t page_bytes = device->config.page.bytes;
    return copy_now(device, bytes, device->pool + page * page_bytes, page_bytes);
}
