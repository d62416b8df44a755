/* vllm_routes.c - /v1/load_lora_adapter and /v1/unload_lora_adapter, as changes to the catalog. */
#include <stdlib.h>

#include "api/admin/answers.h"
#include "api/dialects/openai/openai.h"
#include "base/memory.h"
#include "control/imports/imports.h"

struct change {
    struct admin *admin;
    struct exchange *exchange;
    bool (*make)(const struct call *call, const char *name, struct error *err);
    const char *verb;
    struct buffer reply; /* empty after a failure */
    struct error error;
};

/* Takes the reference to the name. */
static bool ask_about(const struct call *call, answer *question, json_t *name, struct error *err)
{
    struct call own = *call;
    own.arguments = json_pack("{s:o}", "name", name);
    json_t *reply = question(&own, err);
    bool ok = reply != NULL;
    json_decref(own.arguments);
    json_decref(reply);
    return ok;
}

static bool load(const struct call *call, const char *name, struct error *err)
{
    const char *source = required_text(call, "lora_path", err);
    bool in_place = false;
    if (!source || !json_read_bool(call->arguments, "load_inplace", &in_place, err))
        return false;
    bool taken = !in_place && name_is_in_catalog(call->admin, name);
    json_t *result = taken ? NULL : import_and_wait(call->admin, name, source, in_place, err);
    if (!result && !in_place && name_is_in_catalog(call->admin, name))
        return fail_field(err, "lora_name",
                          "The lora adapter '%s' has already been loaded; load_inplace replaces it",
                          name);
    if (!result && (err->code == ERR_UNAUTHORIZED || err->code == ERR_FORBIDDEN))
        err->code = ERR_NOT_FOUND; /* The source refused the daemon, not the daemon the caller. */

    /* Content that the name has had before is not a new version, so it has to be promoted. */
    bool ok =
        result &&
        (json_is_true(json_field(result, "live")) ||
         ask_about(call, answer_promote,
                   json_sprintf("%s@%lld", name, json_integer_value(json_field(result, "version"))),
                   err));
    json_decref(result);
    return ok;
}

static bool unload(const struct call *call, const char *name, struct error *err)
{
    return ask_about(call, answer_remove, json_text(name), err);
}

static void make_change(void *context)
{
    struct change *change = context;
    struct error *err = &change->error;
    struct call call = {change->admin, change->admin->service,
                        api_parse_body(change->exchange, err), .timeout_us = DEFAULT_TIMEOUT_US};
    const char *name = call.arguments ? required_text(&call, "lora_name", err) : NULL;
    if (name && change->make(&call, name, err))
        buffer_printf(&change->reply, "Success: LoRA adapter '%s' %s successfully.", name,
                      change->verb);
    json_decref(call.arguments);
}

static void send_outcome(void *context)
{
    struct change *change = context;
    if (change->reply.length > 0) {
        exchange_reply(change->exchange, 200, "text/plain; charset=utf-8", &change->reply);
    } else if (*change->error.field && change->error.code == ERR_INVALID) {
        json_t *body = openai_error(&change->error, 400);
        put(json_field(body, "error"), "type", json_string("InvalidUserInput"));
        exchange_reply_json(change->exchange, 400, body);
    } else {
        openai_refuse(change->exchange, &change->error);
    }
    buffer_free(&change->reply);
    free(change);
}

static void start(struct api *api, enum lane lane, struct change change)
{
    change.admin = api->service->admin;
    api_run_on(api, change.admin->lanes[lane], make_change, send_outcome,
               xmemdup(&change, sizeof change));
}

void handle_load_adapter(struct api *api, struct exchange *exchange)
{
    start(api, LANE_LOAD, (struct change){.exchange = exchange, .make = load, .verb = "added"});
}

void handle_unload_adapter(struct api *api, struct exchange *exchange)
{
    start(api, LANE_SLOW, (struct change){.exchange = exchange, .make = unload, .verb = "removed"});
}
