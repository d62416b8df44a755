/* gemma4.c - Gemma 4: wider heads in its full layers, and options that each size picks from: shared
 * KV, keys as values, per-layer inputs, and experts beside the MLP. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

/* ---- Attention */

/* transformers makes the last layer a full one, whatever layer_types says. */
static bool read_windows(const json_t *config, uint32_t window, struct model_config *model,
                         struct error *err)
{
    if (!config_read_window(config, 0, &window, model, err))
        return false;
    for (uint32_t layer = 5; layer < model->shape.layers; layer += 6)
        model->layers[layer].attention.window = 0;
    if (!config_read_layer_types(config, window, model, err))
        return false;
    model->layers[model->shape.layers - 1].attention.window = 0;
    return true;
}

static bool read_heads(const json_t *object, const char *width_key, const char *count_key,
                       struct attention_params *own, struct error *err)
{
    return json_read_count(object, width_key, 2, MAX_HEAD_DIM, &own->head_dim, err) &&
           (!count_key || json_read_count(object, count_key, 1, MAX_HEADS, &own->kv_heads, err)) &&
           (own->head_dim % 2 == 0 || fail(err, ERR_UNSUPPORTED, "%s must be even", width_key));
}

static bool read_overrides(json_t *overrides, struct model_config *model, struct error *err)
{
    const char *number = NULL, *key = NULL;
    json_t *settings = NULL, *unused = NULL;
    json_object_foreach (overrides, number, settings) {
        char *end = NULL;
        unsigned long layer = strtoul(number, &end, 10);
        if (!*number || *end || layer >= model->shape.layers || !json_is_object(settings))
            return fail(err, ERR_INVALID, "'%.40s' must be a layer's number, with an object",
                        number);
        json_object_foreach (settings, key, unused)
            if (strcmp(key, "head_dim") != 0 && strcmp(key, "num_key_value_heads") != 0)
                return fail(
                    err, ERR_UNSUPPORTED,
                    "it sets %.40s, and lorad takes only head_dim and num_key_value_heads there",
                    key);
        if (!read_heads(settings, "head_dim", "num_key_value_heads",
                        &model->layers[layer].attention, err))
            return false;
    }
    return true;
}

/* Layers of a type share their RoPE and may share KV, so they must be alike. */
static bool settle_heads(struct model_config *model, struct error *err)
{
    struct model_shape *shape = &model->shape;
    const struct attention_params *last[2] = {0};
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        const struct attention_params *own = &model->layers[layer].attention,
                                      *like = last[!own->window];
        if (like && (like->head_dim != own->head_dim || like->kv_heads != own->kv_heads))
            return fail(
                err, ERR_UNSUPPORTED,
                "per_layer_config gives layer %u other heads than the earlier layers of its type",
                layer);
        if (shape->heads % own->kv_heads != 0)
            return fail(err, ERR_INVALID,
                        "num_attention_heads (%u) must be a multiple of layer %u's KV heads (%u)",
                        shape->heads, layer, own->kv_heads);
        last[!own->window] = own;
        shape->head_dim = MAX(shape->head_dim, own->head_dim);
        shape->kv_heads = MAX(shape->kv_heads, own->kv_heads);
    }
    return true;
}

/* per_layer_config is the newer spelling of the two global keys. */
static bool read_attention(const json_t *config, struct model_config *model, struct error *err)
{
    json_t *overrides = json_object_get(config, "per_layer_config");
    bool keys_as_values = false;
    if (!json_read_bool(config, "attention_k_eq_v", &keys_as_values, err))
        return false;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        struct attention_params *own = &model->layers[layer].attention;
        bool is_global = !own->window && !overrides;
        own->head_dim = is_global ? 512 : model->shape.head_dim;
        own->kv_heads = model->shape.kv_heads;
        own->keys_as_values = keys_as_values && !own->window;
        own->norms_values = true;
        if (is_global &&
            !read_heads(config, "global_head_dim",
                        keys_as_values ? "num_global_key_value_heads" : NULL, own, err))
            return false;
    }
    return (read_overrides(overrides, model, err) || fail_context(err, "per_layer_config")) &&
           settle_heads(model, err);
}

