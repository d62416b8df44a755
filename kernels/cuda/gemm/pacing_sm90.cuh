/* pacing_sm90.cuh - how fast a GEMM asks for W while the kernels before it still run.
 *
 * Those are small, and each is a chain of waits for L2. If all blocks asked for their whole rings
 * at once, each such wait would last until that queue had drained. So until its inputs come, a
 * block asks for no more than its share of what memory delivers.
 */
#pragma once

#include "kernels/cuda/runtime/sm90.cuh"

/* About how long an H200's memory takes to bring that much to each multiprocessor. */
inline uint32_t pacing_cycles(uint32_t bytes)
{
    constexpr uint32_t CYCLES_PER_KIB = 50;
    return bytes / 1024 * CYCLES_PER_KIB;
}

/* It lies in shared memory. */
struct pacer {
    mbarrier inputs_came;

    /* One thread calls it, before the ring's barriers start. */
    DEVICE_INLINE void start()
    {
        inputs_came.start(1);
    }

    /* One consumer thread calls it, after await_inputs(). */
    DEVICE_INLINE void stop()
    {
        inputs_came.arrive();
    }

    /* The whole producer warp calls it. Returns false, at once, when the inputs have come. */
    DEVICE_INLINE bool pause(uint32_t cycles)
    {
        for (uint32_t start = clock();; __nanosleep(20)) {
            if (__any_sync(ALL_LANES, inputs_came.has_ended(0)))
                return false;
            if (__any_sync(ALL_LANES, uint32_t(clock()) - start >= cycles))
                return true;
        }
    }
};
