#include "app/startup.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/host_cache/host_cache.h"
#include "adapters/import/import.h"
#include "api/access/grants.h"
#include "api/access/keys.h"
#include "api/dialects/responses/store.h"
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
#include "control/control.h"
#include "engine/replicas/replicas.h"
#include "formats/fingerprint.h"
#include "model/gpu_support.h"
#include "text/chat/chat.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

#define IMPORT_THREADS 4
#define MAX_TEMPLATE_BYTES MIB

/* ---- The base model */

/* With every refusal that needs no weights. `path` is config.json or its folder. */
static bool read_config(struct startup *startup, const char *path, struct error *err)
{
    const struct options *options = startup->options;
    return model_config_read(path, options->rope_scaling, &startup->model, err) &&
           model_config_quantize(&startup->model, options->quantize, err) &&
           (startup->devices.items->kind != DEVICE_CUDA ||
            model_check_gpu(&startup->model,
                            startup->options->plan.kv_cache_dtype == KV_SETTING_FP8, err));
}

/* Of a model that will be refused, only config.json is fetched. read_model then says why. */
static bool select_files(struct hub_file *files, size_t count, void *context, struct error *err)
{
    struct startup *startup = context;
    if (!hub_select_config(files, count, NULL, err))
        return false;
    const char *config = hub_want_copy(files, count, "config.json");
    struct error refusal;
    if (!config || !read_config(startup, config, &refusal))
        return true;
    return startup->options->load_format == LOAD_DUMMY
               ? hub_select_model_without_weights(files, count, NULL, err)
               : hub_select_model(files, count, NULL, err);
}

