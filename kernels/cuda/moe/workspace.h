/* workspace.h - the part of a GPU's workspace that only a mixture of experts has.
 *
 * A slot is one row in one of its experts. Slots are sorted by expert and then by row, so each
 * expert has a run of them, in which rows with the same adapters are still neighbours. A row's
 * turns are its experts in the order of their numbers.
 */
#pragma once

#include "kernels/config.h"

/* Routing takes this many rows together, so that a word has a bit for each. */
#define ROUTED_ROWS 32

/* Consecutive slots of one expert. */
struct row_tile {
    uint32_t first_row;
    uint32_t rows; /* 0 in the padding */
    uint32_t expert;
};

struct expert_choice {
    uint32_t expert;
    uint32_t slot;
    float share;
};

/* The metadata for a layer's experts, which the device writes itself. */
struct cuda_routing {
    float *logits;                 /* [row][expert, padded as a matrix's rows] */
    float *shared_logits;          /* [row][8]: the first is the shared expert's gate */
    struct expert_choice *choices; /* [row][turn] */
    uint32_t *takers;              /* [ROUTED_ROWS rows][expert]: a bit for each that chose it */
    uint32_t *first_slots;         /* of each expert, and then the number of slots */
    uint32_t *slot_rows;
    uint32_t *slot_turns;
    uint32_t *slot_experts;
    struct row_tile *short_tiles; /* for project_tiles */
    struct row_tile *tiles;       /* for mma.cu */
    uint32_t *tiles_done;         /* 0 between kernels */
    void *low;                    /* weight * scale * A x: [row][turn][band][gate | up][rank] */
};

/* Activations, with one row for each row of the step. */
struct mixture_rows {
    void *router_input; /* these two where they are not `normed` */
    void *experts_input;
    void *shared_activated;
    void *shared_output; /* with room for a GEMM's partial sums */
    void *mixed;
};

static inline struct cuda_routing carve_routing(struct carver *block,
                                                const struct device_config *config)
{
    const struct model_shape *shape = &config->shape;
    uint64_t rows = shape->experts ? config->limits.rows : 0, slots = rows * shape->active_experts;
    uint64_t row_bands = shape->experts ? (uint64_t)config->limits.bands * TILE_ROWS : 0;
    struct cuda_routing routing;
    routing.logits =
        (float *)carve(block, rows * round_up(shape->experts, MATRIX_ROW_GROUP), sizeof(float));
    routing.shared_logits = (float *)carve(block, rows, 8 * sizeof(float));
    routing.choices = (struct expert_choice *)carve(block, slots, sizeof *routing.choices);
    routing.takers =
        (uint32_t *)carve(block, divide_up(rows, ROUTED_ROWS) * shape->experts, sizeof(uint32_t));
    routing.first_slots = (uint32_t *)carve(block, shape->experts + (rows > 0), sizeof(uint32_t));
    routing.slot_rows = (uint32_t *)carve(block, slots, sizeof(uint32_t));
    routing.slot_turns = (uint32_t *)carve(block, slots, sizeof(uint32_t));
    routing.slot_experts = (uint32_t *)carve(block, slots, sizeof(uint32_t));
    routing.short_tiles = (struct row_tile *)carve(block, slots, sizeof(struct row_tile));
    routing.tiles = (struct row_tile *)carve(block, slots, sizeof(struct row_tile));
    routing.tiles_done = (uint32_t *)carve(block, slots + rows, sizeof(uint32_t));

    /* The shared expert has the turn after the last. */
    routing.low = carve(block, row_bands * (shape->active_experts + 1),
                        2ULL * TILE_ROWS * dtype_bytes(config->weight_dtype));
    return routing;
}

static inline struct mixture_rows
carve_mixture_rows(struct carver *block, const struct device_config *config, uint64_t partial_sums)
{
    uint64_t rows = config->shape.experts ? config->limits.rows : 0;
    uint64_t element = dtype_bytes(config->weight_dtype);
    uint64_t values = rows * round_up(config->shape.hidden, MATRIX_ROW_GROUP);
    struct mixture_rows own;
    own.router_input = carve(block, values, element);
    own.experts_input = carve(block, values, element);
    own.shared_activated = carve(block, rows * config->widest.activated, element);
    own.shared_output = carve(block, values + (rows ? partial_sums : 0), element);
    own.mixed = carve(block, values, element);
    return own;
}
