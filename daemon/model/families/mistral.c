/* mistral.c - Mistral and Ministral: a Llama with a sliding window. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t window = 4096;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !config_read_window(config, 0, &window, model, err) ||
        !config_read_layer_types(config, window, model, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){0});
    describe_dense_mlp(model, false);
    return true;
}

const struct family mistral_family = {
    .name = "mistral",
    .wrapper = "mistral3",
    .kv_heads = 8,
    .max_positions = 131072,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .wrapper_ties_head = true,
    .describe = describe,
};

const struct family ministral_family = {
    .name = "ministral",
    .kv_heads = 8,
    .max_positions = 131072,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .describe = describe,
};
