/* llama.c - Llama 2 and 3, and the many models that have their layout. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    bool attention_bias = false, mlp_bias = false;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !json_read_bool(config, "attention_bias", &attention_bias, err) ||
        !json_read_bool(config, "mlp_bias", &mlp_bias, err))
        return false;
    describe_outer(model);
    describe_attention(
        model, (struct attention_options){.qkv_bias = attention_bias, .o_bias = attention_bias});
    describe_dense_mlp(model, mlp_bias);
    return true;
}

const struct family llama_family = {
    .name = "llama",
    .max_positions = 2048,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .describe = describe,
};
