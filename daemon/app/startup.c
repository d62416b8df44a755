#include "app/startup.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/host_cache/host_cache.h"
#include "adapters/import/import.h"
#include "api/access/grants.h"
#include "api/access/keys.h"
#include "api/admin/admin.h"
#include "api/metrics/metrics.h"
#include "app/engines.h"
#include "app/model_source.h"
#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "engine/replicas/replicas.h"
#include "formats/fingerprint.h"
#include "text/chat/chat.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

#define IMPORT_THREADS 4
#define MAX_TEMPLATE_BYTES MIB

/* ---- The base model */

static bool locate_model(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    char commit[HUB_COMMIT_BYTES];
    struct model_source source = {
        .text = options->model,
        .select = options->load_format == LOAD_DUMMY ? hub_select_model_without_weights
                                                     : hub_select_model,
        .commit = store_base_commit(startup->service.store, options->model, commit) ? commit : NULL,
        .cancel = &startup->cancel,
    };
    if (!model_source_locate(source, &startup->snapshot, err))
        return false;
    struct base_model *base = &startup->service.base;
    base->served_name = options->served_model_names.items[0];
    base->other_names = options->served_model_names.items + 1;
    base->ignored_keys = options->ignored_keys.items;
    base->source = options->model;
    base->commit = *startup->snapshot.commit ? startup->snapshot.commit : NULL;
    base->folder = startup->snapshot.folder;
    base->config = &startup->model;
    return true;
}

static bool read_model(struct startup *startup, struct error *err)
{
    struct base_model *base = &startup->service.base;
    if (!model_config_read(base->folder, startup->options->rope_scaling, &startup->model, err) ||
        !model_config_quantize(&startup->model, startup->options->quantize, err))
        return false;
    if (startup->options->load_format == LOAD_DUMMY) {
        base->fingerprint = model_fingerprint(&startup->model);
        return true;
    }
    struct checkpoint *checkpoint = checkpoint_open(base->folder, &startup->model, err);
    if (!checkpoint)
        return false;
    startup->model = *checkpoint_model(checkpoint);
    base->fingerprint = checkpoint_fingerprint(checkpoint);
    base->checkpoint = startup->checkpoint = checkpoint;
    return true;
}

/* ---- Text */

/* A value without a brace can't be a template, so it is a path even when there is no such file. */
static bool replace_template(struct startup *startup, const char *value, struct error *err)
{
    struct buffer source = {0};
    struct chat *chat = NULL;
    bool ok = true;
    bool is_source = strchr(value, '{') && !path_is_file(value);
    bool is_json = !is_source && text_ends_with(value, ".json");
    if (is_source)
        buffer_append_text(&source, value);
    else
        ok = file_read(value, MAX_TEMPLATE_BYTES, &source, err);
    ok = ok && (source.length > 0 || fail(err, ERR_INVALID, "%s is empty", value));
    ok = ok && (is_json ? chat_from_json : chat_from_template)(buffer_text(&source), source.length,
                                                               startup->chat, &chat, err);
    buffer_free(&source);
    if (!ok)
        return fail_context(err, "--chat-template");
    chat_free(startup->chat);
    startup->chat = chat;
    return true;
}

/* `text` may be NULL. */
static bool read_template_variables(struct service *service, const char *text, struct error *err)
{
    const char *option = "--default-chat-template-kwargs";
    if (!text)
        return true;
    json_t *variables = service->template_variables =
        json_parse_exact(text, strlen(text), option, err);
    if (variables && (!json_is_object(variables) || json_wide_number(variables)))
        return fail(err, ERR_INVALID, "%s must be a JSON object", option);
    if (json_field(variables, "chat_template"))
        return fail(err, ERR_INVALID, "%s can't set chat_template; use --chat-template", option);
    return variables != NULL;
}

static bool load_tokenizer(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    const char *folder = startup->service.base.folder;
    if (options->load_format == LOAD_DUMMY && !tokenizer_exists(folder)) {
        log_info("the model has no tokenizer: prompts must be token ids, and replies have no text");
        return true;
    }
    if (!tokenizer_load(folder, &startup->tokenizer, err) ||
        !chat_load(folder, NULL, &startup->chat, err) ||
        (options->chat_template && !replace_template(startup, options->chat_template, err)))
        return false;
    struct error problem;
    if (chat_has_template(startup->chat) && !chat_check(startup->chat, &problem))
        log_warning("chat requests will be refused: %s", problem.message);
    return true;
}

static bool load_text(struct startup *startup, struct error *err)
{
    struct service *service = &startup->service;
    struct end_tokens ends;
    if (!load_tokenizer(startup, err) ||
        !end_tokens_read(service->base.folder, startup->model.shape.vocab, &ends, err))
        return false;
    struct model_text *text = &service->base.text;
    text->tokenizer = startup->tokenizer;
    text->chat = startup->chat;
    text->end_token_count = ends.count;
    memcpy(text->end_tokens, ends.ids, sizeof text->end_tokens);
    model_text_add_chat_end(text);
    return true;
}

static bool read_defaults(struct startup *startup, struct error *err)
{
    struct request_defaults *defaults = &startup->service.defaults;
    const char *overrides = startup->options->sampling_overrides;
    defaults->source = startup->options->request_defaults;
    json_t *warnings = json_array();
    bool ok = defaults->source != DEFAULTS_OF_MODEL ||
              sampling_defaults_read(startup->service.base.folder, &defaults->base, warnings, err);
    if (json_array_size(warnings))
        log_warning("%s", json_string_value(json_array_get(warnings, 0)));
    json_decref(warnings);
    return ok && (!overrides || sampling_defaults_parse(overrides, &defaults->overrides, err) ||
                  fail_context(err, "--override-generation-config"));
}

