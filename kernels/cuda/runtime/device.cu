/* device.cu - opening a GPU, and its three allocations: weights, workspace and pool. */
#include <stdarg.h>
#include <stdio.h>

#include <atomic>
#include <map>
#include <mutex>

#include "kernels/cuda/runtime/device.cuh"

constexpr double GIB = 1 << 30;

/* Left free when the card, not the budget, limits the pool: cuBLAS loads kernels as it needs them.
 */
constexpr uint64_t SPARE_BYTES = 256 << 20;

static std::atomic<bool> failed;
static char failure[400];

bool report_failure(const char *format, ...)
{
    static std::mutex lock;
    std::lock_guard<std::mutex> guard(lock);
    if (!failed) {
        va_list args;
        va_start(args, format);
        vsnprintf(failure, sizeof failure, format, args);
        va_end(args);
        failed = true;
    }
    return false;
}

bool has_failed()
{
    return failed;
}

const char *device_failure(void)
{
    return failure;
}

void allow_shared_memory(const void *kernel, uint32_t size_bytes)
{
    static std::map<const void *, uint32_t> allowed;
    if (allowed[kernel] >= size_bytes)
        return;
    allowed[kernel] = size_bytes;
    CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, size_bytes));
}

bool device_list(device_info *devices, uint32_t capacity, uint32_t *count)
{
    int present = 0;
    *count = 0;
    cudaError_t status = cudaGetDeviceCount(&present);
    if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary)
        return report_failure("there is no NVIDIA driver for CUDA %d", CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return report_failure("%s", cudaGetErrorString(status));

    for (cudaDeviceProp card; *count < std::min<uint32_t>(present, capacity); ++*count) {
        if (!CHECK(cudaGetDeviceProperties(&card, *count)))
            return false;
        if (card.major < 8) {
            *count = 0;
            return report_failure("%s has compute capability %d.%d, and 8.0 is the least; hide it "
                                  "with CUDA_VISIBLE_DEVICES",
                                  card.name, card.major, card.minor);
        }
        snprintf(devices[*count].name, sizeof devices->name, "%.90s", card.name);
        devices[*count].memory_bytes = card.totalGlobalMem;
    }
    return true;
}

static uint64_t free_bytes()
{
    size_t free = 0, total = 0;
    CHECK(cudaMemGetInfo(&free, &total));
    return free;
}

static char *allocate(uint64_t size_bytes, const char *use)
{
    void *block = nullptr;
    cudaError_t status = cudaMalloc(&block, size_bytes);
    if (status == cudaErrorMemoryAllocation)
        report_failure("the %s needs %.2f GiB and the GPU has %.2f GiB free; see what else uses it "
                       "with nvidia-smi, or lower --gpu-memory-utilization or --pool-size",
                       use, size_bytes / GIB, free_bytes() / GIB);
    check(status, "cudaMalloc");
    return static_cast<char *>(block);
}

__global__ void nothing()
{
}

/* This depends on the code and not only on the card: later cards run what was built for Ampere. */
static bool runs_hopper_code()
{
    cudaFuncAttributes code = {};
    return CHECK(cudaFuncGetAttributes(&code, nothing)) && code.ptxVersion == 90;
}

/* A cluster lies within one group of multiprocessors, so some may be left over. If many are, pairs
 * are not worth having. */
static uint32_t count_pairs(uint32_t multiprocessors)
{
    constexpr uint32_t MORE_THAN_HALF_BYTES = 128
                                              << 10; /* so that a multiprocessor has one block */
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {
        2 * multiprocessors, 32, MORE_THAN_HALF_BYTES, nullptr, &cluster, 1};
    allow_shared_memory(reinterpret_cast<const void *>(nothing), MORE_THAN_HALF_BYTES);
    int pairs = 0;
    CHECK(cudaOccupancyMaxActiveClusters(&pairs, nothing, &config));
    return 2 * pairs >= 0.9 * multiprocessors ? pairs : 0;
}

static bool open_streams(struct device *device)
{
    int lowest = 0, highest = 0;
    return CHECK(cudaDeviceGetStreamPriorityRange(&lowest, &highest)) &&
           CHECK(cudaStreamCreateWithPriority(&device->stream, cudaStreamNonBlocking, lowest)) &&
           CHECK(cudaStreamCreateWithPriority(&device->branch, cudaStreamNonBlocking, highest)) &&
           CHECK(cudaEventCreateWithFlags(&device->forked, cudaEventDisableTiming)) &&
           CHECK(cudaEventCreateWithFlags(&device->joined, cudaEventDisableTiming));
}

