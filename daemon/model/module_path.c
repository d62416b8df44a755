#include "model/module_path.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"

#define PLAIN_PREFIX "model."
#define WRAPPED_PREFIX "model.language_model."
#define OLDER_WRAPPER "language_model." /* it held the whole causal model, with the head */

/* The longer ones come first. */
static const char *const prefixes[] = {
    WRAPPED_PREFIX,
    (OLDER_WRAPPER PLAIN_PREFIX),
    PLAIN_PREFIX,
};

const char *module_prefix_of(const struct model_config *model, const char *name)
{
    for (size_t i = model->wrappable ? 0 : COUNT_OF(prefixes) - 1; i < COUNT_OF(prefixes); i++)
        if (text_starts_with(name, prefixes[i]))
            return prefixes[i];
    return NULL;
}

const char *module_usual_prefix(const struct model_config *model)
{
    return model->wrapped ? WRAPPED_PREFIX : PLAIN_PREFIX;
}

struct module_name module_name(const char *prefix, const char *path)
{
    struct module_name name;
    const char *rest = text_after(path, PLAIN_PREFIX);
    if (!rest)
        prefix = *path && text_starts_with(prefix, OLDER_WRAPPER) ? OLDER_WRAPPER : "";
    snprintf(name.text, sizeof name.text, "%s%s", prefix, rest ? rest : path);
    return name;
}

uint32_t module_whole_outputs(const struct model_config *model, const struct module_info *info)
{
    const struct module_spec *spec = &model->specs[info->spec];
    return spec_is_part(spec) ? spec->source_rows : info->outputs;
}

bool module_next_part(const struct model_config *model, uint32_t *module)
{
    struct module_info info = model_module(model, *module);
    const struct module_spec *own = &model->specs[info.spec];
    return spec_is_part(own) && own->first_row + own->outputs < own->source_rows &&
           model_find_module(model, own + 1, info.layer, info.expert, module);
}

/* Skips the name's prefix, and returns how much of the pattern that stands for. */
static size_t skip_prefix(const struct model_config *model, const char *pattern, const char **name)
{
    if (!model->wrappable)
        return 0;
    bool is_head = !text_starts_with(pattern, PLAIN_PREFIX);
    const char *prefix = is_head ? OLDER_WRAPPER : module_prefix_of(model, *name);
    if (!prefix || !text_starts_with(*name, prefix))
        return 0;
    *name += strlen(prefix);
    return is_head ? 0 : strlen(PLAIN_PREFIX);
}

/* Matches the start of `name` against `length` bytes of a spec's pattern, and finds the module with
 * the numbers that stand there. Returns the rest of the name, or NULL. */
static const char *match(const struct model_config *model, const struct module_spec *spec,
                         const char *pattern, size_t length, const char *name, uint32_t *module)
{
    uint32_t layer = 0, expert = 0, *number = &layer;
    for (size_t i = skip_prefix(model, pattern, &name); i < length; i++) {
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

bool module_is_unused(const struct model_config *model, const char *name)
{
    for (uint32_t i = 0; i < model->spec_count; i++) {
        struct module_spec spec = model->specs[i];
        if (spec.outer || (spec.site != SITE_K && spec.site != SITE_V && spec.site != SITE_K_NORM))
            continue;
        memset(spec.layers, 0xff, sizeof spec.layers);
        uint32_t module = 0;
        const char *rest = match(model, &spec, spec.path, strlen(spec.path), name, &module);
        if (rest && *rest == '.')
            return model->layers[model_module(model, module).layer].attention.borrows;
    }
    return false;
}

bool module_path_is(const struct model_config *model, const char *name, uint32_t *module)
{
    return find_path(model, name, '\0', module);
}

static bool starts_source(const struct module_spec *spec)
{
    return *spec->source && spec->first_row == 0;
}

bool module_source_find_with(const struct model_config *model, const char *name, const char *ending,
                             uint32_t *module)
{
    for (uint32_t i = 0; i < model->spec_count; i++) {
        const struct module_spec *spec = &model->specs[i];
        if (!starts_source(spec) || (*ending && !spec->interleaved))
            continue;
        const char *rest = match(model, spec, spec->source, strlen(spec->source), name, module);
        if (rest && strcmp(rest, ending) == 0)
            return true;
    }
    return false;
}

bool module_source_find(const struct model_config *model, const char *name, uint32_t *module)
{
    return module_source_find_with(model, name, "", module);
}

struct source_rows spec_source_rows(const struct module_spec *spec)
{
    if (!spec->interleaved)
        return (struct source_rows){spec->first_row, 1};
    return (struct source_rows){spec->first_row / spec->outputs, spec->source_rows / spec->outputs};
}

bool module_source_next(const struct model_config *model, uint32_t *module)
{
    struct module_info info = model_module(model, *module);
    const struct module_spec *own = &model->specs[info.spec];
    uint32_t row = (own->first_row + own->outputs) % own->source_rows;
    for (uint32_t i = 0; i < model->spec_count; i++) {
        const struct module_spec *spec = &model->specs[i];
        if (spec->first_row == row && strcmp(spec->source, own->source) == 0 &&
            model_find_module(model, spec, info.layer, info.expert + (row == 0), module))
            return true;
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
