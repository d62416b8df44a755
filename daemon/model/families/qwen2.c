/* qwen2.c - Qwen2 and Qwen2.5: a Llama with biases on q, k and v. Qwen2.5-VL is the same for text.
 */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool describe_from(const json_t *config, uint32_t first_window, struct model_config *model,
                          struct error *err)
{
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !config_read_late_windows(config, first_window, model, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){.qkv_bias = true});
    describe_dense_mlp(model, false);
    return true;
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    return describe_from(config, 28, model, err);
}

static bool describe_vl(const json_t *config, struct model_config *model, struct error *err)
{
    return describe_from(config, 80, model, err);
}

const struct family qwen2_family = {
    .name = "qwen2",
    .kv_heads = 32,
    .max_positions = 32768,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .describe = describe,
};

const struct family qwen2_5_vl_family = {
    .name = "qwen2_5_vl_text",
    .wrapper = "qwen2_5_vl",
    .kv_heads = 8,
    .max_positions = 32768,
    .norm_epsilon = 1e-5,
    .rope_theta = 1e6,
    .describe = describe_vl,
};
