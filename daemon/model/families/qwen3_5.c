/* qwen3_5.c - Qwen3.5, 3.6 and 3.8: Gated DeltaNet layers among gated attention, with a dense MLP
 * or with experts and a shared one. */
#include <string.h>

#include "base/memory.h"
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

#define MAX_CONV_WIDTH 16

static bool read_delta_params(const json_t *config, struct delta_params *own, struct error *err)
{
    *own = (struct delta_params){16, 32, .key_dim = 128, .value_dim = 128, .conv_width = 4};
    return json_read_count(config, "linear_num_key_heads", 1, MAX_HEADS, &own->key_heads, err) &&
           json_read_count(config, "linear_num_value_heads", 1, MAX_HEADS, &own->value_heads,
                           err) &&
           json_read_count(config, "linear_key_head_dim", 1, MAX_HEAD_DIM, &own->key_dim, err) &&
           json_read_count(config, "linear_value_head_dim", 1, MAX_HEAD_DIM, &own->value_dim,
                           err) &&
           json_read_count(config, "linear_conv_kernel_dim", 2, MAX_CONV_WIDTH, &own->conv_width,
                           err) &&
           (own->value_heads % own->key_heads == 0 ||
            fail(err, ERR_INVALID,
                 "linear_num_value_heads (%u) must be a multiple of linear_num_key_heads (%u)",
                 own->value_heads, own->key_heads));
}

/* transformers ignores these keys, and other programs would compute something else with them. */
static bool check_gates(const json_t *config, struct error *err)
{
    const char *gate = "silu";
    if (json_is_false(json_field(config, "attn_output_gate")))
        return fail(err, ERR_UNSUPPORTED,
                    "attn_output_gate is false, and lorad runs this family with the gate only");
    return json_read_string(config, "output_gate_type", &gate, err) &&
           (strcmp(gate, "silu") == 0 || strcmp(gate, "swish") == 0 ||
            fail(err, ERR_UNSUPPORTED, "output_gate_type '%.40s' is not supported; lorad runs silu",
                 gate));
}

/* Shards cut everything between heads, but for the convolution, which a worker cuts as q, k and v.
 */
static void add_delta_net(struct model_config *model, uint32_t layer, struct delta_params own)
{
    uint32_t hidden = model->shape.hidden, channels = delta_channels(&own), heads = own.value_heads;
    uint32_t keys = own.key_heads * own.key_dim, values = heads * own.value_dim;
#define PATH LAYER "linear_attn."
    /* An error in b or a adds up over all later tokens, and they are tiny: they are not
     * quantizable. */
    const struct module_spec modules[] = {
        // clang-format off
        {MODULE_LINEAR, .site = SITE_Q, .path = PATH "in_proj_qkv", hidden, keys, .source_rows = channels, 0, .alias = PATH "in_proj_q", CUT_OUTPUTS, own.key_dim, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_K, .path = PATH "in_proj_qkv", hidden, keys, .stacked = true, .source_rows = channels, keys, .alias = PATH "in_proj_k", CUT_OUTPUTS, own.key_dim, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_V, .path = PATH "in_proj_qkv", hidden, values, .stacked = true, .source_rows = channels, 2 * keys, .alias = PATH "in_proj_v", CUT_OUTPUTS, own.value_dim, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_O, .path = PATH "out_proj", values, hidden, .cut = CUT_INPUTS, own.value_dim, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_DELTA_Z, .path = PATH "in_proj_z", hidden, values, .cut = CUT_OUTPUTS, own.value_dim, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_DELTA_B, .path = PATH "in_proj_b", hidden, heads, .cut = CUT_OUTPUTS, 1},
        {MODULE_LINEAR, .site = SITE_DELTA_A, .path = PATH "in_proj_a", hidden, heads, .stacked = true, .cut = CUT_OUTPUTS, 1},
        {MODULE_CONVOLUTION, .site = SITE_DELTA_CONV, .path = PATH "conv1d", own.conv_width, channels},
        {MODULE_PARAMETER, .site = SITE_DELTA_A_LOG, .path = PATH "A_log", .outputs = heads, .cut = CUT_OUTPUTS, 1},
        {MODULE_PARAMETER, .site = SITE_DELTA_DT_BIAS, .path = PATH "dt_bias", .outputs = heads, .cut = CUT_OUTPUTS, 1},
        {MODULE_NORM, .site = SITE_DELTA_NORM, .path = PATH "norm", .outputs = own.value_dim},
        // clang-format on
    };
    for (size_t i = 0; i < COUNT_OF(modules); i++)
        describe_module(model, layer, modules[i]);
    describe_norm(model, layer, SITE_ATTENTION_NORM, LAYER "input_layernorm", hidden);
    model->layers[layer].mixer = BLOCK_DELTA_NET;
    model->layers[layer].delta = own;
}

