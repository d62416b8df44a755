/* workspace.h - the CPU back end's activations and scratch, cut from one block.
 *
 * The daemon measures the block with the same function that the back end cuts it with.
 */
#pragma once

#include "kernels/config.h"

/* Q, K and V are the most modules that one matrix stacks. */
#define CPU_MAX_STACKED 3

/* What the kernels need to know of a row, gathered once for each step. */
struct cpu_row {
    const uint32_t *pages[KV_GROUPS]; /* its sequence's, from these blocks on */
    uint32_t first_blocks[KV_GROUPS];
    const struct step_segment *segment; /* or NULL */
    uint32_t position;
    bool is_long; /* it takes the second RoPE table in place of the first */
};

/* One band of a term's ranks on up to TILE_ROWS rows: the unit that limits.bands counts. */
struct cpu_shrink {
    uint32_t term;
    uint32_t band;
    uint32_t first_row;
    uint32_t rows;
};

#define CPU_SHRINK_VALUES ((uint64_t)TILE_ROWS * TILE_ROWS)

/* The rows that go through a projection: all of a step's, its outputs' or one expert's. */
struct cpu_batch {
    uint32_t rows;
    uint32_t segment_count;
    uint32_t shrink_count;
    struct step_segment *segments;
    struct cpu_shrink *shrinks;
    uint32_t *first_shrink; /* for each term; from there they run [group of rows][band] */
};

struct cpu_workspace {
    float *residual;
    float *normed;
    float *queries;
    float *attended;
    float *activated;
    float *logits;

    float *projected; /* rows x cpu_projected_stride: a projection before its kernel uses it */
    float *gathered;  /* outputs x hidden: the head's input */
    float *turns;     /* rows x cpu_turn_count */
    float *low;       /* [shrink][stacked module][row][rank]: weight * scale * A x */
    struct cpu_row *rows;
    struct cpu_batch all_rows;
    struct cpu_batch output_rows;

    float *base_input; /* a projection's input in its matrix's order, or rounded to FP8 */

    float *delta_gates;  /* rows x cpu_gate_stride: DeltaNet's b, then its a */
    float *layer_inputs; /* rows x widest.layer_inputs */

    /* A mixture's, which take no room in a dense model. */
    float *shares;         /* rows x cpu_share_stride: each expert's part in a row */
    float *mixed;          /* rows x hidden: the sum of the experts so far */
    float *routed;         /* rows x hidden: one expert's input */
    uint32_t *routed_rows; /* which of the step's rows those are */
    struct cpu_batch expert_rows;

    /* The sampler's, each threads x limits.vocab. */
    uint32_t *candidate_tokens;
    float *candidate_scores;
    float *candidate_weights;
    float *candidate_keys;
};

static inline uint32_t cpu_thread_count(const struct device_config *config)
{
    return config->threads ? config->threads : 1;
}

