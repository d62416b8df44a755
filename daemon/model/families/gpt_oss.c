/* gpt_oss.c - gpt-oss: attention with sinks, and experts with biases and a clamped activation. */
#include <stdio.h>
#include <string.h>

#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool read_windows(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t window = 128;
    if (!config_read_window(config, 0, &window, model, err))
        return false;
    for (uint32_t layer = 1; layer < model->shape.layers; layer += 2)
        model->layers[layer].attention.window = 0;
    return config_read_layer_types(config, window, model, err);
}

static void add_layer(struct model_config *model, uint32_t layer, struct glu_clamp clamp)
{
    const struct model_shape *shape = &model->shape;
    // clang-format off
    describe_module(model, layer, (struct module_spec){MODULE_PARAMETER, .site = SITE_SINKS, .path = LAYER "self_attn.sinks", .outputs = shape->heads, .cut = CUT_OUTPUTS, .cut_head = 1});
    describe_router(model, layer, LAYER "mlp.router", (struct module_spec){.has_bias = true, .optional_target = true});
    describe_fused_experts(model, layer, LAYER "mlp.experts", (struct module_spec){.has_bias = true, .interleaved = true, .optional_target = true});
    // clang-format on
    describe_norm(model, layer, SITE_MLP_NORM, LAYER "post_attention_layernorm", shape->hidden);
    model->layers[layer].clamp = clamp;
}

/* Tinker has "attn" for "self_attn". */
static void add_aliases(struct model_config *model)
{
    for (struct module_spec *spec = model->specs; spec->kind != MODULE_ABSENT; spec++)
        if (!spec->outer && spec->site <= SITE_O)
            snprintf(spec->alias, sizeof spec->alias, LAYER "attn%.8s", strrchr(spec->path, '.'));
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    struct model_shape *shape = &model->shape;
    bool bias = true;
    double limit = 7, slope = 1.702;
    shape->intermediate = 2880;
    shape->experts = 128;
    shape->active_experts = 4;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &shape->intermediate,
                          err) ||
        !config_read_experts(config, "num_local_experts", "num_experts", shape, err) ||
        !read_windows(config, model, err) ||
        !json_read_bool(config, "attention_bias", &bias, err) ||
        !json_read_number(config, "swiglu_limit", 1e-6, 1e30, &limit, err) ||
        !json_read_number(config, "swiglu_alpha", 1e-6, 1e6, &slope, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){.qkv_bias = bias, .o_bias = bias});
    add_aliases(model);
    for (uint32_t layer = 0; layer < shape->layers; layer++)
        add_layer(model, layer, (struct glu_clamp){(float)limit, (float)slope});
    return true;
}

const struct family gpt_oss_family = {
    .name = "gpt_oss",
    .vocab = 201088,
    .heads = 64,
    .kv_heads = 8,
    .head_dim = 64,
    .max_positions = 131072,
    .norm_epsilon = 1e-5,
    .rope_theta = 150000,
    .rope_parameters = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, "
                       "\"original_max_position_embeddings\": 4096}",
    .glu = GLU_CLAMPED,
    .describe = describe,
};
