#include "model/families/blocks.h"

#include <assert.h>
#include <stdio.h>

#include "base/memory.h"

#define LAYER "model.layers.#."

/* The table keeps a row of zeros at its end, for absent modules. */
static struct module_spec *add(struct model_config *model, struct module_spec spec)
{
    assert(model->spec_count + 1 < MAX_SPECS);
    model->specs[model->spec_count] = spec;
    return &model->specs[model->spec_count++];
}

static struct module_spec *add_projection(struct model_config *model, enum block block,
                                          struct module_spec spec)
{
    spec.kind = MODULE_LINEAR;
    spec.block = block;
    spec.quantizable = true;
    return add(model, spec);
}

static void add_norm(struct model_config *model, enum block block, uint32_t site, const char *path,
                     uint32_t width)
{
    struct module_spec *norm =
        add(model, (struct module_spec){MODULE_NORM, block, site, .outputs = width});
    snprintf(norm->path, sizeof norm->path, "%s", path);
}

void describe_outer(struct model_config *model)
{
    uint32_t hidden = model->shape.hidden, vocab = model->shape.vocab;
    add(model, (struct module_spec){MODULE_TABLE, BLOCK_OUTER, MODULE_EMBEDDING,
                                    .path = "model.embed_tokens", vocab, hidden});
    add_norm(model, BLOCK_OUTER, MODULE_FINAL_NORM, "model.norm", hidden);
    add(model, (struct module_spec){MODULE_LINEAR, BLOCK_OUTER, MODULE_HEAD, .path = "lm_head",
                                    hidden, vocab, .alias = "model.unembed_tokens"});
}

void describe_attention(struct model_config *model, struct attention_options options)
{
    const struct model_shape *shape = &model->shape;
    uint32_t hidden = shape->hidden, head = shape->head_dim;
    uint32_t queries = shape->heads * head, keys = shape->kv_heads * head;
    const struct module_spec projections[] = {
        // clang-format off
        {.site = SITE_Q, .path = LAYER "self_attn.q_proj", hidden, queries, options.qkv_bias, .cut = CUT_OUTPUTS, .default_target = true},
        {.site = SITE_K, .path = LAYER "self_attn.k_proj", hidden, keys, options.qkv_bias, .stacked = true, .cut = CUT_OUTPUTS},
        {.site = SITE_V, .path = LAYER "self_attn.v_proj", hidden, keys, options.qkv_bias, .stacked = true, .cut = CUT_OUTPUTS, .default_target = true},
        {.site = SITE_O, .path = LAYER "self_attn.o_proj", queries, hidden, options.o_bias, .cut = CUT_INPUTS},
        // clang-format on
    };
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        add_projection(model, BLOCK_ATTENTION, projections[i])->cut_head = head;
    add_norm(model, BLOCK_ATTENTION, SITE_ATTENTION_NORM, LAYER "input_layernorm", hidden);
    if (options.qk_norm) {
        add_norm(model, BLOCK_ATTENTION, SITE_Q_NORM, LAYER "self_attn.q_norm", head);
        add_norm(model, BLOCK_ATTENTION, SITE_K_NORM, LAYER "self_attn.k_norm", head);
    }
    for (uint32_t layer = 0; layer < shape->layers; layer++)
        model->layers[layer].mixer = BLOCK_ATTENTION;
}

static void start_mlp(struct model_config *model, enum block block)
{
    add_norm(model, block, SITE_MLP_NORM, LAYER "post_attention_layernorm", model->shape.hidden);
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        model->layers[layer].mlp = block;
}

void describe_dense_mlp(struct model_config *model, bool has_bias)
{
    uint32_t hidden = model->shape.hidden, inner = model->shape.intermediate;
    const struct module_spec projections[] = {
        // clang-format off
        {.site = SITE_GATE, .path = LAYER "mlp.gate_proj", hidden, inner, has_bias, .cut = CUT_OUTPUTS},
        {.site = SITE_UP, .path = LAYER "mlp.up_proj", hidden, inner, has_bias, .stacked = true, .cut = CUT_OUTPUTS},
        {.site = SITE_DOWN, .path = LAYER "mlp.down_proj", inner, hidden, has_bias, .cut = CUT_INPUTS},
        // clang-format on
    };
    start_mlp(model, BLOCK_DENSE_MLP);
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        add_projection(model, BLOCK_DENSE_MLP, projections[i]);
}

void describe_experts(struct model_config *model, struct expert_names names)
{
    uint32_t hidden = model->shape.hidden, inner = model->shape.intermediate;
    uint32_t experts = model->shape.experts;
    start_mlp(model, BLOCK_EXPERTS);

    /* A router is tiny, and an error in it changes a token's experts, so it is not quantizable. */
    struct module_spec *router =
        add(model, (struct module_spec){MODULE_LINEAR, BLOCK_EXPERTS, SITE_ROUTER, .inputs = hidden,
                                        experts, .source = LAYER "mlp.gate.weight", experts});
    snprintf(router->path, sizeof router->path, LAYER "%s.gate", names.block);

    static const char *const aliases[] = {"w1", "w3", "w2"};
    const char *const own_names[] = {names.gate, names.up, names.down};
    const struct module_spec projections[] = {
        // clang-format off
        {.site = SITE_GATE, .inputs = hidden, inner, .source = LAYER "mlp.experts.gate_up_proj", 2 * inner, .cut = CUT_OUTPUTS},
        {.site = SITE_UP, .inputs = hidden, inner, .stacked = true, .source = LAYER "mlp.experts.gate_up_proj", 2 * inner, .first_row = inner, .cut = CUT_OUTPUTS},
        {.site = SITE_DOWN, .inputs = inner, hidden, .source = LAYER "mlp.experts.down_proj", hidden, .cut = CUT_INPUTS},
        // clang-format on
    };
    for (size_t i = 0; i < COUNT_OF(projections); i++) {
        struct module_spec *spec = add_projection(model, BLOCK_EXPERTS, projections[i]);
        spec->per_expert = true;
        snprintf(spec->path, sizeof spec->path, LAYER "%s.experts.#.%s", names.block, own_names[i]);
        snprintf(spec->alias, sizeof spec->alias, LAYER "mlp.experts.%s", aliases[i]);
    }
}
