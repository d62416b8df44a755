/* cost.h - the least that a step has to read and to multiply, for the benchmarks' floors.
 *
 * Tokens are taken to choose their experts evenly and independently, as seeded routers do.
 */
#pragma once

#include "model/model.h"

/* Sequences that are alike: each brings `rows` rows, and has `position` tokens before them. */
struct batch_cost_input {
    uint32_t sequences;
    uint32_t rows;
    double position;
    uint32_t adapters; /* of rank BENCH_RANK on every linear layer, with equal shares of the rows */
    bool kv_in_fp8;
};

#define BENCH_RANK 16

struct cost {
    double weight_bytes;  /* with the head, but not the embedding or experts that nobody chose */
    double adapter_bytes; /* likewise */
    double cache_bytes;   /* KV within each layer's window; states, read and written */
    double gemm_operations;
    double fp8_operations;   /* those of the GEMMs whose weights are in FP8 */
    double last_operations;  /* those after the last mixer, which only outputs need */
    double mixer_operations; /* attention within each window, and the delta rule in chunks */
};

struct cost batch_cost(const struct model_config *model, struct batch_cost_input batch);
