#include "model/families/blocks.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

/* ---- The table */

static bool is_same_row(const struct module_spec *a, const struct module_spec *b)
{
    return !a->outer && !b->outer && a->site == b->site && strcmp(a->path, b->path) == 0 &&
           a->inputs == b->inputs && a->outputs == b->outputs && a->has_bias == b->has_bias &&
           a->stacked == b->stacked && a->cut_head == b->cut_head;
}

static uint32_t slot_for(struct model_config *model, uint32_t site)
{
    for (uint32_t i = 0; i < model->spec_count; i++)
        if (model->specs[i].site == site)
            return model->specs[i].slot;
    return model->shape.extra_sites++;
}

/* The table keeps a row of zeros at its end, for absent modules. */
void describe_module(struct model_config *model, uint32_t layer, struct module_spec spec)
{
    struct module_spec *row = model->specs;
    while (row->kind != MODULE_ABSENT && !is_same_row(row, &spec))
        row++;
    if (row->kind == MODULE_ABSENT) {
        assert(model->spec_count + 1 < MAX_SPECS);
        spec.slot = spec.site > SITE_ROUTER ? slot_for(model, spec.site) : 0;
        model->specs[model->spec_count++] = spec;
    }
    row->layers[layer / 64] |= 1ULL << layer % 64;
}

void describe_projection(struct model_config *model, uint32_t layer, struct module_spec spec)
{
    spec.kind = MODULE_LINEAR;
    spec.quantizable = true;
    describe_module(model, layer, spec);
}

void describe_norm(struct model_config *model, uint32_t layer, enum site site, const char *path,
                   uint32_t width)
{
    struct module_spec norm = {MODULE_NORM, .site = site, .outputs = width};
    snprintf(norm.path, sizeof norm.path, "%s", path);
    describe_module(model, layer, norm);
}

static bool is_at(const struct module_spec *spec, enum site first, enum site last)
{
    return !spec->outer && !spec->per_expert && spec->site >= first && spec->site <= last;
}

void describe_path(struct model_config *model, enum site site, const char *path)
{
    for (uint32_t i = 0; i < model->spec_count; i++)
        if (is_at(&model->specs[i], site, site))
            snprintf(model->specs[i].path, MODULE_PATH_BYTES, "%s", path);
}

void describe_fused(struct model_config *model, enum site first, enum site last, const char *path)
{
    struct module_spec *parts = model->specs;
    while (!is_at(parts, first, first))
        parts++;
    uint32_t rows = 0;
    for (uint32_t i = 0; i <= last - first; i++) {
        assert(parts[i].site == first + i && !parts[i].has_bias);
        describe_path(model, parts[i].site, path);
        parts[i].first_row = rows;
        rows += parts[i].outputs;
    }
    for (uint32_t i = 0; i <= last - first; i++)
        parts[i].source_rows = rows;
}

void describe_sandwich_norms(struct model_config *model)
{
    uint32_t hidden = model->shape.hidden;
    describe_path(model, SITE_MLP_NORM, LAYER "pre_feedforward_layernorm");
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        describe_norm(model, layer, SITE_ATTENTION_OUTPUT_NORM, LAYER "post_attention_layernorm",
                      hidden);
        describe_norm(model, layer, SITE_MLP_OUTPUT_NORM, LAYER "post_feedforward_layernorm",
                      hidden);
    }
}

void describe_norms_as_offsets(struct model_config *model)
{
    for (uint32_t i = 0; i < model->spec_count; i++)
        model->specs[i].adds_one = model->specs[i].kind == MODULE_NORM;
}

/* ---- The blocks */

