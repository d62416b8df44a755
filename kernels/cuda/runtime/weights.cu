/* weights.cu - filling the base's vectors and plain matrices, which are row-major for cuBLAS. */
#include <atomic>
#include <mutex>

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/random.h"

/* Pageable memory reaches a device at a sixth of the speed, so each writing thread passes its rows
 * through a page-locked buffer. */
constexpr size_t BUFFERS = 16;
constexpr size_t BUFFER_BYTES = 2 << 20;

struct uploader {
    char *block;
    std::mutex locks[BUFFERS];
    std::atomic<uint32_t> threads;
};

struct uploader *uploader_open()
{
    auto *uploader = new struct uploader();
    CHECK(cudaMallocHost(&uploader->block, BUFFERS * BUFFER_BYTES));
    return uploader;
}

void uploader_close(struct uploader *uploader)
{
    if (uploader)
        cudaFreeHost(uploader->block);
    delete uploader;
}

matrix device_matrix_new(struct device *device, uint32_t rows, uint32_t columns)
{
    uint64_t size_bytes = matrix_bytes(rows, columns, device->config.weight_dtype);
    return {carve(&device->weights, 1, size_bytes), rows, columns, {}};
}

const float *device_vector_new(struct device *device, const float *values, uint32_t length)
{
    auto *vector = static_cast<float *>(carve(&device->weights, 1, vector_bytes(length)));
    CHECK(cudaMemcpyAsync(vector, values, length * sizeof(float), cudaMemcpyHostToDevice,
                          device->stream));
    return vector;
}

/* Calls fill(buffer, bytes done, bytes wanted) for each piece. */
template <typename Fill>
static bool upload_pieces(struct device *device, void *target, size_t size_bytes, Fill fill)
{
    static thread_local uint32_t slot = device->uploader->threads++ % BUFFERS;
    std::lock_guard<std::mutex> guard(device->uploader->locks[slot]);
    char *buffer = device->uploader->block + slot * BUFFER_BYTES;
    bool ok = CHECK(cudaSetDevice(device->config.ordinal));
    for (size_t done = 0; ok && done < size_bytes; done += BUFFER_BYTES) {
        size_t piece = std::min(size_bytes - done, BUFFER_BYTES);
        fill(buffer, done, piece);
        ok = CHECK(cudaMemcpyAsync(static_cast<char *>(target) + done, buffer, piece,
                                   cudaMemcpyHostToDevice, cudaStreamPerThread)) &&
             CHECK(cudaStreamSynchronize(cudaStreamPerThread));
    }
    return ok;
}

bool upload(struct device *device, void *target, const void *bytes, size_t size_bytes)
{
    return upload_pieces(device, target, size_bytes, [&](char *buffer, size_t done, size_t piece) {
        std::copy_n(static_cast<const char *>(bytes) + done, piece, buffer);
    });
}

bool device_matrix_write(struct device *device, const matrix *matrix, uint32_t first_row,
                         uint32_t rows, const void *values, enum dtype dtype)
{
    enum dtype stored = device->config.weight_dtype;
    size_t element = dtype_bytes(stored), row_bytes = element * matrix->columns;
    return upload_pieces(device, static_cast<char *>(matrix->data) + first_row * row_bytes,
                         rows * row_bytes, [&](char *buffer, size_t done, size_t piece) {
                             dtype_convert(buffer, stored,
                                           static_cast<const char *>(values) +
                                               done / element * dtype_bytes(dtype),
                                           dtype, piece / element);
                         });
}

template <typename T> __global__ void randomize(T *values, uint32_t columns, seeded_rows seeded)
{
    uint64_t count = uint64_t(seeded.rows) * columns;
    values += uint64_t(seeded.first_row) * columns;
    for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        values[i] = T(seeded_value(seeded, i / columns, i % columns));
}

void device_matrix_randomize(struct device *device, const matrix *matrix, seeded_rows seeded)
{
    launch_shape shape = {8 * device->card.multiprocessors, 256};
    shape.overlaps = false;
    with_dtype(device, [&](auto element) {
        launch(device, randomize<decltype(element)>, shape, matrix->data, matrix->columns, seeded);
    });
}
