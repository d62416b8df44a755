/* model.h - a base model as its config.json describes it. Plain data, so it can go to a worker. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/codes.h"
#include "kernels/config.h"
#include "kernels/layout.h"

#define MAX_LAYERS 256

#define MODULE_PATH_BYTES 64

/* How a checkpoint stores quantized weights. */
enum packing {
    PACKING_NONE, /* it doesn't: any codes are made while it loads */
    PACKING_GPTQ,
    PACKING_GPTQ_V2,
    PACKING_AWQ,
    PACKING_BNB_NF4,
    PACKING_BNB_INT8,
    PACKING_BYTES,
};

/* Only the layers' projections are ever quantized. */
struct quantization {
    char method[24]; /* quant_method, or empty */
    enum packing packing;
    struct coding coding;
    uint32_t scale_rows;        /* of the checkpoint that share a scale */
    uint16_t sites[MAX_LAYERS]; /* a bit for each quantized site, which covers all its experts */
    bool unpacks;               /* some projection is stored quantized but runs as plain weights */
};

struct model_config {
    char family[16]; /* config.json's model_type */
    struct model_shape shape;
    enum dtype stored_dtype; /* holds every weight of the checkpoint exactly */
    uint32_t max_positions;  /* the context it supports, position scaling included */
    float norm_epsilon;
    bool tied_head;
    bool qkv_bias;
    bool o_bias;
    bool mlp_bias;
    bool qk_norm;
    uint32_t windows[MAX_LAYERS];             /* each layer's sliding window, or 0 */
    float rope_frequencies[MAX_HEAD_DIM / 2]; /* as in struct device_config */
    float rope_scale;
    struct quantization quantization;
};

enum module_kind {
    MODULE_ABSENT, /* this model has no such module */
    MODULE_LINEAR,
    MODULE_TABLE,
    MODULE_NORM,
};

struct module_info {
    enum module_kind kind;
    char path[MODULE_PATH_BYTES]; /* as transformers names it: "model.layers.3.self_attn.q_proj" */
    uint32_t inputs;              /* the vocabulary for the embedding; 0 for a norm */
    uint32_t outputs;             /* the vocabulary for the head */
    bool has_bias;
    bool stacked; /* its matrix lies under the one before it, as k and v do under q */
    bool quantized;
    uint32_t layer; /* these two from MODULE_FIRST_LAYER on */
    enum site site;
};

/* For a module below module_count(). */
struct module_info model_module(const struct model_config *model, uint32_t module);

/* The outputs of a module and of those stacked under it. */
uint32_t model_stacked_outputs(const struct model_config *model, uint32_t module);
