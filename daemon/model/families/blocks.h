/* blocks.h - the blocks that families share, and the rows of the module table that they are made
 * of.
 *
 * A block goes to every layer that has no mixer, or no MLP, yet. Its sizes are those that the
 * family has put in the layer, or else the shape's.
 */
#pragma once

#include "model/model.h"

#define LAYER "model.layers.#."

/* Gives a layer a module. Layers share a row of the table where its path and shape are equal. */
void describe_module(struct model_config *model, uint32_t layer, struct module_spec spec);

/* The same for a linear module that may be quantized, and for a norm. */
void describe_projection(struct model_config *model, uint32_t layer, struct module_spec spec);
void describe_norm(struct model_config *model, uint32_t layer, enum site site, const char *path,
                   uint32_t width);

/* Gives the dense modules at a site another path. */
void describe_path(struct model_config *model, enum site site, const char *path);

/* Makes the dense modules at these consecutive sites the parts of one linear layer. All layers must
 * be alike there. */
void describe_fused(struct model_config *model, enum site first, enum site last, const char *path);

/* Adds a norm after each block, with Gemma's names for the norms of a layer. */
void describe_sandwich_norms(struct model_config *model);

/* The norms described so far multiply by 1 + weight. */
void describe_norms_as_offsets(struct model_config *model);

/* The embedding, the final norm and the head. It sets their factors and the layers' to 1. */
void describe_outer(struct model_config *model);

struct attention_options {
    bool qkv_bias;
    bool o_bias;
    bool qk_norm; /* of each head */
    bool gated;
    float scale; /* of the scores; 0 is one over the root of head_dim */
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
    bool optional_targets; /* PEFT reaches them only through target_parameters */
};

/* A router with gated MLPs for experts, and the norm before them. The router's softmax is over the
 * experts that it chose. */
void describe_experts(struct model_config *model, struct expert_names names);

/* For a family with other names: one layer's router, which makes its MLP a mixture, and the experts
 * that are parameters of the module `holder`. `like` has their flags. */
void describe_router(struct model_config *model, uint32_t layer, const char *path,
                     struct module_spec like);
void describe_fused_experts(struct model_config *model, uint32_t layer, const char *holder,
                            struct module_spec like);