static void carve_staging(struct device *device, carver *block)
{
    device->staged = carve_step_metadata(block, &device->config);
    device->results = static_cast<step_result *>(
        carve(block, device->config.limits.outputs, sizeof(step_result)));
}

static bool open_memory(struct device *device, uint64_t weight_bytes)
{
    uint64_t workspace_bytes = cuda_workspace_bytes(&device->config);
    carver staging = {};
    carve_staging(device, &staging);
    device->weights.base = allocate(weight_bytes, "model");
    device->workspace_block = allocate(workspace_bytes, "workspace");
    if (has_failed() || !CHECK(cudaMallocHost(&device->staging_block, staging.used_bytes)))
        return false;

    carver workspace = {static_cast<char *>(device->workspace_block), 0};
    device->space = cuda_workspace_carve(&workspace, &device->config);
    staging = {static_cast<char *>(device->staging_block), 0};
    carve_staging(device, &staging);
    return CHECK(cudaMemset(device->weights.base, 0, weight_bytes)) &&
           CHECK(cudaMemset(device->workspace_block, 0, workspace_bytes)) &&
           CHECK(cudaDeviceSynchronize());
}

struct device *device_open(const device_config *config, uint64_t weight_bytes)
{
    cudaDeviceProp card;
    if (!CHECK(cudaSetDevice(config->ordinal)) ||
        !CHECK(cudaGetDeviceProperties(&card, config->ordinal)))
        return nullptr;
    auto *device = new struct device();
    device->config = *config;
    device->card.multiprocessors = card.multiProcessorCount;
    device->card.is_hopper = runs_hopper_code();
    device->card.multiplies_fp8 = 10 * card.major + card.minor >= 89;
    device->card.pairs = device->card.is_hopper ? count_pairs(card.multiProcessorCount) : 0;
    device->shared_bytes = card.sharedMemPerBlockOptin;
    device->memory_bytes = card.totalGlobalMem;
    device->free_at_start = free_bytes();
    if (open_streams(device) && open_memory(device, weight_bytes)) {
        device->blas = blas_open();
        device->uploader = uploader_open();
    }
    if (!has_failed())
        return device;
    device_close(device);
    return nullptr;
}

/* The driver doesn't say what one process holds. This one holds what the card has lost since its
 * context was made, and the context: all that was in use then, unless that is implausibly much. */
static uint64_t own_bytes(const struct device *device, uint64_t free)
{
    constexpr uint64_t LARGEST_CONTEXT_BYTES = 640 << 20;
    return std::min(device->memory_bytes - device->free_at_start, LARGEST_CONTEXT_BYTES) +
           std::max(device->free_at_start - std::min(free, device->free_at_start),
                    device->weights.used_bytes + cuda_workspace_bytes(&device->config));
}

bool device_pool_new(struct device *device, uint64_t budget_bytes, uint32_t *pages)
{
    uploader_close(std::exchange(device->uploader, nullptr));
    uint64_t page_bytes = device->config.page.bytes;
    if (budget_bytes > 0) {
        uint64_t free = free_bytes(), used = own_bytes(device, free);
        uint64_t room = std::min(budget_bytes - std::min(used, budget_bytes),
                                 free - std::min(SPARE_BYTES, free));
        *pages = std::min<uint64_t>(*pages, room / page_bytes);
        if (*pages == 0)
            return report_failure(
                "no room is left: the budget is %.2f GiB, the model and workspace "
                "take %.2f GiB, and the GPU has %.2f GiB free; raise "
                "--gpu-memory-utilization or stop what else uses the GPU",
                budget_bytes / GIB, used / GIB, free / GIB);
    }
    device->pool = allocate(*pages * page_bytes, "pool");
    device->pool_pages = *pages;
    return !has_failed();
}

void device_close(struct device *device)
{
    if (!device)
        return;
    cudaDeviceSynchronize();
    for (auto &graph : device->graphs)
        cudaGraphExecDestroy(graph.replay);
    swapper_close(device->swapper);
    uploader_close(device->uploader);
    blas_close(device->blas);
    for (cudaEvent_t event : {device->forked, device->joined})
        if (event)
            cudaEventDestroy(event);
    for (cudaStream_t stream : {device->stream, device->branch})
        if (stream)
            cudaStreamDestroy(stream);
    cudaFreeHost(device->staging_block);
    cudaFree(device->pool);
    cudaFree(device->workspace_block);
    cudaFree(device->weights.base);
    delete device;
}
