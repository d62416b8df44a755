/* phi3.c - Phi-3 and Phi-4: a Llama with q, k and v in one linear layer, and gate and up in
 * another.
 */
#include "model/config/config.h"
#include "model/config/keys.h"
#include "model/families/blocks.h"
#include "model/families/family.h"

static bool describe(const json_t *config, struct model_config *model, struct error *err)
{
    uint32_t window = 0;
    if (!config_read_size(config, "intermediate_size", MAX_INTERMEDIATE, &model->shape.intermediate,
                          err) ||
        !config_read_window(config, 0, &window, model, err))
        return false;
    describe_outer(model);
    describe_attention(model, (struct attention_options){0});
    describe_dense_mlp(model, false);
    describe_fused(model, SITE_Q, SITE_V, LAYER "self_attn.qkv_proj");
    describe_fused(model, SITE_GATE, SITE_UP, LAYER "mlp.gate_up_proj");
    return true;
}

const struct family phi3_family = {
    .name = "phi3",
    .max_positions = 4096,
    .norm_epsilon = 1e-5,
    .rope_theta = 1e4,
    .partial_rope = 1,
    .original_positions = 4096,
    .describe = describe,
};
