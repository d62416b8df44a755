/* granite.c - Granite: a Llama with four multipliers. Granite 4 without Mamba layers is the same,
 * with other names for its MLP. */
#include <string.h>

#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool describe_scaled(const json_t *config, const char *width_key, bool mlp_bias,
                            struct model_config *model, struct error *err)
{
    bool bias = false;
    double embedding = 1, scores = 1, residual = 1, logit_divisor = 1;
    if (!config_read_size(config, width_key, MAX_INTERMEDIATE, &model->shape.intermediate, err) ||
        !json_read_bool(config, "attention_bias", &bias, err) ||
        !json_read_number(config, "embedding_multiplier", 1e-6, 1e6, &embedding, err) ||
        !json_read_number(config, "attention_multiplier", 1e-6, 1e6, &scores, err) ||
        !json_read_number(config, "residual_multiplier", 1e-6, 1e6, &residual, err) ||
        !json_read_number(config, "logits_scaling", 1e-6, 1e6, &logit_divisor, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){
                                  .qkv_bias = bias, .o_bias = bias, .scale = (float)scores});
    describe_dense_mlp(model, mlp_bias);
    model->embedding_factor = (float)embedding;
    model->logit_factor = (float)(1 / logit_divisor);
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        model->layers[layer].residual_factor = (float)residual;
    return true;
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    bool bias = false;
    return json_read_bool(config, "mlp_bias", &bias, err) &&
           describe_scaled(config, "intermediate_size", bias, model, err);
}

/* Without layer_types, every layer is Mamba's. */
static bool check_attention_only(const json_t *config, uint32_t layers, struct error *err)
{
    const json_t *types = json_field(config, "layer_types");
    for (uint32_t layer = 0; layer < layers; layer++) {
        const char *type = json_string_value(json_array_get(types, layer));
        if (!type || (strcmp(type, "attention") != 0 && strcmp(type, "full_attention") != 0))
            return fail(err, ERR_UNSUPPORTED,
                        "layer_types does not make layer %u an attention layer, and lorad runs no "
                        "Mamba layers: choose a Granite without an 'h' in its name",
                        layer);
    }
    return true;
}

static bool describe_hybrid(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t experts = 8;
    const char *positions = "";
    if (!check_attention_only(config, model->shape.layers, err) ||
        !json_read_count(config, "num_local_experts", 0, UINT32_MAX, &experts, err) ||
        !json_read_string(config, "position_embedding_type", &positions, err))
        return false;
    if (experts > 0)
        return fail(err, ERR_UNSUPPORTED,
                    "num_local_experts is %u, and lorad runs Granite without experts only",
                    experts);
    model->shape.intermediate = 1024;
    if (!describe_scaled(config, "shared_intermediate_size", false, model, err))
        return false;
    describe_fused(model, SITE_GATE, SITE_UP, LAYER "shared_mlp.input_linear");
    describe_path(model, SITE_DOWN, LAYER "shared_mlp.output_linear");
    for (uint32_t layer = 0; strcmp(positions, "rope") != 0 && layer < model->shape.layers; layer++)
        model->layers[layer].attention.rope = NO_ROPE;
    return true;
}

const struct family granite_family = {
    .name = "granite",
    .max_positions = 2048,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .describe = describe,
};

const struct family granite_hybrid_family = {
    .name = "granitemoehybrid",
    .max_positions = 2048,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .describe = describe_hybrid,
};
