#include "model/model.h"

#include <assert.h>
#include <stdio.h>

static bool layer_has(uint32_t layer, const struct module_spec *spec)
{
    return spec->layers[layer / 64] >> layer % 64 & 1;
}

bool model_find_module(const struct model_config *model, const struct module_spec *spec,
                       uint32_t layer, uint32_t expert, uint32_t *module)
{
    const struct model_shape *shape = &model->shape;
    if (spec->outer)
        *module = spec->site;
    else if (layer >= shape->layers || !layer_has(layer, spec) ||
             expert >= (spec->per_expert ? shape->experts : 1))
        return false;
    else if (spec->per_expert)
        *module = expert_module(shape, layer, expert, spec->site);
    else if (spec->site > SITE_ROUTER)
        *module = extra_module(shape, layer, spec->slot);
    else
        *module =
            spec->site == SITE_ROUTER ? router_module(shape, layer) : module_at(layer, spec->site);
    return true;
}

bool model_find_site(const struct model_config *model, uint32_t layer, enum site site,
                     uint32_t *module)
{
    for (const struct module_spec *spec = model->specs; spec->kind != MODULE_ABSENT; spec++)
        if (!spec->outer && !spec->per_expert && spec->site == site &&
            model_find_module(model, spec, layer, 0, module))
            return true;
    return false;
}

void model_spell_path(const char *pattern, const struct module_info *info,
                      char out[MODULE_PATH_BYTES])
{
    uint32_t number = info->layer;
    size_t length = 0;
    for (; *pattern; pattern++) {
        assert(length + sizeof "255" < MODULE_PATH_BYTES);
        if (*pattern != '#') {
            out[length++] = *pattern;
            continue;
        }
        length += snprintf(out + length, MODULE_PATH_BYTES - length, "%u", number);
        number = info->expert;
    }
    out[length] = '\0';
}

/* Sets the layer and the expert in which the kernels count a module. */
static void locate(const struct model_shape *shape, uint32_t module, struct module_info *info)
{
    uint32_t first_router = router_module(shape, 0), each = mixture_modules(shape);
    uint32_t first_extra = extra_module(shape, 0, 0);
    if (shape->extra_sites && module >= first_extra) {
        info->layer = (module - first_extra) / shape->extra_sites;
    } else if (each && module >= first_router) {
        uint32_t within = (module - first_router) % each;
        info->layer = (module - first_router) / each;
        info->expert = within ? (within - 1) / EXPERT_SITES : 0;
    } else if (module >= MODULE_FIRST_LAYER) {
        info->layer = (module - MODULE_FIRST_LAYER) / SITE_COUNT;
    }
}

struct module_info model_module(const struct model_config *model, uint32_t module)
{
    struct module_info info = {0};
    locate(&model->shape, module, &info);
    for (; info.spec < model->spec_count; info.spec++) {
        uint32_t found = 0;
        if (model_find_module(model, &model->specs[info.spec], info.layer, info.expert, &found) &&
            found == module)
            break;
    }
    const struct module_spec *spec = &model->specs[info.spec];
    info.kind = spec->kind;
    info.inputs = spec->inputs;
    info.outputs = spec->outputs;
    info.has_bias = spec->has_bias;
    info.stacked = spec->stacked;
    info.quantized = model->quantization.specs[info.layer] >> info.spec & 1;
    model_spell_path(spec->path, &info, info.path);
    return info;
}