/* The last layers read the KV of the last earlier one of their type. */
static bool read_sharing(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t layers = model->shape.layers, shared = 0;
    if (!json_read_count(config, "num_kv_shared_layers", 0, layers, &shared, err))
        return false;
    for (uint32_t layer = layers - shared; layer < layers; layer++) {
        struct attention_params *own = &model->layers[layer].attention;
        for (uint32_t earlier = 0; earlier < layers - shared; earlier++)
            if (model->layers[earlier].attention.window == own->window) {
                own->borrows = true;
                own->lender = earlier;
            }
        if (!own->borrows)
            return fail(err, ERR_INVALID,
                        "num_kv_shared_layers leaves no layer of layer %u's type to share its KV",
                        layer);
    }
    return true;
}

/* ---- The parts that only some sizes have */

static bool describe_layer_inputs(const json_t *config, struct model_config *model,
                                  struct error *err)
{
    uint32_t width = 256, vocab = 262144, hidden = model->shape.hidden,
             layers = model->shape.layers;
    if (!json_read_count(config, "hidden_size_per_layer_input", 0, MAX_INTERMEDIATE / layers,
                         &width, err))
        return false;
    if (!width)
        return true;
    if (!config_read_size(config, "vocab_size_per_layer_input", MAX_VOCAB, &vocab, err))
        return false;
    model->layer_input_width = width;
    // clang-format off
    describe_module(model, 0, (struct module_spec){MODULE_TABLE, .site = SITE_INPUTS_TABLE, .path = "model.embed_tokens_per_layer", vocab, layers * width});
    describe_projection(model, 0, (struct module_spec){.site = SITE_INPUTS_PROJECTION, .path = "model.per_layer_model_projection", hidden, layers * width});
    describe_norm(model, 0, SITE_INPUTS_NORM, "model.per_layer_projection_norm", width);
    for (uint32_t layer = 0; layer < layers; layer++) {
        describe_projection(model, layer, (struct module_spec){.site = SITE_INPUT_GATE, .path = LAYER "per_layer_input_gate", hidden, width});
        describe_projection(model, layer, (struct module_spec){.site = SITE_INPUT_OUTPUT, .path = LAYER "per_layer_projection", width, hidden});
        describe_norm(model, layer, SITE_INPUT_OUTPUT_NORM, LAYER "post_per_layer_input_norm", hidden);
    }
    // clang-format on
    return true;
}

/* The dense MLP becomes the mixture's shared expert. */
static bool describe_mixture(const json_t *config, struct model_config *model, struct error *err)
{
    struct model_shape *shape = &model->shape;
    bool enabled = false;
    if (!json_read_bool(config, "enable_moe_block", &enabled, err))
        return false;
    if (!enabled)
        return true;
    shape->intermediate = 0;
    if (!config_read_size(config, "moe_intermediate_size", MAX_INTERMEDIATE, &shape->intermediate,
                          err) ||
        !config_read_size(config, "num_experts", MAX_EXPERTS, &shape->experts, err) ||
        !config_read_size(config, "top_k_experts", shape->experts, &shape->active_experts, err))
        return false;
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        // clang-format off
        describe_router(model, layer, LAYER "router.proj", (struct module_spec){0});
        describe_fused_experts(model, layer, LAYER "experts", (struct module_spec){.optional_target = true});
        describe_module(model, layer, (struct module_spec){MODULE_PARAMETER, .site = SITE_ROUTER_NORM, .path = LAYER "router.scale", .outputs = shape->hidden});
        describe_module(model, layer, (struct module_spec){MODULE_PARAMETER, .site = SITE_EXPERT_SCALES, .path = LAYER "router.per_expert_scale", .outputs = shape->experts});
        describe_norm(model, layer, SITE_EXPERTS_NORM, LAYER "pre_feedforward_layernorm_2", shape->hidden);
        describe_norm(model, layer, SITE_EXPERTS_OUTPUT_NORM, LAYER "post_feedforward_layernorm_2", shape->hidden);
        describe_norm(model, layer, SITE_SHARED_OUTPUT_NORM, LAYER "post_feedforward_layernorm_1", shape->hidden);
        // clang-format on
    }
    return true;
}

