/* exchange.h - the memory through which a group of CPU workers add up their parts of a projection.
 *
 * There are two sets of parts, used in turn, so one barrier serves a sum: nobody writes a set again
 * before passing the next barrier, which all reach only once they have read it.
 */
#pragma once

#include "kernels/config.h"

struct cpu_exchange {
    struct cpu_barrier *barrier;
    float *parts;         /* [set][shard][row][hidden] */
    uint64_t part_values; /* from one shard's to the next */
    uint32_t sums;        /* how many this shard has taken part in */
};

/* Points `exchange` into the block at `base`, which may be NULL, and returns the block's size. */
static inline uint64_t cpu_carve_exchange(const struct device_config *config, void *base,
                                          struct cpu_exchange *exchange)
{
    struct carver carver = {.base = base};
    exchange->part_values = (uint64_t)config->limits.rows * config->shape.hidden;
    exchange->barrier = carve(&carver, 1, DEVICE_ALIGNMENT);
    exchange->parts = carve(&carver, 2 * exchange->part_values * config->shards, sizeof(float));
    return carver.used_bytes;
}

static inline uint64_t cpu_exchange_bytes(const struct device_config *config)
{
    struct cpu_exchange unused;
    return cpu_carve_exchange(config, NULL, &unused);
}
