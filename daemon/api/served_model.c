#include "api/served_model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/admin/admin.h"
#include "api/grants.h"
#include "base/memory.h"
#include "hub/hub.h"
#include "hub/s3.h"

struct resolution {
    const struct service *service;
    const struct model_query *query;
    const char *token; /* empty without one */
    struct served_model *model;
};

bool model_query_read_source(const json_t *object, struct model_query *query, struct error *err)
{
    static const char *const names[] = {
        [SOURCE_HUB] = "hub", [SOURCE_S3] = "s3", [SOURCE_LOCAL] = "local"};
    const char *name = names[SOURCE_HUB];
    if (!json_read_string(object, "adapter_source", &name, err) ||
        !json_read_string(object, "api_token", &query->token, err))
        return false;
    for (query->source = 0; query->source < COUNT_OF(names); query->source++)
        if (strcmp(names[query->source], name) == 0)
            return true;
    return fail_field(err, "adapter_source", "adapter_source must be hub, s3 or local");
}

static bool may_wait(const struct resolution *resolution)
{
    resolution->model->must_wait = !resolution->query->may_wait;
    return resolution->query->may_wait;
}

/* A refusal of a token or of the daemon's key must not pass for one of the caller's API key. */
static bool is_denial(const struct error *err)
{
    return err->code == ERR_UNAUTHORIZED || err->code == ERR_FORBIDDEN ||
           err->code == ERR_NOT_FOUND;
}

/* ---- Names that are not in the catalog yet */

/* S3 is read with the daemon's key, so a glob opens it only by saying so. */
static bool may_import(const struct resolution *resolution, const char *source)
{
    const char *glob = resolution->service->auto_import;
    struct hub_source parsed;
    struct error ignored;
    if (resolution->query->source == SOURCE_LOCAL)
        return true;
    if (!glob || !registry_name_matches(glob, source))
        return false;
    return s3_is_source(source) ? s3_is_source(glob)
                                : hub_source_parse(source, false, &parsed, &ignored);
}

/* `err` comes in saying that there is no such name, and stays so if nothing may be imported. */
static bool import_missing(const struct resolution *resolution, const char *name, struct error *err)
{
    const struct model_query *query = resolution->query;
    bool local = query->source == SOURCE_LOCAL;
    if (local && !query->caller->is_admin)
        return fail(
            err, ERR_FORBIDDEN,
            "'%.255s' is not in the catalog, and only an administrator can name a local path",
            name);
    if (strchr(name, '@') || !registry_name_matches(caller_adapters(query->caller), name))
        return false;
    char *source =
        xasprintf("%s%s", query->source == SOURCE_S3 && !s3_is_source(name) ? S3_SCHEME : "", name);
    struct demand demand = {name, source, local, resolution->token};
    bool ok = may_import(resolution, source) && may_wait(resolution) &&
              admin_import_on_demand(resolution->service->admin, &demand, err);
    if (!ok && is_denial(err))
        err->code = ERR_NOT_FOUND;
    free(source);
    return ok;
}

/* ---- One name */

static bool check_readable(const struct resolution *resolution, const struct selected *term,
                           struct error *err)
{
    struct grants *grants = resolution->service->grants;
    const char *source = term->restricted_source, *token = resolution->token;
    if (!source || grants_have(grants, source, token))
        return true;
    err->code = ERR_NOT_FOUND;
    if (may_wait(resolution) && grants_obtain(grants, source, token, err))
        return true;
    if (!is_denial(err))
        return fail_context(err, "check the token for '%s'", term->name);
    return fail(err, ERR_NOT_FOUND,
                "no adapter is named '%s', or it needs an api_token that can "
                "read it on the hub",
                term->name);
}

static bool resolve_name(const struct resolution *resolution, const char *name,
                         struct selection *out, struct error *err)
{
    struct registry *registry = resolution->service->registry;
    const char *visible = caller_adapters(resolution->query->caller);
    bool ok = registry_resolve(registry, name, visible, out, err);
    if (!ok && err->code == ERR_NOT_FOUND && import_missing(resolution, name, err))
        ok = registry_resolve(registry, name, visible, out, err);
    for (uint32_t i = 0; ok && i < out->count; i++)
        ok = check_readable(resolution, &out->terms[i], err);
    if (!ok) {
        selection_free(out);
        snprintf(err->field, sizeof err->field, "model");
    }
    return ok;
}

