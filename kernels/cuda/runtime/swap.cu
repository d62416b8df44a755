/* swap.cu - copies from the host cache to the pool, on a stream of their own.
 *
 * Page-locking holds up the steps for as long as it takes. So the host cache is locked in small
 * pieces, each when asked for or first copied from, after its pages are mapped, and stays locked.
 */
#include <sys/mman.h>

#include <vector>

#include "kernels/cuda/runtime/device.cuh"

constexpr uint64_t PIECE_BYTES = 8 << 20;

struct swapper {
    char *host;
    uint64_t host_bytes;
    std::vector<bool> locked;
    cudaStream_t stream;
};

void device_set_host_cache(struct device *device, void *host, uint64_t size_bytes)
{
    swapper_close(device->swapper);
    device->swapper = new swapper{static_cast<char *>(host), size_bytes,
                                  std::vector<bool>(divide_up(size_bytes, PIECE_BYTES)), nullptr};
    CHECK(cudaStreamCreateWithFlags(&device->swapper->stream, cudaStreamNonBlocking));
}

void swapper_close(struct swapper *swapper)
{
    if (!swapper)
        return;
    for (uint64_t piece = 0; piece < swapper->locked.size(); piece++)
        if (swapper->locked[piece])
            cudaHostUnregister(swapper->host + piece * PIECE_BYTES);
    cudaStreamDestroy(swapper->stream);
    delete swapper;
}

/* A piece that can't be locked is still copied, only slower. */
static void lock_piece(struct swapper *swapper, uint64_t piece)
{
    if (swapper->locked[piece])
        return;
    char *start = swapper->host + piece * PIECE_BYTES;
    uint64_t size_bytes = std::min(PIECE_BYTES, swapper->host_bytes - piece * PIECE_BYTES);
    madvise(start, size_bytes, MADV_POPULATE_WRITE);
    swapper->locked[piece] =
        cudaHostRegister(start, size_bytes, cudaHostRegisterDefault) == cudaSuccess;
    cudaGetLastError();
}

void device_lock_host(struct device *device, uint64_t offset, uint64_t size_bytes)
{
    if (!CHECK(cudaSetDevice(device->config.ordinal)))
        return;
    uint64_t end = std::min(offset + size_bytes, device->swapper->host_bytes);
    for (uint64_t piece = offset / PIECE_BYTES; piece * PIECE_BYTES < end; piece++)
        lock_piece(device->swapper, piece);
}

bool device_copy(struct device *device, const page_run *runs, uint32_t count)
{
    struct swapper *swapper = device->swapper;
    uint64_t page_bytes = device->config.page.bytes;
    bool ok = CHECK(cudaSetDevice(device->config.ordinal));
    for (const page_run *run = runs; ok && run < runs + count; run++) {
        char *target = device->pool + run->pool_page * page_bytes;
        uint64_t from = run->host_page * page_bytes, end = from + run->pages * page_bytes;
        while (ok && from < end) {
            /* One copy can't span two locked ranges. */
            uint64_t size_bytes = std::min(end - from, PIECE_BYTES - from % PIECE_BYTES);
            lock_piece(swapper, from / PIECE_BYTES);
            ok = CHECK(cudaMemcpyAsync(target, swapper->host + from, size_bytes,
                                       cudaMemcpyHostToDevice, swapper->stream));
            target += size_bytes;
            from += size_bytes;
        }
    }
    return ok && CHECK(cudaStreamSynchronize(swapper->stream));
}
