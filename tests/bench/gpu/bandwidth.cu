/* bandwidth.cu - the card's ceilings, as JSON: reading its own memory, and a page-locked copy to
 * it.
 *
 * The floors in the benchmarks are bytes over these, so the best of several runs is reported.
 */
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>

#include "kernels/random.h"

constexpr size_t READ_BYTES = size_t(8) << 30;
constexpr size_t COPY_BYTES = 80 << 20;

static void check(cudaError_t status)
{
    if (status != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(status));
        exit(1);
    }
}

__global__ void fill(uint64_t *words)
{
    size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    words[i] = random_bits(1, i);
}

/* The store almost never happens, but it keeps the loads alive. */
template <int LOADS> __global__ void read_all(uint4 *words)
{
    const uint4 *mine = words + size_t(blockIdx.x) * LOADS * blockDim.x + threadIdx.x;
    uint32_t mixed = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        uint4 word = __ldcs(mine + i * blockDim.x);
        mixed ^= word.x ^ word.y ^ word.z ^ word.w;
    }
    if (mixed == 0)
        words->x = 0;
}

template <typename Work> static double best_bytes_per_second(size_t size_bytes, Work work)
{
    cudaEvent_t start, end;
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&end));
    float best_ms = 1e9;
    for (int run = 0; run < 20; run++) {
        float ms = 0;
        check(cudaEventRecord(start));
        work();
        check(cudaGetLastError());
        check(cudaEventRecord(end));
        check(cudaEventSynchronize(end));
        check(cudaEventElapsedTime(&ms, start, end));
        best_ms = std::min(best_ms, ms);
    }
    return size_bytes / (best_ms * 1e-3);
}

template <int LOADS> static double read_speed(void *memory)
{
    return best_bytes_per_second(READ_BYTES, [=] {
        read_all<LOADS><<<READ_BYTES / sizeof(uint4) / LOADS / 256, 256>>>((uint4 *)memory);
    });
}

int main()
{
    void *memory = nullptr, *host = nullptr;
    cudaDeviceProp card;
    check(cudaGetDeviceProperties(&card, 0));
    check(cudaMalloc(&memory, READ_BYTES));
    check(cudaMallocHost(&host, COPY_BYTES));
    fill<<<READ_BYTES / sizeof(uint64_t) / 256, 256>>>((uint64_t *)memory);

    double read = std::max({read_speed<2>(memory), read_speed<4>(memory), read_speed<8>(memory)});
    double copy = best_bytes_per_second(COPY_BYTES, [=] {
        check(cudaMemcpyAsync(memory, host, COPY_BYTES, cudaMemcpyHostToDevice));
    });
    printf("{\"name\": \"%s\", \"read_bytes_per_s\": %.4g, \"copy_bytes_per_s\": %.4g}\n",
           card.name, read, copy);
}
