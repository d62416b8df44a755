/* smollm3.c - SmolLM3: a Llama in which some layers have no RoPE. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

/* Despite its name, no_rope_layers has a 1 for each layer with RoPE. Those without get the window.
 */
static bool read_layers(const json_t *config, uint32_t window, struct model_config *model,
                        struct error *err)
{
    const json_t *listed = json_field(config, "no_rope_layers");
    uint32_t interval = 4;
    if (!json_read_count(config, "no_rope_layer_interval", 1, UINT32_MAX, &interval, err))
        return false;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        int64_t has_rope = (layer + 1) % interval;
        if (listed && !json_as_integer(json_array_get(listed, layer), &has_rope))
            return fail(err, ERR_INVALID, "no_rope_layers must list 0 or 1 for all %u layers",
                        model->shape.layers);
        model->layers[layer].attention.rope = has_rope ? 0 : NO_ROPE;
        model->layers[layer].attention.window = has_rope ? 0 : window;
    }
    return config_read_layer_types(config, window, model, err);
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    bool bias = false, mlp_bias = false, slides = false;
    uint32_t window = 0;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !json_read_bool(config, "attention_bias", &bias, err) ||
        !json_read_bool(config, "mlp_bias", &mlp_bias, err) ||
        !json_read_bool(config, "use_sliding_window", &slides, err) ||
        (slides && !config_read_window(config, 0, &window, model, err)) ||
        !read_layers(config, window, model, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){.qkv_bias = bias, .o_bias = bias});
    describe_dense_mlp(model, mlp_bias);
    return true;
}

const struct family smollm3_family = {
    .name = "smollm3",
    .kv_heads = 4,
    .max_positions = 32768,
    .norm_epsilon = 1e-6,
    .rope_theta = 2e6,
    .tied_head = true,
    .describe = describe,
};
