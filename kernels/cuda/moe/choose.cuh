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

/* Of a warp's keys, the largest below `bound`, or else the largest of all. */
template <uint32_t EACH>
DEVICE_INLINE uint32_t key_below(const uint32_t (&keys)[EACH], uint32_t bound)
{
    uint32_t own = 0;
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++)
        own = max(own, keys[i] - bound);
    return bound + __reduce_max_sync(ALL_LANES, own);
}

/* The least that is chosen, and how many of those equal to it are. */
struct cutoff {
    uint32_t key;
    uint32_t ties;
};

/* It goes down by as many different keys as are wanted, and back up if some were equal. */
template <uint32_t EACH>
DEVICE_INLINE cutoff find_cutoff(const uint32_t (&keys)[EACH], uint32_t largest, uint32_t wanted)
{
    uint32_t least = largest;
#pragma unroll 1
    for (uint32_t count = 1; count < wanted; count++)
        least = min(least, key_below(keys, least));
    for (;;) {
        uint32_t above = 0, next = 0xffffffff;
#pragma unroll
        for (uint32_t i = 0; i < EACH; i++)
            above += keys[i] > least;
        above = __reduce_add_sync(ALL_LANES, above);
        if (above < wanted)
            return {least, wanted - above};
#pragma unroll
        for (uint32_t i = 0; i < EACH; i++)
            next = keys[i] > least ? min(next, keys[i]) : next;
        least = __reduce_min_sync(ALL_LANES, next);
    }
}

/* The whole warp calls it, and lane `expert` % 32 calls take(turn, expert, share) for each one
 * chosen. A lane has EACH experts. */
template <uint32_t EACH, typename Take>
DEVICE_INLINE void choose_among(const model_shape &shape, const float *logits, Take take)
{
    uint32_t keys[EACH];
#pragma unroll
    for (uint32_t i = 0, expert = lane_id(); i < EACH; i++, expert += 32)
        keys[i] = __float_as_uint(expert < shape.experts ? __ldcg(logits + expert) : 0);
#pragma unroll
    for (uint32_t i = 0, expert = lane_id(); i < EACH; i++, expert += 32)
        keys[i] = expert < shape.experts ? key_of_logit(__uint_as_float(keys[i])) : 0;
    uint32_t largest = key_below(keys, 0);
    cutoff least = find_cutoff(keys, largest, shape.active_experts);

    auto weight = [&](uint32_t key) { return __expf(logit_of_key(key) - logit_of_key(largest)); };
    float total = 0;
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++)
        total += keys[i] > least.key ? weight(keys[i]) : 0;
    total = lanes_sum<1, 16>(total) + least.ties * weight(least.key);

    uint32_t chosen = 0, equal = 0, below = (1U << lane_id()) - 1;
#pragma unroll
    for (uint32_t i = 0; i < EACH; i++) {
        uint32_t are_equal = __ballot_sync(ALL_LANES, keys[i] == least.key);
        bool takes_ties = equal + __popc(are_equal & below) < least.ties;
        chosen |= uint32_t(keys[i] > least.key - takes_ties) << i;
        equal += __popc(are_equal);
    }
    uint32_t turn = 0;
#pragma unroll 1
    for (uint32_t rest = __reduce_or_sync(ALL_LANES, chosen); rest; rest &= rest - 1) {
        uint32_t i = __ffs(rest) - 1, takers = __ballot_sync(ALL_LANES, chosen >> i & 1), key = 0;
#pragma unroll
        for (uint32_t j = 0; j < EACH; j++)
            key |= j == i ? keys[j] : 0;
        if (chosen >> i & 1)
            take(turn + __popc(takers & below), 32 * i + lane_id(), __fdividef(weight(key), total));
        turn += __popc(takers);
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