static inline uint64_t cpu_wider(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t cpu_widest_attended(const struct device_config *config)
{
    return cpu_wider((uint64_t)config->shape.heads * config->shape.head_dim,
                     config->widest.attended);
}

static inline uint64_t cpu_widest_activated(const struct device_config *config)
{
    return cpu_wider(config->shape.intermediate, config->widest.activated);
}

static inline uint64_t cpu_projected_stride(const struct device_config *config)
{
    const struct model_shape *shape = &config->shape;
    uint64_t qkv = (shape->heads + 2ULL * shape->kv_heads) * shape->head_dim;
    uint64_t implied = cpu_wider(cpu_wider(qkv, 2ULL * shape->intermediate), shape->hidden);
    return round_up(cpu_wider(implied, config->widest.projected), MATRIX_ROW_GROUP);
}

/* A row's cosines and sines for the first `tables` of RoPE. */
static inline uint64_t cpu_turn_count(const struct device_config *config, uint32_t tables)
{
    uint64_t count = 0;
    for (uint32_t i = 0; i < tables; i++)
        count += 2ULL * config->ropes[i].pairs;
    return count;
}

static inline uint64_t cpu_share_stride(const struct model_shape *shape)
{
    return round_up(shape->experts, MATRIX_ROW_GROUP);
}

static inline uint64_t cpu_gate_stride(const struct device_config *config)
{
    return round_up(2ULL * config->widest.delta.value_heads, MATRIX_ROW_GROUP);
}

static inline uint64_t cpu_widest_input(const struct device_config *config)
{
    return cpu_wider(cpu_wider(cpu_widest_attended(config), cpu_widest_activated(config)),
                     config->shape.hidden);
}

static inline void cpu_carve_batch(struct carver *carver, const struct step_limits *limits,
                                   struct cpu_batch *batch)
{
    batch->segments = carve(carver, limits->sequences, sizeof *batch->segments);
    batch->shrinks = carve(carver, limits->bands, sizeof *batch->shrinks);
    batch->first_shrink = carve(carver, limits->terms, sizeof *batch->first_shrink);
}

/* Points `work` into the block at `base`, which may be NULL, and returns the block's size. */
static inline uint64_t cpu_carve_workspace(const struct device_config *config, void *base,
                                           struct cpu_workspace *work)
{
    const struct model_shape *shape = &config->shape;
    const struct step_limits *limits = &config->limits;
    uint64_t rows = limits->rows, outputs = limits->outputs;
    uint64_t candidates = (uint64_t)cpu_thread_count(config) * limits->vocab;
    struct carver carver = {.base = base};

    work->residual = carve(&carver, rows * shape->hidden, sizeof(float));
    work->normed = carve(&carver, rows * shape->hidden, sizeof(float));
    work->queries = carve(&carver, rows * shape->heads * shape->head_dim, sizeof(float));
    work->attended = carve(&carver, rows * cpu_widest_attended(config), sizeof(float));
    work->activated = carve(&carver, rows * cpu_widest_activated(config), sizeof(float));
    work->logits = carve(&carver, outputs * limits->vocab, sizeof(float));

    work->projected = carve(&carver, rows * cpu_projected_stride(config), sizeof(float));
    work->gathered = carve(&carver, outputs * shape->hidden, sizeof(float));
    work->turns = carve(&carver, rows * cpu_turn_count(config, MAX_ROPES), sizeof(float));
    work->low = carve(&carver, CPU_SHRINK_VALUES * CPU_MAX_STACKED * limits->bands, sizeof(float));
    work->rows = carve(&carver, rows, sizeof *work->rows);
    cpu_carve_batch(&carver, limits, &work->all_rows);
    cpu_carve_batch(&carver, limits, &work->output_rows);
    if (config->permutes_inputs || config->fp8_activations)
        work->base_input = carve(&carver, rows * cpu_widest_input(config), sizeof(float));
    work->delta_gates = carve(&carver, rows * cpu_gate_stride(config), sizeof(float));
    work->layer_inputs = carve(&carver, rows * config->widest.layer_inputs, sizeof(float));
    if (shape->experts) {
        work->shares = carve(&carver, rows * cpu_share_stride(shape), sizeof(float));
        work->mixed = carve(&carver, rows * shape->hidden, sizeof(float));
        work->routed = carve(&carver, rows * shape->hidden, sizeof(float));
        work->routed_rows = carve(&carver, rows, sizeof *work->routed_rows);
        cpu_carve_batch(&carver, limits, &work->expert_rows);
    }

    work->candidate_tokens = carve(&carver, candidates, sizeof(uint32_t));
    work->candidate_scores = carve(&carver, candidates, sizeof(float));
    work->candidate_weights = carve(&carver, candidates, sizeof(float));
    work->candidate_keys = carve(&carver, candidates, sizeof(float));
    return carver.used_bytes;
}

static inline uint64_t cpu_workspace_bytes(const struct device_config *config)
{
    struct cpu_workspace unused;
    return cpu_carve_workspace(config, NULL, &unused);
}
