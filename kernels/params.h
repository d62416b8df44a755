/* params.h - what differs between layers and between families, as the kernels are told it.
 *
 * A family's description holds these for the whole model, and a shard's has its own counts of heads
 * and channels. daemon/model/gpu_support.c says which values the CUDA back end can run.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/dtype.h"

#define MAX_HEAD_DIM 512
#define MAX_ROPES 2
#define NO_ROPE UINT32_MAX

/* For i below `pairs`, elements i and i + pairs of a head turn by the f32 product of the position
 * and frequency i, and are multiplied by the scale. The rest of the head stays as it is. */
struct rope_table {
    uint32_t pairs; /* 0 for a table that is not in use */
    float scale;
    float frequencies[MAX_HEAD_DIM / 2];
};

/* Queries are multiplied by 1 + beta * ln(1 + floor(position / span)), unless span is 0. */
struct query_growth {
    float beta;
    uint32_t span;
};

struct attention_params {
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t window; /* the sliding window, or 0 */
    uint32_t rope;   /* which table, or NO_ROPE */
    float scale;     /* of the scores */
    bool gated;      /* q has a gate after each head's query, as wide as that */
    struct query_growth growth;
    bool keys_as_values; /* there is no v: k stands for it, as it is before its norm and RoPE */
    bool norms_values;   /* each head of v is normed, without a weight */
    bool borrows;        /* there is only q, and the KV is that of the earlier layer `lender` */
    uint32_t lender;
};

/* Gated DeltaNet. Value head h uses key head h / (value_heads / key_heads). */
struct delta_params {
    uint32_t key_heads;
    uint32_t value_heads;
    uint32_t key_dim;
    uint32_t value_dim;
    uint32_t conv_width;
};

/* All q, then all k, then all v: what goes through the convolution. */
SHARED_INLINE uint32_t delta_channels(const struct delta_params *delta)
{
    return 2 * delta->key_heads * delta->key_dim + delta->value_heads * delta->value_dim;
}

/* A sequence's state is f32. It has a matrix [key_dim][value_dim] for each value head, and the
 * convolution's last inputs, as [conv_width - 1][CONV_CHANNELS] for each run of that many. */
#define CONV_CHANNELS 128

/* What a gated MLP makes of gate and up. */
enum glu {
    GLU_SILU,      /* silu(gate) * up */
    GLU_GELU_TANH, /* gelu(gate) * up, with GELU's tanh approximation */
    GLU_CLAMPED,   /* g * sigmoid(slope * g) * (u + 1): see struct glu_clamp */
};

/* g is gate but at most the limit, and u is up within the limit either way. */
struct glu_clamp {
    float limit;
    float slope;
};