static bool describe_mixers(const json_t *config, struct model_config *model, struct error *err)
{
    struct delta_params delta;
    uint32_t interval = 4;
    bool bias = false;
    const json_t *types = json_field(config, "layer_types");
    if (!read_delta_params(config, &delta, err) || !check_gates(config, err) ||
        !json_read_bool(config, "attention_bias", &bias, err) ||
        (!types &&
         !json_read_count(config, "full_attention_interval", 1, UINT32_MAX, &interval, err)))
        return false;
    if (types && json_array_size(types) != model->shape.layers)
        return fail(err, ERR_INVALID, "layer_types must list all %u layers", model->shape.layers);

    describe_outer(model);
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        const char *implied = (layer + 1) % interval ? "linear_attention" : "full_attention";
        const char *type = types ? json_string_value(json_array_get(types, layer)) : implied;
        if (type && strcmp(type, "linear_attention") == 0)
            add_delta_net(model, layer, delta);
        else if (!type || strcmp(type, "full_attention") != 0)
            return fail(
                err, ERR_UNSUPPORTED,
                "layer_types holds '%.40s'; this family has linear_attention and full_attention",
                type ? type : "");
    }
    describe_attention(model,
                       (struct attention_options){bias, bias, .qk_norm = true, .gated = true});
    return true;
}

/* Every norm but DeltaNet's own multiplies by 1 + weight. */
static void finish_norms(struct model_config *model)
{
    describe_norms_as_offsets(model);
    for (uint32_t i = 0; i < model->spec_count; i++)
        model->specs[i].adds_one &= model->specs[i].site != SITE_DELTA_NORM;
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    model->shape.intermediate = 12288;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !describe_mixers(config, model, err))
        return false;
    describe_dense_mlp(model, false);
    finish_norms(model);
    return true;
}

static void add_shared_expert(struct model_config *model, uint32_t layer, uint32_t inner)
{
    uint32_t hidden = model->shape.hidden;
    const struct module_spec modules[] = {
        // clang-format off
        {MODULE_LINEAR, .site = SITE_GATE, .path = LAYER "mlp.shared_expert.gate_proj", hidden, inner, .cut = CUT_OUTPUTS, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_UP, .path = LAYER "mlp.shared_expert.up_proj", hidden, inner, .stacked = true, .cut = CUT_OUTPUTS, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_DOWN, .path = LAYER "mlp.shared_expert.down_proj", inner, hidden, .cut = CUT_INPUTS, .quantizable = true},
        {MODULE_LINEAR, .site = SITE_SHARED_GATE, .path = LAYER "mlp.shared_expert_gate", hidden, 1},
        // clang-format on
    };
    for (size_t i = 0; i < COUNT_OF(modules); i++)
        describe_module(model, layer, modules[i]);
    model->layers[layer].mlp_width = inner;
}

static bool describe_moe(const json_t *config, struct model_config *model, struct error *err)
{
    struct model_shape *shape = &model->shape;
    uint32_t shared = 512;
    shape->intermediate = 512;
    shape->experts = 256;
    shape->active_experts = 8;
    if (json_array_size(json_field(config, "mlp_only_layers")) > 0)
        return fail(err, ERR_UNSUPPORTED,
                    "mlp_only_layers leaves some layers without experts, and lorad needs them in "
                    "every layer");
    if (!config_read_experts(config, "num_experts", "num_experts", shape, err) ||
        !config_read_size(config, "moe_intermediate_size", MAX_INTERMEDIATE, &shape->intermediate,
                          err) ||
        !config_read_size(config, "shared_expert_intermediate_size", MAX_INTERMEDIATE, &shared,
                          err) ||
        !describe_mixers(config, model, err))
        return false;
    describe_experts(model, (struct expert_names){"mlp", "gate_proj", "up_proj", "down_proj",
                                                  .optional_targets = true});
    for (uint32_t layer = 0; layer < shape->layers; layer++)
        add_shared_expert(model, layer, shared);
    finish_norms(model);
    return true;
}

const struct family qwen3_5_family = {
    .name = "qwen3_5_text",
    .wrapper = "qwen3_5",
    .vocab = 248320,
    .heads = 16,
    .kv_heads = 4,
    .head_dim = 256,
    .max_positions = 32768,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .partial_rope = 0.25,
    .describe = describe,
};

const struct family qwen3_5_moe_family = {
    .name = "qwen3_5_moe_text",
    .wrapper = "qwen3_5_moe",
    .vocab = 248320,
    .heads = 16,
    .kv_heads = 2,
    .head_dim = 256,
    .max_positions = 32768,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .partial_rope = 0.25,
    .describe = describe_moe,
};
