#include "model/module_path.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

/* Matches the start of `name` against `length` bytes of a spec's pattern, and finds the module with
 * the numbers that stand there. Returns the rest of the name, or NULL. */
static const char *match(const struct model_config *model, const struct module_spec *spec,
                         const char *pattern, size_t length, const char *name, uint32_t *module)
{
    uint32_t layer = 0, expert = 0, *number = &layer;
    for (size_t i = 0; i < length; i++) {
        if (pattern[i] != '#') {
            if (*name++ != pattern[i])
                return NULL;
            continue;
        }
        if (!isdigit((unsigned char)*name))
            return NULL;
        char *end = NULL;
        unsigned long value = strtoul(name, &end, 10);
        if (*name == '0' && end > name + 1)
            return NULL;
        *number = MIN(value, UINT32_MAX);
        number = &expert;
        name = end;
    }
    return model_find_module(model, spec, layer, expert, module) ? name : NULL;
}

/* Returns where the byte `end` follows a module's path in the name, or NULL. */
static const char *find_path(const struct model_config *model, const char *name, char end,
                             uint32_t *module)
{
    for (uint32_t i = 0; i < model->spec_count; i++) {
        const struct module_spec *spec = &model->specs[i];
        const char *rest = match(model, spec, spec->path, strlen(spec->path), name, module);
        if (rest && *rest == end)
            return rest;
    }
    return NULL;
}

const char *module_path_find(const struct model_config *model, const char *name, uint32_t *module)
{
    const char *dot = find_path(model, name, '.', module);
    return dot ? dot + 1 : NULL;
}

const char *module_alias_find(const struct model_config *model, const char *name, uint32_t *module)
{
    for (uint32_t i = 0; i < model->spec_count; i++) {
        const struct module_spec *spec = &model->specs[i];
        if (!*spec->alias)
            continue;
        const char *rest = match(model, spec, spec->alias, strlen(spec->alias), name, module);
        if (rest && *rest == '.')
            return rest + 1;
    }
    return NULL;
}

bool module_path_is(const struct model_config *model, const char *name, uint32_t *module)
{
    return find_path(model, name, '\0', module);
}

static bool starts_source(const struct module_spec *spec)
{
    return *spec->source && spec->first_row == 0;
}

bool module_source_find(const struct model_config *model, const char *name, uint32_t *module)
{
    for (uint32_t i = 0; i < model->spec_count; i++) {
        const struct module_spec *spec = &model->specs[i];
        if (!starts_source(spec))
            continue;
        const char *rest = match(model, spec, spec->source, strlen(spec->source), name, module);
        if (rest && !*rest)
            return true;
    }
    return false;
}

bool module_source_next(const struct model_config *model, uint32_t *module)
{
    struct module_info info = model_module(model, *module);
    const struct module_spec *own = &model->specs[info.spec];
    uint32_t row = (own->first_row + own->outputs) % own->source_rows;
    for (uint32_t i = 0; i < model->spec_count; i++) {
        const struct module_spec *spec = &model->specs[i];
        if (spec->first_row == row && strcmp(spec->source, own->source) == 0)
            return model_find_module(model, spec, info.layer, info.expert + (row == 0), module);
    }
    return false;
}

uint32_t module_sources_in(const struct model_config *model, const char *holder,
                           uint32_t modules[MAX_SPECS])
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < model->spec_count; i++) {
        const struct module_spec *spec = &model->specs[i];
        if (!starts_source(spec))
            continue;
        size_t length = strrchr(spec->source, '.') - spec->source;
        const char *rest = match(model, spec, spec->source, length, holder, &modules[count]);
        count += rest && !*rest;
    }
    return count;
}
