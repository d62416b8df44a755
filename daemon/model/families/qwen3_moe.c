/* qwen3_moe.c - Qwen3's mixtures, such as Qwen3-30B-A3B: Qwen3's attention, and many narrow
 * experts. */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool check_routing(const json_t *config, struct error *err)
{
    bool normalized = false;
    uint32_t step = 1;
    if (!json_read_bool(config, "norm_topk_prob", &normalized, err) ||
        !json_read_count(config, "decoder_sparse_step", 1, UINT32_MAX, &step, err))
        return false;
    if (!normalized)
        return fail(err, ERR_UNSUPPORTED,
                    "norm_topk_prob is not true, and lorad runs only routers whose chosen "
                    "experts' shares add up to 1");
    const json_t *dense = json_field(config, "mlp_only_layers");
    if (step > 1 || (dense && (!json_is_array(dense) || json_array_size(dense) > 0)))
        return fail(err, ERR_UNSUPPORTED,
                    "%s leaves some layers without experts, and lorad needs them in every layer",
                    step > 1 ? "decoder_sparse_step" : "mlp_only_layers");
    return true;
}

/* Unlike Qwen3's, a window is on all layers, whatever max_window_layers and layer_types say. */
static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    struct model_shape *shape = &model->shape;
    shape->intermediate = 768;
    shape->experts = 128;
    shape->active_experts = 8;
    bool bias = false, slides = false;
    uint32_t window = 4096;
    if (!check_routing(config, err) ||
        !config_read_experts(config, "num_experts", "num_local_experts", shape, err) ||
        !json_read_count(config, "moe_intermediate_size", 1, MAX_INTERMEDIATE, &shape->intermediate,
                         err) ||
        !json_read_bool(config, "attention_bias", &bias, err) ||
        !json_read_bool(config, "use_sliding_window", &slides, err) ||
        (slides && !config_read_window(config, 0, &window, model, err)))
        return false;
    describe_outer(model);
    describe_attention(
        model, (struct attention_options){.qkv_bias = bias, .o_bias = bias, .qk_norm = true});
    describe_experts(model,
                     (struct expert_names){"mlp", .gate = "gate_proj", "up_proj", "down_proj"});
    return true;
}

const struct family qwen3_moe_family = {
    .name = "qwen3_moe",
    .kv_heads = 4,
    .max_positions = 32768,
    .norm_epsilon = 1e-6,
    .rope_theta = 1e4,
    .describe = describe,
};
