/* device.h - the CPU back end's state, shared by its files.
 *
 * Activations are f32. Every kernel has finished when it returns.
 */
#pragma once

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

/* normed = norm(residual), for every row. */
void cpu_normalize_residual(const struct device *device, struct norm norm);

/* In a group: where this shard puts its rows x hidden part of a sum, and the call that adds all
 * shards' parts to the residual. */
float *cpu_own_part(const struct device *device);
void cpu_add_parts(struct device *device);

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

/* One head's key or value at a position of the row's sequence. Later tokens of the page follow. */
static inline char *kv_at(const struct device *device, const struct cpu_row *row, uint32_t layer,
                          enum kv_side side, uint32_t kv_head, uint32_t position)
{
    const struct model_shape *shape = &device->config.shape;
    struct page_layout page = device->config.page;
    size_t index = kv_index(shape, page.tokens, layer, side, kv_head) +
                   (size_t)(position % page.tokens) * shape->head_dim;
    return pool_page(device, row->pages[position / page.tokens]) + index * dtype_bytes(page.dtype);
}
