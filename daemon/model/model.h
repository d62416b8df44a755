/* model.h - a base model as its config.json describes it. Plain data, so it can go to a worker.
 *
 * A family's file fills in the layers and the module table. Checkpoints, adapters and shards learn
 * every name and shape from that table, so they are the same code for all families.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/config.h"
#include "kernels/layout.h"
#include "kernels/quant.h"

#define MODULE_PATH_BYTES 64

/* How a checkpoint stores quantized weights. */
enum packing {
    PACKING_NONE, /* it doesn't; --quantize may quantize them as they load */
    PACKING_GPTQ,
    PACKING_GPTQ_V2,
    PACKING_AWQ,
    PACKING_BNB_NF4,
    PACKING_BNB_INT8,
    PACKING_BYTES,
    PACKING_MXFP4,
};

/* Only the layers' projections are ever quantized. */
struct quantization {
    char method[24]; /* quant_method, or empty */
    enum packing packing;
    struct quant_format quant;
    uint32_t scale_rows;        /* of the checkpoint that share a scale */
    uint64_t specs[MAX_LAYERS]; /* a bit for each quantized spec, which covers all its experts */
    bool unpacks;               /* some projection is stored quantized but runs as plain weights */
    bool fp8_activations;       /* the checkpoint, or --quantize, asks for them */
};

/* A layer is a mixer, which looks at earlier tokens, and then an MLP. Each is a block. */
enum block {
    BLOCK_UNSET,
    BLOCK_ATTENTION,
    BLOCK_DELTA_NET,
    BLOCK_DENSE_MLP,
    BLOCK_EXPERTS,
};

struct layer {
    enum block mixer;
    enum block mlp;
    struct attention_params attention; /* only the mixer's own is filled in */
    struct delta_params delta;
    uint32_t mlp_width; /* of the dense MLP, or of a mixture's shared expert */
    enum glu glu;
    struct glu_clamp clamp;
    float residual_factor; /* of each block's result */
};

enum module_kind {
    MODULE_ABSENT, /* this model has no such module */
    MODULE_LINEAR,
    MODULE_TABLE,
    MODULE_NORM,
    MODULE_CONVOLUTION, /* depthwise: its weight is [outputs, 1, inputs] */
    MODULE_PARAMETER,   /* a vector, whose tensor has the path for its whole name */
};

/* What the shards divide among them. */
enum shard_cut {
    CUT_NOTHING,
    CUT_OUTPUTS,
    CUT_INPUTS, /* they then add up their results */
};

/* A row of the module table. It stands for one module in each of its layers, or for one in each
 * expert there. Where layers differ in a module's shape, each shape has a row. In its paths, the
 * first # is the layer's number and the second the expert's. */
struct module_spec {
    enum module_kind kind;
    uint32_t site; /* what the kernels use it for: an enum site, or an outer module's index */
    bool outer;    /* it lies before or after the layers */
    bool per_expert;
    char path[MODULE_PATH_BYTES];
    uint32_t inputs;
    uint32_t outputs;
    bool has_bias;
    bool stacked;

    /* Its source is as gpt-oss has it: the modules take turns at the rows, each expert's matrix is
     * transposed unless it is quantized, and the source's name with "_bias" holds the biases. */
    bool interleaved;

    /* Empty, or the parameter in which transformers keeps the weight, where that is no linear
     * layer. A checkpoint may hold it in place of the module, and PEFT's target_parameters names
     * it. It is [source_rows, inputs] with the module from first_row on, and one such for each
     * expert. */
    char source[MODULE_PATH_BYTES];

    /* With no source, these say that the module is some rows of a fused linear layer, such as
     * qkv_proj. Its parts have one path and no bias, and follow each other in the table. */
    uint32_t source_rows;
    uint32_t first_row;

    /* Empty, or Tinker's name for it, which stands for the modules of all experts at once. */
    char alias[MODULE_PATH_BYTES];

    enum shard_cut cut;
    uint32_t cut_head;    /* the width of a head if cuts fall between heads, or 0 */
    bool quantizable;     /* by --quantize; a quantized checkpoint decides for itself */
    bool default_target;  /* PEFT adapts it when target_modules is unset */
    bool optional_target; /* PEFT's target_modules misses it, though other trainers' reach it */
    bool adds_one;        /* a norm that multiplies by 1 + weight */

    uint32_t slot;                    /* of an extra site, for extra_module */
    uint64_t layers[MAX_LAYERS / 64]; /* a bit for each layer that has it */
};

#define MAX_SPECS 64 /* one for each bit in struct quantization */

struct model_config {
    char family[24]; /* config.json's model_type */
    bool wrappable;  /* the family also comes inside a wrapper, beside a vision tower */
    bool wrapped;    /* this checkpoint does */
    struct model_shape shape;
    enum dtype stored_dtype; /* holds every weight of the checkpoint exactly */
    uint32_t max_positions;  /* the context it supports, position scaling included */
    float norm_epsilon;
    bool tied_head;
    struct layer layers[MAX_LAYERS];
    struct module_spec specs[MAX_SPECS];
    uint32_t spec_count;
    struct rope_table ropes[MAX_ROPES];
    uint32_t short_context; /* longrope: longer sequences take the second table; or 0 */
    float embedding_factor;
    float logit_factor;
    float logit_cap; /* or 0 */
    uint32_t
        layer_input_width; /* or 0; with it, each layer has a third block that takes its input */
    struct quantization quantization;
};

/* One module. Modules are numbered as kernels/layout.h says. */
struct module_info {
    enum module_kind kind;
    char path[MODULE_PATH_BYTES]; /* as transformers names it: "model.layers.3.self_attn.q_proj" */
    uint32_t inputs;              /* the vocabulary for the embedding; 0 for a norm */
    uint32_t outputs;             /* the vocabulary for the head */
    bool has_bias;
    bool stacked; /* its matrix lies under the one before it, as k and v do under q */
    bool quantized;
    uint32_t layer;
    uint32_t expert;
    uint32_t spec; /* its row of the table; for an absent module, a row of zeros */
};

/* For a module below module_count(). */
struct module_info model_module(const struct model_config *model, uint32_t module);

/* Whether the model has a spec's module in that layer and expert, and if so its number. */
bool model_find_module(const struct model_config *model, const struct module_spec *spec,
                       uint32_t layer, uint32_t expert, uint32_t *module);

/* The same for whichever spec has that site in the layer. Of the experts' it finds none. */
bool model_find_site(const struct model_config *model, uint32_t layer, enum site site,
                     uint32_t *module);

/* Writes a spec's path or source with a module's numbers. */
void model_spell_path(const char *pattern, const struct module_info *info,
                      char out[MODULE_PATH_BYTES]);