void describe_outer(struct model_config *model)
{
    uint32_t hidden = model->shape.hidden, vocab = model->shape.vocab;
    const struct module_spec modules[] = {
        // clang-format off
        {MODULE_TABLE, MODULE_EMBEDDING, .outer = true, .path = "model.embed_tokens", vocab, hidden},
        {MODULE_NORM, MODULE_FINAL_NORM, .outer = true, .path = "model.norm", .outputs = hidden},
        {MODULE_LINEAR, MODULE_HEAD, .outer = true, .path = "lm_head", hidden, vocab, .alias = "model.unembed_tokens"},
        // clang-format on
    };
    for (size_t i = 0; i < COUNT_OF(modules); i++)
        describe_module(model, 0, modules[i]);
    model->embedding_factor = model->logit_factor = 1;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++)
        model->layers[layer].residual_factor = 1;
}

static void add_attention(struct model_config *model, uint32_t layer,
                          struct attention_options options)
{
    const struct attention_params *own = &model->layers[layer].attention;
    uint32_t hidden = model->shape.hidden, head = own->head_dim;
    uint32_t q_head = own->gated ? 2 * head : head, keys = own->kv_heads * head;
    const struct module_spec projections[] = {
        // clang-format off
        {.site = SITE_Q, .path = LAYER "self_attn.q_proj", hidden, own->heads * q_head, options.qkv_bias, .cut = CUT_OUTPUTS, q_head, .default_target = true},
        {.site = SITE_K, .path = LAYER "self_attn.k_proj", hidden, keys, options.qkv_bias, .stacked = true, .cut = CUT_OUTPUTS, head},
        {.site = SITE_V, .path = LAYER "self_attn.v_proj", hidden, keys, options.qkv_bias, .stacked = true, .cut = CUT_OUTPUTS, head, .default_target = true},
        {.site = SITE_O, .path = LAYER "self_attn.o_proj", own->heads * head, hidden, options.o_bias, .cut = CUT_INPUTS, head},
        // clang-format on
    };
    const bool has[] = {true, !own->borrows, !own->borrows && !own->keys_as_values, true};
    for (size_t i = 0; i < COUNT_OF(projections); i++)
        if (has[i])
            describe_projection(model, layer, projections[i]);
    describe_norm(model, layer, SITE_ATTENTION_NORM, LAYER "input_layernorm", hidden);
    if (options.qk_norm)
        describe_norm(model, layer, SITE_Q_NORM, LAYER "self_attn.q_norm", head);
    if (options.qk_norm && !own->borrows)
        describe_norm(model, layer, SITE_K_NORM, LAYER "self_attn.k_norm", head);
}

void describe_attention(struct model_config *model, struct attention_options options)
{
    const struct model_shape *shape = &model->shape;
    for (uint32_t i = 0; i < shape->layers; i++) {
        if (model->layers[i].mixer != BLOCK_UNSET)
            continue;
        model->layers[i].mixer = BLOCK_ATTENTION;
        struct attention_params *own = &model->layers[i].attention;
        own->heads = own->heads ? own->heads : shape->heads;
        own->kv_heads = own->kv_heads ? own->kv_heads : shape->kv_heads;
        own->head_dim = own->head_dim ? own->head_dim : shape->head_dim;
        own->scale = options.scale > 0 ? options.scale : 1 / sqrtf((float)own->head_dim);
        own->gated = options.gated;
        add_attention(model, i, options);
    }
}

/* False if the layer has its MLP already. */
static bool start_mlp(struct model_config *model, uint32_t layer, enum block block)
{
    if (model->layers[layer].mlp != BLOCK_UNSET)
        return false;
    model->layers[layer].mlp = block;
    describe_norm(model, layer, SITE_MLP_NORM, LAYER "post_attention_layernorm",
                  model->shape.hidden);
    return true;
}

void describe_dense_mlp(struct model_config *model, bool has_bias)
{
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        if (!start_mlp(model, layer, BLOCK_DENSE_MLP))
            continue;
        struct layer *own = &model->layers[layer];
        own->mlp_width = own->mlp_width ? own->mlp_width : model->shape.intermediate;
        uint32_t hidden = model->shape.hidden, inner = own->mlp_width;
        const struct module_spec projections[] = {
            // clang-format off
            {.site = SITE_GATE, .path = LAYER "mlp.gate_proj", hidden, inner, has_bias, .cut = CUT_OUTPUTS},
            {.site = SITE_UP, .path = LAYER "mlp.up_proj", hidden, inner, has_bias, .stacked = true, .cut = CUT_OUTPUTS},
            {.site = SITE_DOWN, .path = LAYER "mlp.down_proj", inner, hidden, has_bias, .cut = CUT_INPUTS},
            // clang-format on
        };
        for (size_t i = 0; i < COUNT_OF(projections); i++)
            describe_projection(model, layer, projections[i]);
    }
}

