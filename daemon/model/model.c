#include "model/model.h"

#include <assert.h>
#include <stdio.h>

static struct module_info layer_module(const struct model_config *model, uint32_t layer,
                                       enum site site)
{
    const struct model_shape *shape = &model->shape;
    uint32_t hidden = shape->hidden, inner = shape->intermediate;
    uint32_t queries = shape->heads * shape->head_dim, keys = shape->kv_heads * shape->head_dim;
    enum module_kind head_norm = model->qk_norm ? MODULE_NORM : MODULE_ABSENT;
    enum module_kind dense = shape->experts ? MODULE_ABSENT : MODULE_LINEAR;
    const struct module_info sites[SITE_ROUTER + 1] = {
        [SITE_Q] = {MODULE_LINEAR, "self_attn.q_proj", hidden, queries,
                    .has_bias = model->qkv_bias},
        [SITE_K] = {MODULE_LINEAR, "self_attn.k_proj", hidden, keys, .has_bias = model->qkv_bias},
        [SITE_V] = {MODULE_LINEAR, "self_attn.v_proj", hidden, keys, .has_bias = model->qkv_bias},
        [SITE_O] = {MODULE_LINEAR, "self_attn.o_proj", queries, hidden, .has_bias = model->o_bias},
        [SITE_GATE] = {dense, "mlp.gate_proj", hidden, inner, .has_bias = model->mlp_bias},
        [SITE_UP] = {dense, "mlp.up_proj", hidden, inner, .has_bias = model->mlp_bias},
        [SITE_DOWN] = {dense, "mlp.down_proj", inner, hidden, .has_bias = model->mlp_bias},
        [SITE_ATTENTION_NORM] = {MODULE_NORM, "input_layernorm", 0, .outputs = hidden},
        [SITE_MLP_NORM] = {MODULE_NORM, "post_attention_layernorm", 0, .outputs = hidden},
        [SITE_Q_NORM] = {head_norm, "self_attn.q_norm", 0, .outputs = shape->head_dim},
        [SITE_K_NORM] = {head_norm, "self_attn.k_norm", 0, .outputs = shape->head_dim},
        [SITE_ROUTER] = {MODULE_LINEAR, "block_sparse_moe.gate", hidden, .outputs = shape->experts},
    };
    struct module_info info = sites[site];
    info.stacked = site == SITE_K || site == SITE_V || site == SITE_UP;
    info.quantized = info.kind == MODULE_LINEAR && model->quantization.sites[layer] >> site & 1;
    info.layer = layer;
    info.site = site;
    snprintf(info.path, sizeof info.path, "model.layers.%u.%s", layer, sites[site].path);
    return info;
}

/* `index` counts from the first layer's router. */
static struct module_info mixture_module(const struct model_config *model, uint32_t index)
{
    static const char *const names[EXPERT_SITES] = {"w1", "w3", "w2"};
    assert(model->shape.experts > 0);
    uint32_t each = mixture_modules(&model->shape), layer = index / each;
    if (index % each == 0)
        return layer_module(model, layer, SITE_ROUTER);
    uint32_t expert = (index % each - 1) / EXPERT_SITES, part = (index % each - 1) % EXPERT_SITES;
    struct module_info info = layer_module(model, layer, SITE_GATE + part);
    info.kind = MODULE_LINEAR;
    info.quantized = model->quantization.sites[layer] >> info.site & 1;
    snprintf(info.path, sizeof info.path, "model.layers.%u.block_sparse_moe.experts.%u.%s", layer,
             expert, names[part]);
    return info;
}

struct module_info model_module(const struct model_config *model, uint32_t module)
{
    uint32_t hidden = model->shape.hidden, vocab = model->shape.vocab;
    switch (module) {
    case MODULE_EMBEDDING:
        return (struct module_info){MODULE_TABLE, "model.embed_tokens", vocab, .outputs = hidden};
    case MODULE_FINAL_NORM:
        return (struct module_info){MODULE_NORM, "model.norm", 0, .outputs = hidden};
    case MODULE_HEAD:
        return (struct module_info){MODULE_LINEAR, "lm_head", hidden, .outputs = vocab};
    default:
        if (model->shape.experts && module >= router_module(&model->shape, 0))
            return mixture_module(model, module - router_module(&model->shape, 0));
        module -= MODULE_FIRST_LAYER;
        return layer_module(model, module / SITE_COUNT, module % SITE_COUNT);
    }
}

uint32_t model_stacked_outputs(const struct model_config *model, uint32_t module)
{
    uint32_t outputs = model_module(model, module).outputs;
    while (++module < module_count(&model->shape) && model_module(model, module).stacked)
        outputs += model_module(model, module).outputs;
    return outputs;
}