static bool locate_model(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    char commit[HUB_COMMIT_BYTES];
    struct model_source source = {
        .text = options->model,
        .select = select_files,
        .select_context = startup,
        .commit = store_base_commit(startup->store, options->model, commit) ? commit : NULL,
        .cancel = &startup->cancel,
    };
    if (!model_source_locate(source, &startup->snapshot, err))
        return false;
    struct base_model *base = &startup->base;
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
    struct base_model *base = &startup->base;
    if (!read_config(startup, base->folder, err))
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
static bool read_template_variables(struct inference *inference, const char *text,
                                    struct error *err)
{
    const char *option = "--default-chat-template-kwargs";
    if (!text)
        return true;
    json_t *variables = inference->template_variables =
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
    const char *folder = startup->base.folder;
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
    struct end_tokens ends;
    if (!load_tokenizer(startup, err) ||
        !end_tokens_read(startup->base.folder, startup->model.shape.vocab, &ends, err))
        return false;
    struct model_text *text = &startup->base.text;
    text->tokenizer = startup->tokenizer;
    text->chat = startup->chat;
    text->end_token_count = ends.count;
    memcpy(text->end_tokens, ends.ids, sizeof text->end_tokens);
    model_text_add_chat_end(text);
    return true;
}

static bool read_defaults(struct startup *startup, struct error *err)
{
    struct request_defaults *defaults = &startup->service.inference.defaults;
    const char *overrides = startup->options->sampling_overrides;
    defaults->source = startup->options->request_defaults;
    defaults->logprobs_mode = startup->options->logprobs_mode;
    json_t *warnings = json_array();
    bool ok = defaults->source != DEFAULTS_OF_MODEL ||
              sampling_defaults_read(startup->base.folder, &defaults->base, warnings, err);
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
    if (import_adapter(startup->catalog, &request, &result, &err)) {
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

/* This only marks them in the catalog. control_restore loads what is pinned there. */
static bool record_pins(const struct startup *startup, struct error *err)
{
    const struct text_list *pins = &startup->options->pins;
    for (size_t i = 0; i < pins->count; i++)
        if (!catalog_set_pinned(startup->catalog, pins->items[i], true, ANY_VERSION, err))
            return fail_context(err, "--pin");
    return true;
}

/* A default adapter that needs a rebase, a promotion or enabling does not stop start-up, because
 * only a running daemon can do those. Its requests are refused until then. */
static bool check_default_adapter(const struct startup *startup, struct error *err)
{
    if (!startup->options->default_adapter || catalog_check_default(startup->catalog, err))
        return true;
    if (err->code != ERR_CONFLICT)
        return fail_context(err, "--default-adapter");
    log_warning("--default-adapter: requests that name no adapter are refused: %s", err->message);
    return true;
}

/* ---- The whole */

static struct tiers tiers_of(const struct startup *startup)
{
    return (struct tiers){&startup->layout, startup->replicas, startup->host_cache,
                          startup->history};
}

static bool open_catalog(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    struct catalog_limits limits = {options->keep_versions, options->store_bytes,
                                    options->default_adapter};
    if (!catalog_open(startup->store, &startup->base, limits, startup->history, &startup->catalog,
                      err))
        return false;
    startup->metrics = metrics_new();
    startup->grants = grants_new();
    startup->blends = blends_new(startup->catalog);
    startup->control = control_new((struct control_config){
        .catalog = startup->catalog,
        .store = startup->store,
        .blends = startup->blends,
        .tiers = tiers_of(startup),
        .lora_modules = options->lora_modules.items,
        .default_adapter = options->default_adapter,
        .started_ms = startup->started_ms,
    });
    return keys_open(startup->store, startup->history, &startup->keys, err) &&
           meter_open(startup->store, &startup->meter, err);
}

/* Hands each kind of route the parts that it needs. */
static void complete_service(struct startup *startup)
{
    struct service *service = &startup->service;
    service->inference.models = (struct models){
        .base = &startup->base,
        .context = startup->context,
        .started_ms = startup->started_ms,
        .catalog = startup->catalog,
        .blends = startup->blends,
        .default_adapter = startup->options->default_adapter,
        .auto_import = startup->options->auto_import,
        .control = startup->control,
        .grants = startup->grants,
    };
    service->inference.layout = &startup->layout;
    service->inference.history = startup->history;
    service->inference.meter = startup->meter;
    service->inference.metrics = startup->metrics;
    service->admin = (struct admin){
        .control = startup->control,
        .models = &service->inference.models,
        .inference = &service->inference,
        .catalog = startup->catalog,
        .store = startup->store,
        .tiers = tiers_of(startup),
        .keys = startup->keys,
        .meter = startup->meter,
    };
    service->metric_sources = (struct metric_sources){
        .metrics = startup->metrics,
        .base = &startup->base,
        .layout = &startup->layout,
        .replicas = startup->replicas,
        .host_cache = startup->host_cache,
        .catalog = startup->catalog,
        .store = startup->store,
    };
}

bool startup_run(struct startup *startup, struct error *err)
{
    const struct options *options = startup->options;
    struct inference *inference = &startup->service.inference;
    startup->started_ms = clock_wall_ms();
    inference->tool_format = options->tool_call_parser;
    inference->thinking_format = options->reasoning_parser;
    inference->grammars = grammar_cache_new();
    inference->responses = response_store_new(RESPONSE_STORE_BYTES);
    if (!read_template_variables(inference, options->template_variables, err) ||
        !store_open(options->state, &startup->store, err) ||
        !devices_choose(options->device, &startup->devices, err))
        return false;

    /* The workers start as early as they can, and load their weights during the rest. */
    bool ok = locate_model(startup, err) && read_model(startup, err) &&
              history_open(startup->store, &startup->history, err) &&
              startup_launch_engines(startup, err) && load_text(startup, err) &&
              read_defaults(startup, err) && open_catalog(startup, err) &&
              import_modules(startup, err) && record_pins(startup, err) &&
              check_default_adapter(startup, err) && startup_await_engines(startup, err) &&
              control_restore(startup->control,
                              options_given(options, &options->plan.adapter_fraction), err);
    if (ok)
        complete_service(startup);
    return ok;
}

void startup_stop_engines(struct startup *startup)
{
    struct replicas *replicas = startup->replicas;
    control_stop(startup->control);
    replicas_stop(replicas);
    startup->replicas = NULL;
    while (mailbox_deliver(startup->mailbox))
        continue;
    replicas_free(replicas);
}

void startup_free(struct startup *startup)
{
    json_decref(startup->service.inference.template_variables);
    grammar_cache_free(startup->service.inference.grammars);
    response_store_free(startup->service.inference.responses);
    host_cache_free(startup->host_cache);
    control_free(startup->control);
    metrics_free(startup->metrics);
    meter_close(startup->meter);
    keys_close(startup->keys);
    grants_free(startup->grants);
    blends_free(startup->blends);
    catalog_close(startup->catalog);
    history_close(startup->history);
    store_close(startup->store);
    layout_free(&startup->layout);
    free(startup->devices.items);
    chat_free(startup->chat);
    tokenizer_free(startup->tokenizer);
    checkpoint_close(startup->checkpoint);
}
