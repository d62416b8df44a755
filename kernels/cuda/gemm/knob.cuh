/* knob.cuh - experiments. KNOB: the whole file goes. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include <map>
#include <string>

#include "kernels/cuda/gemm/gemm.cuh"

inline uint32_t sm_knob(const char *name, uint32_t otherwise)
{
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

inline std::map<const void *, uint32_t> gemm_numbers;
inline uint64_t *all_stamps;
constexpr uint32_t STAMPED = 5, STAMP_BLOCKS = 4096;

inline void print_stamps()
{
    std::vector<uint64_t> all(2 * STAMPED * STAMP_BLOCKS * 8);
    cudaMemcpy(all.data(), all_stamps, all.size() * 8, cudaMemcpyDeviceToHost);
    uint64_t base = all[2];
    for (uint32_t k = 0; k < 2 * STAMPED; k++) {
        printf("%s%u", k % 2 ? " epi" : "gemm", k / 2);
        for (uint32_t s = 0; s < 8; s++) {
            std::vector<double> t;
            for (uint32_t b = 0; b < STAMP_BLOCKS; b++)
                if (uint64_t v = all[(k * STAMP_BLOCKS + b) * 8 + s])
                    t.push_back(int64_t(v - base) / 1e3);
            std::sort(t.begin(), t.end());
            if (!t.empty())
                printf(" | %u: %.1f %.1f %.1f %.1f %.1f", s, t[0], t[t.size() / 10],
                       t[t.size() / 2], t[t.size() * 9 / 10], t.back());
        }
        puts("");
    }
    fflush(stdout);
}

inline uint64_t *stamps_for(const gemm_job &job, uint32_t kind)
{
    if (!sm_knob("SM_STAMPS", 0))
        return nullptr;
    if (!all_stamps) {
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        cudaThreadExchangeStreamCaptureMode(&mode);
        cudaMalloc(&all_stamps, 2 * STAMPED * STAMP_BLOCKS * 64);
        cudaThreadExchangeStreamCaptureMode(&mode);
        atexit(print_stamps);
    }
    uint32_t number = gemm_numbers[job.weight->data] - 16;
    return number < STAMPED ? all_stamps + (2 * number + kind) * STAMP_BLOCKS * 8 : nullptr;
}

DEVICE_INLINE void stamp(uint64_t *stamps, uint32_t which, uint32_t thread = 0)
{
#ifdef __NVCC__
    if (stamps && threadIdx.x == thread) {
        uint64_t now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
        stamps[(blockIdx.y * gridDim.x + blockIdx.x) % STAMP_BLOCKS * 8 + which] = now;
    }
#endif
}
