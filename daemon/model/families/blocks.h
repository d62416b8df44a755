/* blocks.h - the blocks that families share. Each function gives every layer its block, and adds
 * the block's rows to the module table, with sizes from the model's shape. */
#pragma once

#include "model/model.h"

/* The embedding, the final norm and the head. */
void describe_outer(struct model_config *model);

struct attention_options {
    bool qkv_bias;
    bool o_bias;
    bool qk_norm; /* of each head */
};

/* Grouped-query attention, and the norm before it. */
void describe_attention(struct model_config *model, struct attention_options options);

/* A gated MLP, and the norm before it. */
void describe_dense_mlp(struct model_config *model, bool has_bias);

/* As checkpoints have them: "BLOCK.gate" is the router, and "BLOCK.experts.7.UP" a projection. */
struct expert_names {
    const char *block;
    const char *gate;
    const char *up;
    const char *down;
};

/* A router with gated MLPs for experts, and the norm before them. The router's softmax is over the
 * experts that it chose. */
void describe_experts(struct model_config *model, struct expert_names names);