/* ---- The whole */

/* With "vision" only an image's tokens see each other, and lorad takes no images. */
static bool check_options(const json_t *config, struct error *err)
{
    const char *bidirectional = "vision";
    if (json_field(config, "rope_scaling"))
        return fail(err, ERR_UNSUPPORTED, "rope_scaling is set, and Gemma 4 has rope_parameters");
    return json_read_string(config, "use_bidirectional_attention", &bidirectional, err) &&
           (strcmp(bidirectional, "vision") == 0 ||
            fail(err, ERR_UNSUPPORTED,
                 "use_bidirectional_attention is '%.40s', and lorad runs causal attention only",
                 bidirectional));
}

static bool describe_layers(const json_t *config, uint32_t window, struct model_config *model,
                            struct error *err)
{
    struct model_shape *shape = &model->shape;
    bool bias = false, doubles = false;
    double cap = 0;
    shape->intermediate = 9216;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE / 2, &shape->intermediate,
                          err) ||
        !check_options(config, err) || !read_windows(config, window, model, err) ||
        !read_attention(config, model, err) || !read_sharing(config, model, err) ||
        !json_read_bool(config, "attention_bias", &bias, err) ||
        !json_read_bool(config, "use_double_wide_mlp", &doubles, err) ||
        !json_read_number(config, "final_logit_softcapping", 1e-6, 1e30, &cap, err))
        return false;
    describe_outer(model);
    model->embedding_factor = sqrtf((float)shape->hidden);
    model->logit_cap = (float)cap;
    describe_attention(model, (struct attention_options){
                                  .qkv_bias = bias, .o_bias = bias, .qk_norm = true, .scale = 1});
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        struct layer *own = &model->layers[layer];
        own->mlp_width = shape->intermediate * (doubles && own->attention.borrows ? 2 : 1);
        describe_module(model, layer,
                        (struct module_spec){MODULE_PARAMETER, .site = SITE_LAYER_SCALE,
                                             .path = LAYER "layer_scalar", .outputs = 1});
    }
    describe_dense_mlp(model, false);
    describe_sandwich_norms(model);
    return true;
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    return describe_layers(config, 512, model, err) && describe_layer_inputs(config, model, err) &&
           describe_mixture(config, model, err);
}

static bool describe_unified(const json_t *config, struct model_config *model, struct error *err)
{
    return describe_layers(config, 1024, model, err);
}

// clang-format off
#define GEMMA4_DEFAULTS \
    .vocab = 262144, .heads = 8, .kv_heads = 4, .head_dim = 256, .norm_epsilon = 1e-6, \
    .rope_theta = 1e6, .sliding_rope_theta = 1e4, \
    .rope_parameters = "{\"full_attention\": {\"rope_type\": \"proportional\", \"rope_theta\": 1e6, " \
                       "\"partial_rotary_factor\": 0.25}}", \
    .glu = GLU_GELU_TANH, .tied_head = true, .wrapper_ties_head = true, .reads_per_layer_config = true
// clang-format on

const struct family gemma4_family = {
    .name = "gemma4_text",
    .wrapper = "gemma4",
    .max_positions = 131072,
    GEMMA4_DEFAULTS,
    .describe = describe,
};

const struct family gemma4_unified_family = {
    .name = "gemma4_unified_text",
    .wrapper = "gemma4_unified",
    .max_positions = 262144,
    GEMMA4_DEFAULTS,
    .describe = describe_unified,
};
