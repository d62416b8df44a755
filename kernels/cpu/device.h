/* device.h - the CPU back end's state, shared by its files.
 *
 * Activations are f32. Every kernel has finished when it returns.
 */
#pragma once

#include <string.h>

#include "kernels/cpu/exchange.h"
#include "kernels/cpu/loops/loops.h"
#include "kernels/cpu/threads.h"
#include "kernels/cpu/workspace.h"
#include "kernels/kernels.h"

struct mapping {
    char *bytes;
    uint64_t size_bytes;
};

struct device {
    struct device_config config;
    const struct loops *loops;
    struct threads *threads;

    struct mapping weights;
    struct mapping workspace;
    struct mapping pool;
    struct mapping host_cache; /* borrowed */
    struct carver weight_carver;
    struct cpu_workspace work;

    struct cpu_exchange exchange; /* all zeros outside a group */
    int64_t exchange_ns;

    const struct step *step; /* the one in device_forward */
    const char *fault;       /* a failure that has stuck, or NULL */
};

/* Sets device_failure() and returns false. */
bool cpu_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* False, with device_failure() set, once a failure has stuck. */
bool cpu_is_sound(const struct device *device);

/* Describes a batch of `count` of the step's rows, whose numbers ascend and lie `stride_bytes`
 * apart. */
void cpu_select_rows(struct device *device, struct cpu_batch *batch, const uint32_t *rows,
                     size_t stride_bytes, uint32_t count);

/* In a group, replaces each of the step's rows of `hidden` values by its sum over all shards. */
void cpu_sum_shards(struct device *device, float *values, size_t stride);

static inline float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

/* A row's cosines for a RoPE table, followed by its sines. */
static inline float *turns_of(const struct device *device, uint32_t row, uint32_t rope)
{
    const struct device_config *config = &device->config;
    return device->work.turns + row * cpu_turn_count(config, MAX_ROPES) +
           cpu_turn_count(config, rope);
}

static inline uint32_t smaller(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

static inline uint32_t larger(uint32_t a, uint32_t b)
{
    return a > b ? a : b;
}

static inline char *pool_page(const struct device *device, uint32_t page)
{
    return device->pool.bytes + (uint64_t)page * device->config.page.bytes;
}

/* One item of a recurrent layer's state, in a span's `from` or `to`. */
static inline void *state_at(const struct device *device, uint32_t state, uint32_t layer,
                             enum state_part part, uint32_t item)
{
    const struct cache_layer *own = &device->config.cache.layers[layer];
    struct place at = place_of_item(own->state[part], item, own->need.state[part].item_bytes,
                                    device->config.page.bytes);
    return pool_page(device, device->step->page_ids[state + at.page]) + at.byte;
}

/* Gives an item of the span's `to` the value that it has before the span's rows, and returns it to
 * be updated in place. */
static inline void *state_for_span(const struct device *device, const struct step_span *span,
                                   uint32_t layer, enum state_part part, uint32_t item)
{
    size_t size_bytes = device->config.cache.layers[layer].need.state[part].item_bytes;
    void *to = state_at(device, span->to, layer, part, item);
    if (span->from == NO_STATE)
        return memset(to, 0, size_bytes);
    const void *from = state_at(device, span->from, layer, part, item);
    return from == to ? to : memcpy(to, from, size_bytes);
}