/* A router is tiny, and an error in it changes a token's experts, so it is not quantizable. */
static struct module_spec router_spec(const struct model_shape *shape, const char *path,
                                      struct module_spec like)
{
    like.kind = MODULE_LINEAR;
    like.site = SITE_ROUTER;
    like.inputs = shape->hidden;
    like.outputs = like.source_rows = shape->experts;
    snprintf(like.path, sizeof like.path, "%s", path);
    snprintf(like.source, sizeof like.source, "%s.weight", path);
    return like;
}

void describe_router(struct model_config *model, uint32_t layer, const char *path,
                     struct module_spec like)
{
    model->layers[layer].mlp = BLOCK_EXPERTS;
    describe_module(model, layer, router_spec(&model->shape, path, like));
}

/* `holder` is the experts' module in transformers, and names.block the one in checkpoints. */
static void add_experts(struct model_config *model, uint32_t layer, const char *holder,
                        struct expert_names names, struct module_spec like)
{
    static const char *const aliases[] = {"w1", "w3", "w2"};
    const char *const own_names[] = {names.gate, names.up, names.down};
    uint32_t hidden = model->shape.hidden, inner = model->shape.intermediate;
    const struct module_spec projections[] = {
        // clang-format off
        {.site = SITE_GATE, .inputs = hidden, inner, .source_rows = 2 * inner, .cut = CUT_OUTPUTS},
        {.site = SITE_UP, .inputs = hidden, inner, .stacked = true, .source_rows = 2 * inner, .first_row = inner, .cut = CUT_OUTPUTS},
        {.site = SITE_DOWN, .inputs = inner, hidden, .source_rows = hidden, .cut = CUT_INPUTS},
        // clang-format on
    };
    for (size_t i = 0; i < COUNT_OF(projections); i++) {
        struct module_spec spec = projections[i];
        spec.per_expert = true;
        spec.has_bias = like.has_bias;
        spec.interleaved = like.interleaved;
        spec.optional_target = like.optional_target;
        snprintf(spec.path, sizeof spec.path, "%s.#.%s", names.block, own_names[i]);
        snprintf(spec.source, sizeof spec.source, "%s.%s", holder,
                 spec.site == SITE_DOWN ? "down_proj" : "gate_up_proj");
        snprintf(spec.alias, sizeof spec.alias, "%s.%s", holder, aliases[i]);
        describe_projection(model, layer, spec);
    }
}

void describe_fused_experts(struct model_config *model, uint32_t layer, const char *holder,
                            struct module_spec like)
{
    struct expert_names names = {holder, .gate = "gate_proj", .up = "up_proj", .down = "down_proj"};
    add_experts(model, layer, holder, names, like);
}

void describe_experts(struct model_config *model, struct expert_names names)
{
    struct module_spec like = {.optional_target = names.optional_targets};
    struct module_spec router = router_spec(&model->shape, LAYER "mlp.gate", like);
    char experts[MODULE_PATH_BYTES - sizeof ".#.gate_proj"];
    snprintf(router.path, sizeof router.path, LAYER "%s.gate", names.block);
    snprintf(experts, sizeof experts, LAYER "%s.experts", names.block);
    names.block = experts;
    for (uint32_t layer = 0; layer < model->shape.layers; layer++) {
        if (!start_mlp(model, layer, BLOCK_EXPERTS))
            continue;
        describe_module(model, layer, router);
        add_experts(model, layer, LAYER "mlp.experts", names, like);
    }
}
