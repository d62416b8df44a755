/* mixtral.c - Mixtral: a Mistral with experts. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

/* A window is on all layers, whatever layer_types says. */
static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t window = 0;
    model->shape.experts = 8;
    model->shape.active_experts = 2;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !config_read_experts(config, "num_local_experts", "num_experts", &model->shape, err) ||
        !config_read_window(config, 0, &window, model, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){0});
    describe_experts(
        model, (struct expert_names){"block_sparse_moe", .gate = "w1", .up = "w3", .down = "w2"});
    return true;
}

const struct family mixtral_family = {
    .name = "mixtral",
    .kv_heads = 8,
    .max_positions = 131072,
    .norm_epsilon = 1e-5,
    .rope_theta = 1e6,
    .describe = describe,
};
