/* knob.cuh - experiments. KNOB: the whole file goes. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/cuda/runtime/sm90.cuh"

inline uint32_t sm_knob(const char *name, uint32_t otherwise)
{
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

inline uint64_t *all_stamps;
constexpr uint32_t STAMPED = 11, STAMP_BLOCKS = 2048;

inline void print_stamps()
{
    const char *names[] = {"qkv",    " epi", "attn", " merge", "o",  " epi",
                           "gateup", " epi", "down", " epi",   "qkv"};
    std::vector<uint64_t> all(STAMPED * STAMP_BLOCKS * 8);
    cudaMemcpy(all.data(), all_stamps, all.size() * 8, cudaMemcpyDeviceToHost);
    uint64_t base = all[2];
    for (uint32_t k = 0; k < STAMPED; k++) {
        printf("%-6s", names[k]);
        for (uint32_t s = 0; s < 8; s++) {
            std::vector<double> t;
            for (uint32_t b = 0; b < STAMP_BLOCKS; b++)
                if (uint64_t v = all[(k * STAMP_BLOCKS + b) * 8 + s])
                    t.push_back(int64_t(v - base) / 1e3);
            std::sort(t.begin(), t.end());
            if (!t.empty())
                printf(" |%u: %.1f %.1f %.1f", s, t[0], t[t.size() / 2], t.back());
        }
        puts("");
    }
    fflush(stdout);
}

inline uint64_t *stamps_at(uint32_t layer, uint32_t slot)
{
    if (!sm_knob("SM_STAMPS", 0))
        return nullptr;
    if (!all_stamps) {
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        cudaThreadExchangeStreamCaptureMode(&mode);
        cudaMalloc(&all_stamps, STAMPED * STAMP_BLOCKS * 64);
        cudaThreadExchangeStreamCaptureMode(&mode);
        atexit(print_stamps);
    }
    uint32_t number = (layer - sm_knob("SM_STAMPS", 0)) * 10 + slot;
    return number < STAMPED ? all_stamps + number * STAMP_BLOCKS * 8 : nullptr;
}

inline uint64_t *stamps_for(uint32_t module, uint32_t kind)
{
    uint32_t site = (module - MODULE_FIRST_LAYER) % SITE_COUNT;
    return module < MODULE_FIRST_LAYER ? nullptr
                                       : stamps_at((module - MODULE_FIRST_LAYER) / SITE_COUNT,
                                                   kind + (site == SITE_Q      ? 0
                                                           : site == SITE_O    ? 4
                                                           : site == SITE_GATE ? 6
                                                                               : 8));
}

DEVICE_INLINE void stamp(uint64_t *, uint32_t, uint32_t = 0, float = 0)
{
}

DEVICE_INLINE void pause_cycles([[maybe_unused]] uint32_t cycles, [[maybe_unused]] mbarrier &until)
{
#if defined __NVCC__ && __CUDA_ARCH__ >= 900
    if (cycles)
        for (uint32_t start = clock(); uint32_t(clock()) - start < cycles && !until.has_ended(0);)
            __nanosleep(20);
#endif
}

template <typename Parameter> DEVICE_INLINE void touch(const Parameter &parameter)
{
#ifdef __NVCC__
    uint32_t all = 0;
#pragma unroll
    for (uint32_t i = 0; i < sizeof parameter / 4; i += 8)
        all ^= reinterpret_cast<const uint32_t *>(&parameter)[i];
    if (all == 0x13572468)
        __nanosleep(1);
#endif
}
