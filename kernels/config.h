/* config.h - all that a back end is told before it starts, and the workspace that follows from it.
 *
 * The daemon links this part too, so it plans a device's memory exactly without opening it.
 */
#pragma once

#include <stdint.h>

#include "kernels/cache.h"
#include "kernels/layout.h"
#include "kernels/params.h"
#include "kernels/step.h"

#define MAX_SHARDS 16

enum device_kind {
    DEVICE_CPU,
    DEVICE_CUDA,
};

/* The widest rows in any layer of a device's slice. Each may be 0 where the shape implies it. */
struct row_widths {
    uint32_t attended;         /* a mixer's result */
    uint32_t activated;        /* an MLP's channels */
    uint32_t projected;        /* the outputs of a matrix, with the modules stacked in it */
    uint32_t layer_inputs;     /* a token's, for all layers together */
    struct delta_params delta; /* of every DeltaNet layer */
};

struct device_config {
    enum device_kind kind;
    uint32_t ordinal; /* which GPU */
    uint32_t threads;
    uint32_t shard;  /* its place in a group of devices that each hold a slice of a model */
    uint32_t shards; /* the group's size; 0 or 1 for a device with the whole */
    struct model_shape shape; /* of its slice: heads, kv_heads and intermediate are divided */
    struct row_widths widest;
    enum dtype weight_dtype; /* on a GPU the same as page.dtype, which its activations use too */
    bool quantized;          /* some matrices are */
    bool permutes_inputs;    /* a quantized matrix may have an order */

    /* Dense projections that takes_fp8_activations() accepts see their input through fp8_round_row.
     * Adapters see it as it is. A GPU does this where it gains by it: see step_is_in_fp8. */
    bool fp8_activations;
    struct page_layout page;
    struct cache_layout cache;
    struct step_limits limits;
    float norm_epsilon;
    struct rope_table ropes[MAX_ROPES];
};

/* Hands out consecutive aligned parts of a block. With a NULL base it only adds up their sizes. */
struct carver {
    char *base;
    uint64_t used_bytes;
};

static inline void *carve(struct carver *carver, uint64_t count, uint64_t item_bytes)
{
    uint64_t start = carver->used_bytes;
    carver->used_bytes += round_up(count * item_bytes, DEVICE_ALIGNMENT);
    return carver->base ? carver->base + start : NULL;
}

/* Activations, logits and scratch: what a device holds besides weights and the pool. */
uint64_t device_workspace_bytes(const struct device_config *config);

/* The host memory that the shards of a group share, for device_join. */
uint64_t device_exchange_bytes(const struct device_config *config);
