/* choose.cuh - one row's experts and their shares, from its router's logits. */
#pragma once

#include "kernels/cuda/runtime/pages.cuh"

/* Never 0, and in the order of the logits. A NaN is chosen first, and makes every share NaN. */
DEVICE_INLINE uint32_t key_of_logit(float logit)
{
    uint32_t bits = __float_as_uint(logit == 0 ? 0.0F : logit);
    return logit != logit ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE_INLINE float logit_of_key(uint32_t key)
{
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

/* The whole warp calls it, and lane `expert` % 32 calls take(turn, expert, share) for each one
 * chosen. A lane has EACH experts. */
template <uint32_t EACH, typename Take>
DEVICE_INLINE void choose_among(const model_shape &shape, const float *logits, Take take)
{
    uint32_t keys[EACH], left[EACH];
#pragma unroll
    for (uint32_t i = 0, expert = lane_id(); i < EACH; i++, expert += 32)
        keys[i] = left[i] = expert < shape.experts ? key_of_logit(__ldcg(logits + expert)) : 0;

    float largest = 0, total = 0;
#pragma unroll 1
    for (uint32_t count = 0; count < shape.active_experts; count++) {
        uint32_t own = 0, lowest = MAX_EXPERTS;
#pragma unroll
        for (uint32_t key : left)
            own = max(own, key);
        uint32_t best = __reduce_max_sync(ALL_LANES, own);
#pragma unroll
        for (uint32_t i = 0; i < EACH; i++)
            lowest = min(lowest, left[i] == best ? 32 * i + lane_id() : MAX_EXPERTS);
        lowest = __reduce_min_sync(ALL_LANES, lowest);
#pragma unroll
        for (uint32_t i = 0; i < EACH; i++)
            left[i] = 32 * i + lane_id() == lowest ? 0 : left[i];
        largest = count == 0 ? logit_of_key(best) : largest;
        total += __expf(logit_of_key(best) - largest);
    }

    uint32_t turns = 0;
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++) {
        uint32_t chosen = __ballot_sync(ALL_LANES, keys[i] != left[i]);
        if (keys[i] != left[i])
            take(turns + __popc(chosen & ((1U << lane_id()) - 1)), 32 * i + lane_id(),
                 __fdividef(__expf(logit_of_key(keys[i]) - largest), total));
        turns += __popc(chosen);
    }
}

template <typename Take>
DEVICE_INLINE void choose_experts(const model_shape &shape, const float *logits, Take take)
{
    if (shape.experts <= MAX_EXPERTS / 2)
        choose_among<MAX_EXPERTS / 64>(shape, logits, take);
    else
        choose_among<MAX_EXPERTS / 32>(shape, logits, take);
}
