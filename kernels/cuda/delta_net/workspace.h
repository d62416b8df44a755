/* workspace.h - Gated DeltaNet's part of a GPU's metadata and workspace. Plain C.
 *
 * A short sequence goes through the rule row by row. A long one is cut into chunks, which end where
 * its spans do.
 */
#pragma once

#include "kernels/config.h"

/* The widest heads and convolution that the kernels take. Narrower ones are padded with zeros. */
#define DELTA_DIM 128
#define DELTA_TAPS 4

#define DELTA_CHUNK_ROWS 64

/* Room beyond what a step's rows fill. Sequences that find none go row by row. */
#define SPARE_DELTA_CHUNKS 16

struct chunked_sequence {
    struct step_spans spans;
    uint32_t first_chunk;
    uint32_t chunks;
};

struct delta_chunk {
    uint32_t first_row;
    uint32_t rows;
    uint32_t rows_before; /* of its sequence in this step */
    uint32_t from;        /* the state before those */
    uint32_t sequence;    /* among the chunked ones */
};

struct delta_lists {
    struct step_spans *recurrent; /* with a count of 0 in the padding of a graph's list */
    struct chunked_sequence *chunked;
    struct delta_chunk *chunks;
};

struct delta_counts {
    uint32_t recurrent;
    uint32_t chunked;
    uint32_t chunks;
};

struct delta_gate {
    float rate;
    float log2_decay;
};

/* What a chunk's rows give without the state, in f16. tiles.cuh has the layouts. */
struct key_tiles {
    uint16_t queries[DELTA_CHUNK_ROWS * DELTA_DIM];
    uint16_t keys[DELTA_CHUNK_ROWS * DELTA_DIM];
};

struct rule_tiles {
    uint16_t writes[DELTA_CHUNK_ROWS * DELTA_CHUNK_ROWS];
    uint16_t reads[DELTA_CHUNK_ROWS * DELTA_CHUNK_ROWS];
    float decays[DELTA_CHUNK_ROWS]; /* from the chunk's start, the row's own included */
};

/* Half of a head's values, and later of its results. */
struct value_tile {
    uint16_t values[DELTA_CHUNK_ROWS * DELTA_DIM / 2];
};

struct delta_workspace {
    void *z;                   /* W x, while gemm_output has that of q, k and v */
    void *low;                 /* for z, b and a */
    float *raw_gates;          /* W x of b and a */
    struct delta_gate *gates;  /* [row][value head] */
    uint32_t *history_reads;   /* [sequence][q | k][key head], 0 between kernels */
    struct key_tiles *keys;    /* [chunk][key head] */
    struct rule_tiles *rules;  /* [chunk][value head] */
    struct value_tile *values; /* [chunk][value head][half] */
};

static inline uint32_t most_delta_chunks(const struct device_config *config)
{
    return config->widest.delta.value_heads
               ? config->limits.rows / DELTA_CHUNK_ROWS + SPARE_DELTA_CHUNKS
               : 0;
}

static inline struct delta_lists carve_delta_lists(struct carver *block,
                                                   const struct device_config *config)
{
    uint32_t chunks = most_delta_chunks(config), sequences = chunks ? config->limits.sequences : 0;
    struct delta_lists lists;
    lists.recurrent = (struct step_spans *)carve(block, sequences, sizeof *lists.recurrent);
    lists.chunked = (struct chunked_sequence *)carve(block, chunks, sizeof *lists.chunked);
    lists.chunks = (struct delta_chunk *)carve(block, chunks, sizeof *lists.chunks);
    return lists;
}

/* Besides its result, a GEMM needs `partial_bytes` for partial sums and `low_bytes` for A x. */
static inline struct delta_workspace carve_delta_workspace(struct carver *block,
                                                           const struct device_config *config,
                                                           uint64_t partial_bytes,
                                                           uint64_t low_bytes)
{
    const struct delta_params *params = &config->widest.delta;
    uint64_t rows = config->limits.rows, heads = params->value_heads;
    uint64_t chunks = most_delta_chunks(config);
    uint64_t z_bytes = rows * round_up(heads * params->value_dim, MATRIX_ROW_GROUP) *
                       dtype_bytes(config->weight_dtype);
    struct delta_workspace space;
    space.z = carve(block, heads > 0, z_bytes + partial_bytes);
    space.low = carve(block, heads > 0, low_bytes);
    space.raw_gates =
        (float *)carve(block, rows * round_up(2 * heads, MATRIX_ROW_GROUP), sizeof(float));
    space.gates = (struct delta_gate *)carve(block, rows * heads, sizeof *space.gates);
    space.history_reads = (uint32_t *)carve(
        block, 2ULL * config->limits.sequences * params->key_heads, sizeof(uint32_t));
    space.keys = (struct key_tiles *)carve(block, chunks * params->key_heads, sizeof *space.keys);
    space.rules = (struct rule_tiles *)carve(block, chunks * heads, sizeof *space.rules);
    space.values = (struct value_tile *)carve(block, 2 * chunks * heads, sizeof *space.values);
    return space;
}
