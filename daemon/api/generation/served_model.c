#include "api/generation/served_model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/access/grants.h"
#include "api/access/redaction.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text/cstring.h"
#include "control/requests.h"
#include "hub/hub.h"
#include "hub/s3/s3.h"

struct resolution {
    const struct models *models;
    const struct model_query *query;
    const char *token; /* empty without one */
    struct served_model *model;
    const atomic_bool *given_up; /* NULL unless it may wait for the hub */
    bool needs_hub;
    char *unchecked_source; /* a restricted one that the last lookup met, and had no grant for */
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

/* Some clients send a user's id as a number, which is the same session as its digits. */
static uint64_t session_in(const json_t *id)
{
    if (json_is_string(id))
        return session_of(json_string_value(id), json_string_length(id));
    struct buffer digits = {0};
    if (json_is_integer(id) || json_wide_integer(id))
        json_append(&digits, id);
    uint64_t session = session_of(digits.data, digits.length);
    buffer_free(&digits);
    return session;
}

void model_query_read_session(const json_t *body, struct model_query *query)
{
    const json_t *ids[] = {
        json_field(body, "user"),
        json_field(body, "safety_identifier"),               /* OpenAI's successor to it */
        json_field(json_field(body, "metadata"), "user_id"), /* Anthropic's */
        json_field(json_field(body, "parameters"), "user"),  /* where LoRAX has its settings */
        json_field(body, "prompt_cache_key"),
        json_field(body, "session_id"), /* vLLM's */
    };
    query->session = NO_SESSION;
    for (size_t i = 0; i < COUNT_OF(ids) && query->session == NO_SESSION; i++)
        query->session = session_in(ids[i]);
    if (query->session == NO_SESSION)
        query->session = query->caller->session;
}

static bool may_wait(struct resolution *resolution)
{
    resolution->needs_hub = !resolution->given_up;
    return !resolution->needs_hub;
}

/* Whether the hub or S3 refused. That is reported as 404, because a 401 or 403 would seem to be
 * about the caller's own API key. */
static bool is_denial(const struct error *err)
{
    return err->code == ERR_UNAUTHORIZED || err->code == ERR_FORBIDDEN ||
           err->code == ERR_NOT_FOUND;
}

/* ---- Names that are not in the catalog yet */

/* S3 is read with the daemon's key, so only a glob that starts with s3:// allows it. */
static bool may_import(const struct resolution *resolution, const char *source)
{
    const char *glob = resolution->models->auto_import;
    struct hub_source parsed;
    struct error ignored;
    if (resolution->query->source == SOURCE_LOCAL)
        return true;
    if (!glob || !catalog_name_matches(glob, source))
        return false;
    return s3_is_source(source) ? s3_is_source(glob)
                                : hub_source_parse(source, false, &parsed, &ignored);
}

/* The daemon's token may be there for the base alone. A client's import reads a private repository
 * with it only where the glob spells out the organization. */
static bool check_daemons_token(const struct resolution *resolution, const char *source,
                                struct error *err)
{
    const char *glob = resolution->models->auto_import;
    if (resolution->query->caller->is_admin || *resolution->token || s3_is_source(source) ||
        strcspn(glob, "*?[") >= strcspn(glob, "/"))
        return true;
    struct hub_settings settings;
    return hub_settings_from_environment(&settings, err) &&
           (!*settings.token || grants_obtain(resolution->models->grants, source, "", err));
}

/* The name that the repository has or gets in the catalog, which the caller frees; or NULL. */
static char *import_repository(struct resolution *resolution, const char *name, const char *source,
                               struct error *err)
{
    const struct model_query *query = resolution->query;
    struct catalog *catalog = resolution->models->catalog;
    bool local = query->source == SOURCE_LOCAL;
    char *known = local ? NULL : catalog_name_of_repository(catalog, source);
    if (known || !may_wait(resolution))
        return known;
    if (!check_daemons_token(resolution, source, err))
        return NULL;
    const char *owner = caller_owner(query->caller, "(no tenant)");
    struct import_demand demand = {
        name, source, local, resolution->token, owner, resolution->given_up};
    if (control_import_on_demand(resolution->models->control, &demand, err))
        return xstrdup(name);
    return local ? NULL
                 : catalog_name_of_repository(catalog, source); /* Another import may have won. */
}

/* As above. `err` comes in saying that there is no such name, and stays so if nothing may be
 * imported. */
static char *import_missing(struct resolution *resolution, const char *spelling, struct error *err)
{
    const struct model_query *query = resolution->query;
    bool local = query->source == SOURCE_LOCAL;
    if (local && !query->caller->is_admin) {
        error_set(err, ERR_FORBIDDEN, "",
                  "'%.255s' is not in the catalog, and only an administrator can name a local path",
                  spelling);
        return NULL;
    }
    size_t length = strlen(spelling);
    while (!local && length > 0 && spelling[length - 1] == '/')
        length--;
    char *name = xmemdup(spelling, length);
    char *source =
        xasprintf("%s%s", query->source == SOURCE_S3 && !s3_is_source(name) ? S3_SCHEME : "", name);
    struct error unknown = *err;
    bool allowed = !strchr(name, '@') &&
                   catalog_name_matches(caller_adapters(query->caller), name) &&
                   may_import(resolution, source);
    char *imported = allowed ? import_repository(resolution, name, source, err) : NULL;

    /* The hub's own refusal would tell a client which private repositories exist. */
    if (!imported && is_denial(err) && !query->caller->is_admin)
        *err = unknown;
    if (!imported && is_denial(err))
        err->code = ERR_NOT_FOUND;
    free(source);
    free(name);
    return imported;
}

/* ---- One name */

static bool check_readable(struct resolution *resolution, const struct selected *term,
                           struct error *err)
{
    struct grants *grants = resolution->models->grants;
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

static bool has_grant(void *context, const char *source)
{
    struct resolution *resolution = context;
    bool granted = grants_have(resolution->models->grants, source, resolution->token);
    if (!granted && !resolution->unchecked_source)
        resolution->unchecked_source = xstrdup(source);
    return granted;
}

/* A name that the token can't read gets the same error as one that is not in the catalog. */
static bool look_up(struct resolution *resolution, const char *name, struct selection *out,
                    struct error *err)
{
    const struct models *models = resolution->models;
    const char *visible = caller_adapters(resolution->query->caller);
    struct reader reader = {has_grant, resolution, resolution->query->session};
    for (int grants = 0;; grants++) {
        bool found = catalog_resolve_for(models->catalog, name, visible, &reader, out, err);
        char *source = resolution->unchecked_source;
        resolution->unchecked_source = NULL;
        struct error refusal = {.code = ERR_NOT_FOUND};
        bool again = !found && source && grants < MAX_MIX_TERMS && may_wait(resolution) &&
                     grants_obtain(models->grants, source, resolution->token, &refusal);
        free(source);
        if (again)
            continue;
        if (!is_denial(&refusal))
            error_set(err, refusal.code, "", "check the token: %s", refusal.message);
        return found;
    }
}

static bool resolve_name(struct resolution *resolution, const char *name, struct selection *out,
                         struct error *err)
{
    char *step_zero = name_of_step_zero(name);
    bool ok = (step_zero && look_up(resolution, step_zero, out, err)) ||
              look_up(resolution, name, out, err);
    free(step_zero);
    if (!ok && err->code == ERR_NOT_FOUND) {
        struct error unknown = *err;
        char *imported = import_missing(resolution, name, err);
        ok = imported && look_up(resolution, imported, out, err);
        if (!ok && imported && err->code == ERR_NOT_FOUND)
            *err = unknown; /* It is under a name that the caller may not learn. */
        free(imported);
    }
    for (uint32_t i = 0; ok && i < out->count; i++)
        ok = check_readable(resolution, &out->terms[i], err);
    if (!ok) {
        selection_free(out);
        snprintf(err->field, sizeof err->field, "model");
    }
    return ok;
}

/* ---- Blends */

static bool add_part(struct resolution *resolution, uint32_t index, struct error *err)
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

static struct blend blend_of(const struct model_query *query, const struct served_model *model)
{
    return (struct blend){model->selection.terms, model->selection.count, query->recipe};
}

static bool select_blend(struct resolution *resolution, struct error *err)
{
    for (uint32_t i = 0; i < resolution->query->part_count; i++)
        if (!add_part(resolution, i, err))
            return false;
    struct served_model *model = resolution->model;
    struct blend blend = blend_of(resolution->query, model);
    model->blend = blends_find(resolution->models->blends, &blend);
    model->selection.label = blend_label(&model->selection);
    return true;
}

/* ---- Selecting */

static bool select_adapter(struct resolution *resolution, struct error *err)
{
    if (resolve_name(resolution, resolution->query->name, &resolution->model->selection, err))
        return true;
    if (err->code == ERR_NOT_FOUND)
        error_set(err, err->code, "model", "%s (the base model is '%s'%s)", err->message,
                  resolution->models->base->served_name,
                  resolution->models->auto_import
                      ? "; a private adapter needs an api_token that can read it"
                      : "");
    return false;
}

/* The default adapter stands for the base, so every caller may use it, and none can make it be
 * imported. */
static bool select_default(struct resolution *asked, struct error *err)
{
    const char *name = asked->models->default_adapter;
    struct served_model *model = asked->model;
    char *bare_name = xmemdup(name, strcspn(name, "@"));
    model->is_unnamed = !catalog_name_matches(caller_adapters(asked->query->caller), bare_name);
    free(bare_name);

    struct reader reader = {.session = asked->query->session};
    bool found =
        catalog_resolve_for(asked->models->catalog, name, NULL, &reader, &model->selection, err);
    if (found && check_readable(asked, model->selection.terms, err))
        return true;
    if (model->is_unnamed)
        error_set(err, err->code, "model", "the default adapter can't be served");
    else if (!found && err->code == ERR_NOT_FOUND) /* The hint could name another's adapter. */
        error_set(err, err->code, "model", "the default adapter '%s' has been removed", name);
    return false;
}

bool served_model_is_base(const struct models *models, const char *name)
{
    return !name || !*name || base_model_match(models->base, name);
}

static enum selection_outcome select_model(const struct models *models,
                                           const struct model_query *query,
                                           const atomic_bool *given_up, struct served_model *out,
                                           struct error *err)
{
    const struct base_model *base = models->base;
    *out = (struct served_model){
        .text = base->text, .vocab = base->config->shape.vocab, .has_tower = base->config->wrapped};
    bool names_base = !query->part_count && served_model_is_base(models, query->name);
    if (names_base && !(models->default_adapter && query->caller))
        return MODEL_SELECTED;
    const char *token = query->token ? query->token : query->caller->hub_token;
    struct resolution resolution = {models, query, token, out, .given_up = given_up};
    bool ok = names_base          ? select_default(&resolution, err)
              : query->part_count ? select_blend(&resolution, err)
                                  : select_adapter(&resolution, err);
    if (ok)
        return MODEL_SELECTED;
    selection_free(&out->selection);
    return resolution.needs_hub ? MODEL_NEEDS_HUB : MODEL_REFUSED;
}

enum selection_outcome served_model_select(const struct models *models,
                                           const struct model_query *query,
                                           struct served_model *out, struct error *err)
{
    return select_model(models, query, NULL, out, err);
}

bool served_model_fetch(const struct models *models, const struct model_query *query,
                        const atomic_bool *given_up, struct served_model *out, struct error *err)
{
    return select_model(models, query, given_up, out, err) == MODEL_SELECTED;
}

/* ---- Loading */

/* The term whose tokenizer, template and end tokens the model has. */
static const struct selected *text_term(const struct model_query *query,
                                        const struct served_model *model)
{
    return query->part_count ? model->selection.terms : selection_heaviest(&model->selection);
}

bool served_model_may_be_slow(const struct model_query *query, const struct served_model *model)
{
    return model->selection.count > 0 &&
           ((query->part_count && !model->blend) || text_term(query, model)->content->own_text);
}

static bool load_text(const struct model_query *query, struct served_model *model,
                      struct error *err)
{
    const struct selected *term = text_term(query, model);
    if (content_text(term->content, &model->text, err))
        return true;
    log_warning("%s", err->message);
    error_redact_load(query->caller, model->is_unnamed ? "the default adapter" : term->label, err);
    return false;
}

static bool load_blend(const struct models *models, const struct model_query *query,
                       struct served_model *model, struct error *err)
{
    struct blend blend = blend_of(query, model);
    if (!model->blend)
        model->blend = blends_make(models->blends, &blend, err);
    if (model->blend) {
        model->selection.digest = model->blend->digest;
        return true;
    }
    if (err->code == ERR_NOT_FOUND) { /* a file of the store */
        log_warning("%s: %s", model->selection.label, err->message);
        error_redact_load(query->caller, model->selection.label, err);
    }
    return fail_context(err, "merged_adapters");
}

bool served_model_load(const struct models *models, const struct model_query *query,
                       struct served_model *model, struct error *err)
{
    if (model->selection.count == 0)
        return true;
    if (!query->part_count)
        model->vocab =
            model->selection.terms->content->vocab; /* The terms of a mix share one vocabulary. */
    if ((!query->part_count || load_blend(models, query, model, err)) &&
        load_text(query, model, err))
        return true;
    struct draw draw = model->selection.draw; /* The failure counts against the version. */
    selection_free(&model->selection);
    model->selection.draw = draw;
    return false;
}

bool served_model_resolve(const struct models *models, const struct model_query *query,
                          struct served_model *out, struct error *err)
{
    return served_model_select(models, query, out, err) == MODEL_SELECTED &&
           served_model_load(models, query, out, err);
}

const char *served_model_label(const struct served_model *model)
{
    return model->is_unnamed ? NULL : model->selection.label;
}

void served_model_free(struct served_model *model)
{
    selection_free(&model->selection);
    blend_release(model->blend);
    model->blend = NULL;
}
