/* qwen3.c - Qwen3: a Llama that norms each head of q and k. Qwen3-VL is the same for text. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool describe_vl(const json_t *config, struct model_config *model, struct error *err)
{
    bool bias = false;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !json_read_bool(config, "attention_bias", &bias, err))
        return false;
    describe_outer(model);
    describe_attention(
        model, (struct attention_options){.qkv_bias = bias, .o_bias = bias, .qk_norm = true});
    describe_dense_mlp(model, false);
    return true;
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    return describe_vl(config, model, err) && config_read_late_windows(config, 28, model, err);
}

const struct family qwen3_family = {
    .name = "qwen3",
    .kv_heads = 32,
    .head_dim = 128,
    .max_positions = 32768,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .describe = describe,
};

const struct family qwen3_vl_family = {
    .name = "qwen3_vl_text",
    .wrapper = "qwen3_vl",
    .kv_heads = 32,
    .head_dim = 128,
    .max_positions = 128000,
    .norm_epsilon = 1e-6,
    .rope_theta = 5e5,
    .describe = describe_vl,
};
