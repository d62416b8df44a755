/* gemma3.c - Gemma 3: norms of 1 + w before and after each block, and mostly sliding windows. */
#include <math.h>

#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool read_windows(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t window = 4096, pattern = 6;
    if (!config_read_window(config, 0, &window, model, err) ||
        !json_read_count(config, "sliding_window_pattern", 1, MAX_LAYERS, &pattern, err))
        return false;
    for (uint32_t layer = pattern - 1; layer < model->shape.layers; layer += pattern)
        model->layers[layer].attention.window = 0;
    return config_read_layer_types(config, window, model, err);
}

/* transformers keeps attn_logit_softcapping too, but does not apply it. */
static bool check_options(const json_t *config, struct error *err)
{
    if (json_is_true(json_field(config, "use_bidirectional_attention")))
        return fail(err, ERR_UNSUPPORTED,
                    "use_bidirectional_attention is set, and lorad runs causal attention only");
    return !json_field(config, "final_logit_softcapping") ||
           fail(err, ERR_UNSUPPORTED,
                "final_logit_softcapping is set, and lorad runs Gemma 3 without it only");
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    bool bias = false;
    double scalar = 256;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !check_options(config, err) || !read_windows(config, model, err) ||
        !json_read_bool(config, "attention_bias", &bias, err) ||
        !json_read_number(config, "query_pre_attn_scalar", 1e-6, 1e9, &scalar, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){.qkv_bias = bias,
                                                         .o_bias = bias,
                                                         .qk_norm = true,
                                                         .scale = (float)(1 / sqrt(scalar))});
    describe_dense_mlp(model, false);
    describe_sandwich_norms(model);
    describe_norms_as_offsets(model);
    model->embedding_factor = sqrtf((float)model->shape.hidden);
    return true;
}

const struct family gemma3_family = {
    .name = "gemma3_text",
    .wrapper = "gemma3",
    .vocab = 262208,
    .heads = 8,
    .kv_heads = 4,
    .head_dim = 256,
    .max_positions = 131072,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e6,
    .sliding_rope_theta = 1e4,
    .glu = GLU_GELU_TANH,
    .tied_head = true,
    .wrapper_ties_head = true,
    .describe = describe,
};