/* ---- Blends */

static bool add_part(const struct resolution *resolution, uint32_t index, struct error *err)
{
    struct selection *parts = &resolution->model->selection, one;
    if (!resolve_name(resolution, resolution->query->part_names[index], &one, err))
        return false;
    bool plain = one.count == 1 && one.terms->weight == 1;
    if (plain) {
        parts->terms = xreallocarray(parts->terms, index + 1, sizeof *parts->terms);
        parts->terms[index] = one.terms[--one.count];
        parts->terms[index].weight = resolution->query->part_weights[index];
        parts->count++;
    }
    selection_free(&one);
    return plain || fail_field(err, "merged_adapters", "merged_adapters can't have a mix as an id");
}

static char *blend_label(const struct selection *parts)
{
    struct buffer label = {0};
    for (uint32_t i = 0; i < parts->count; i++)
        buffer_printf(&label, "%s%s:%g", i ? "," : "merged(", parts->terms[i].label,
                      parts->terms[i].weight);
    buffer_append_byte(&label, ')');
    return buffer_take(&label);
}

static bool resolve_blend(const struct resolution *resolution, struct error *err)
{
    struct served_model *model = resolution->model;
    struct selection *parts = &model->selection;
    bool ok = true;
    for (uint32_t i = 0; ok && i < resolution->query->part_count; i++)
        ok = add_part(resolution, i, err);
    if (!ok)
        return false;
    struct blend blend = {parts->terms, parts->count, resolution->query->recipe};
    model->blend = blends_find(resolution->service->blends, &blend);
    if (!model->blend && !may_wait(resolution))
        return fail(err, ERR_NOT_FOUND, "the merge has not been made yet");
    if (!model->blend)
        model->blend = blends_make(resolution->service->blends, &blend, err);
    if (!model->blend)
        return fail_context(err, "merged_adapters");
    parts->label = blend_label(parts);
    parts->digest = model->blend->digest;
    return version_text(parts->terms->version, &model->text, err);
}

/* ---- The whole */

static bool take_selection(struct served_model *model, struct error *err)
{
    model->vocab = model->selection.terms[0].version->vocab; /* A mix has only one. */
    return selection_text(&model->selection, &model->text, err);
}

static bool resolve_adapter(const struct resolution *resolution, struct error *err)
{
    struct served_model *model = resolution->model;
    if (!resolve_name(resolution, resolution->query->name, &model->selection, err)) {
        if (err->code == ERR_NOT_FOUND)
            error_set(err, err->code, "model", "%s (the base model is '%s')", err->message,
                      resolution->service->base.served_name);
        return false;
    }
    return take_selection(model, err);
}

/* It stands for the base, so every caller may use it, and none can make it be imported. */
static bool resolve_default(const struct resolution *asked, struct error *err)
{
    const char *name = asked->service->default_adapter;
    struct served_model *model = asked->model;
    if (!registry_resolve(asked->service->registry, name, NULL, &model->selection, err)) {
        if (err->code == ERR_NOT_FOUND) /* The message could suggest another tenant's name. */
            error_set(err, err->code, "model", "the default adapter '%s' has been removed", name);
        return false;
    }
    return check_readable(asked, model->selection.terms, err) && take_selection(model, err);
}

bool served_model_is_base(const struct service *service, const char *name)
{
    return !name || !*name || base_model_match(&service->base, name);
}

bool served_model_resolve(const struct service *service, const struct model_query *query,
                          struct served_model *out, struct error *err)
{
    const struct base_model *base = &service->base;
    *out = (struct served_model){.text = base->text, .vocab = base->config->shape.vocab};
    bool names_base = !query->part_count && served_model_is_base(service, query->name);
    if (names_base && !(service->default_adapter && query->caller))
        return true;
    struct resolution resolution = {service, query,
                                    query->token ? query->token : query->caller->hub_token, out};
    bool ok = names_base          ? resolve_default(&resolution, err)
              : query->part_count ? resolve_blend(&resolution, err)
                                  : resolve_adapter(&resolution, err);
    if (!ok)
        selection_free(&out->selection);
    return ok;
}

void served_model_free(struct served_model *model)
{
    selection_free(&model->selection);
    version_release(model->blend);
    model->blend = NULL;
}
