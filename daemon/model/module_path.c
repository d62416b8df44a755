#include "model/module_path.h"

#include <stdlib.h>
#include <string.h>

#include "base/text/cstring.h"

static const char *find_among(const struct model_config *model, const char *name, uint32_t first,
                              uint32_t count, uint32_t *module)
{
    for (*module = first; *module < first + count; (*module)++) {
        struct module_info info = model_module(model, *module);
        const char *rest = text_after(name, info.path);
        if (info.kind != MODULE_ABSENT && rest && *rest == '.')
            return rest + 1;
    }
    return NULL;
}

const char *module_path_find(const struct model_config *model, const char *name, uint32_t *module)
{
    const struct model_shape *shape = &model->shape;
    const char *number = text_after(name, "model.layers.");
    if (!number)
        return find_among(model, name, 0, MODULE_FIRST_LAYER, module);
    unsigned long layer = strtoul(number, NULL, 10);
    if (layer >= shape->layers)
        return NULL;
    const char *rest = find_among(model, name, module_at(layer, 0), SITE_COUNT, module);
    return rest ? rest
                : find_among(model, name, router_module(shape, layer), mixture_modules(shape),
                             module);
}
