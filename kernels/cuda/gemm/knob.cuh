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

struct later_gemm {
    gemm_job job;
    matrix weight;
};
inline std::map<const void *, later_gemm> successors;
inline std::map<const void *, uint32_t> gemm_numbers;
inline uint64_t *all_stamps;
constexpr uint32_t STAMPED = 5, STAMP_BLOCKS = 4096;

inline bool successor_of(const gemm_job &job, gemm_job &next)
{
    auto found = successors.find(job.weight->data);
    if (found == successors.end())
        return false;
    next = found->second.job;
    next.weight = &found->second.weight;
    next.rows = job.rows;
    next.bands = job.bands;
    return !next.is_f32() && next.weight->quant.kind == QUANT_NONE;
}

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

/* A warp asks for `bytes` of each of 128 rows. */
DEVICE_INLINE void prefetch_rows(const char *first, uint32_t row_bytes, uint32_t bytes,
                                 uint32_t once)
{
#ifdef __NVCC__
#if __CUDA_ARCH__ >= 900
    if (once == 2) {
        for (uint32_t row = lane_id(); row < 128; row += 32)
            for (uint32_t at = 0; at < bytes; at += 128)
                prefetch_line(first + row * row_bytes + at);
        return;
    }
    uint64_t policy = once ? evict_first() : evict_normal();
    for (uint32_t row = lane_id(); row < 128 && bytes; row += 32)
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                         first + row * row_bytes),
                     "r"(bytes), "l"(policy));
#endif
#endif
}
