/* ministral3.c - Ministral 3: a Mistral whose queries grow with their position. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/config/rope.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool read_growth(const json_t *config, struct query_growth *growth, struct error *err)
{
    const json_t *rope = NULL;
    double beta = -1;
    if (!rope_find_parameters(config, &rope, err) ||
        !json_read_number(rope, "llama_4_scaling_beta", 0, 100, &beta, err))
        return false;
    growth->beta = (float)beta;
    return (beta >= 0 || fail(err, ERR_INVALID, "rope_parameters lacks llama_4_scaling_beta")) &&
           config_read_size(rope, "original_max_position_embeddings", MAX_POSITIONS, &growth->span,
                            err);
}

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t window = 0;
    struct query_growth growth = {0};
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !config_read_window(config, 0, &window, model, err) || !read_growth(config, &growth, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){0});
    describe_dense_mlp(model, false);
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        model->layers[layer].attention.growth = growth;
    return true;
}

const struct family ministral3_family = {
    .name = "ministral3",
    .wrapper = "mistral3",
    .kv_heads = 8,
    .head_dim = 128,
    .max_positions = 262144,
    .norm_epsilon = 1e-5,
    .rope_theta = 1e4,
    .rope_parameters = "{\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16, "
                       "\"original_max_position_embeddings\": 16384, \"mscale\": 1, "
                       "\"mscale_all_dim\": 1, \"llama_4_scaling_beta\": 0.1}",
    .wrapper_ties_head = true,
    .describe = describe,
};
