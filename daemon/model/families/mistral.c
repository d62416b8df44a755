/* mistral.c - Mistral and Ministral: a Llama with a sliding window. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

/* transformers takes a Mistral with layer_types for a Ministral, but not inside a wrapper. There it
 * puts the window on every layer, so it is unknown which of the two a model was trained with. */
static bool check_windows(const struct model_config *model, uint32_t window, struct error *err)
{
    for (uint32_t layer = 0; model->wrapped && layer < model->shape.layers; layer++)
        if (model->layers[layer].attention.window != window)
            return fail(err, ERR_UNSUPPORTED,
                        "layer_types leaves layer %u without the sliding_window, and transformers "
                        "ignores that inside mistral3: remove layer_types to run as it does",
                        layer);
    return true;
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t window = 4096;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !config_read_window(config, 0, &window, model, err) ||
        !config_read_layer_types(config, window, model, err) || !check_windows(model, window, err))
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