/* ---- --lora-modules */

struct module_imports {
    struct startup *startup;
    atomic_bool failed;
    struct error error; /* of the one that set `failed` */
};

static void import_module(void *context, size_t index)
{
    struct module_imports *imports = context;
    struct startup *startup = imports->startup;
    if (imports->failed)
        return;
    const char *item = startup->options->lora_modules.items[index];
    size_t name_length = strcspn(item, "=");
    char *name = xmemdup(item, name_length);
    struct import_request request = {
        .name = name,
        .source = item + name_length + 1,
        .intent = IMPORT_MODULE,
        .cancel = &startup->cancel,
    };
    struct import_result result;
    struct error err;
    if (import_adapter(startup->service.catalog, &request, &result, &err)) {
        if (result.removed)
            log_info("adapter %s: the version that --lora-modules gives was removed, and stays so",
                     name);
        else
            log_info("adapter %s@%u: rank %u, %s%s", name, result.number, result.rank,
                     size_text(result.size_bytes).text,
                     result.added ? "" : ", already in the catalog");
        for (size_t i = 0; i < json_array_size(result.warnings); i++)
            log_warning("adapter %s: %s", name,
                        json_string_value(json_array_get(result.warnings, i)));
        import_result_free(&result);
    } else if (!atomic_exchange(&imports->failed, true)) {
        error_set(&imports->error, err.code, "", "--lora-modules %s: %s", name, err.message);
    }
    free(name);
}

static bool import_modules(struct startup *startup, struct error *err)
{
    struct module_imports imports = {.startup = startup};
    jobs_for_each(IMPORT_THREADS, startup->options->lora_modules.count, import_module, &imports);
    *err = imports.error;
    return !imports.failed;
}

/* Only in the catalog: admin_restore loads what is pinned there. */
static bool record_pins(const struct startup *startup, struct error *err)
{
    const struct text_list *pins = &startup->options->pins;
    for (size_t i = 0; i < pins->count; i++)
        if (!catalog_set_pinned(startup->service.catalog, pins->items[i], true, ANY_VERSION, err))
            return fail_context(err, "--pin");
    return true;
}

/* Only a running daemon can rebase, promote or enable it. Its requests are refused until then. */
static bool check_default_adapter(const struct service *service, struct error *err)
{
    if (!service->default_adapter || catalog_check_default(service->catalog, err))
        return true;
    if (err->code != ERR_CONFLICT)
        return fail_context(err, "--default-adapter");
    log_warning("--default-adapter: requests that name no adapter are refused: %s", err->message);
    return true;
}

/* ---- The whole */

static bool open_catalog(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    struct service *service = &startup->service;
    struct catalog_limits limits = {options->keep_versions, options->store_bytes,
                                    options->default_adapter};
    if (!catalog_open(service->store, &service->base, limits, service->history, &service->catalog,
                      err))
        return false;
    service->metrics = metrics_new();
    service->admin = admin_new(service);
    service->lora_modules = options->lora_modules.items;
    service->auto_import = options->auto_import;
    service->default_adapter = options->default_adapter;
    service->grants = grants_new();
    service->blends = blends_new(service->catalog);
    return keys_open(service->store, &service->keys, err);
}

bool startup_run(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    struct service *service = &startup->service;
    service->started_ms = clock_wall_ms();
    service->tool_format = options->tool_call_parser;
    service->grammars = grammar_cache_new();
    if (!read_template_variables(service, options->template_variables, err) ||
        !store_open(options->state, &service->store, err) ||
        !devices_choose(options->device, &startup->devices, err))
        return false;

    /* The workers start as early as they can, and load their weights during the rest. */
    return locate_model(startup, err) && read_model(startup, err) &&
           history_open(service->store, &service->history, err) &&
           startup_launch_engines(startup, err) && load_text(startup, err) &&
           read_defaults(startup, err) && open_catalog(startup, err) &&
           import_modules(startup, err) && record_pins(startup, err) &&
           check_default_adapter(service, err) && startup_await_engines(startup, err) &&
           admin_restore(service->admin, options_given(options, &options->plan.adapter_fraction),
                         err);
}

void startup_stop_engines(struct startup *startup)
{
    struct replicas *replicas = startup->service.replicas;
    admin_stop(startup->service.admin);
    replicas_stop(replicas);
    startup->service.replicas = NULL;
    while (mailbox_deliver(startup->mailbox))
        continue;
    replicas_free(replicas);
}

void startup_free(struct startup *startup)
{
    struct service *service = &startup->service;
    json_decref(service->template_variables);
    grammar_cache_free(service->grammars);
    host_cache_free(service->host_cache);
    admin_free(service->admin);
    metrics_free(service->metrics);
    keys_close(service->keys);
    grants_free(service->grants);
    blends_free(service->blends);
    catalog_close(service->catalog);
    history_close(service->history);
    store_close(service->store);
    layout_free(&service->layout);
    free(startup->devices.items);
    chat_free(startup->chat);
    tokenizer_free(startup->tokenizer);
    checkpoint_close(startup->checkpoint);
}
