/* vllm_routes.c - /v1/load_lora_adapter and /v1/unload_lora_adapter, as changes to the catalog. */
#include <stdlib.h>

#include "api/admin/answers.h"
#include "api/http/errors.h"
#include "base/memory.h"
#include "control/imports/imports.h"
#include "control/names/changes.h"

struct change {
    const struct admin *admin;
    struct exchange *exchange;
    bool (*make)(const struct call *call, const char *name, struct error *err);
    const char *verb;
    struct buffer reply; /* empty after a failure */
    struct error error;
};

static bool load(const struct call *call, const char *name, struct error *err)
{
    const char *source = required_text(call, "lora_path", err);
    bool in_place = false;
    if (!source || !json_read_bool(call->arguments, "load_inplace", &in_place, err))
        return false;
    struct control *control = call->admin->control;
    bool taken = !in_place && name_is_in_catalog(control, name);
    if (!taken && import_and_promote(control, name, source, in_place, err))
        return true;
    if (taken || (!in_place && name_is_in_catalog(control, name)))
        return fail_field(err, "lora_name",
                          "The lora adapter '%s' has already been loaded; load_inplace replaces it",
                          name);
    if (err->code == ERR_UNAUTHORIZED || err->code == ERR_FORBIDDEN)
        err->code = ERR_NOT_FOUND; /* A 401 or 403 would seem to be about the caller's own key. */
    return false;
}

static bool unload(const struct call *call, const char *name, struct error *err)
{
    struct name_order order = {name, ANY_VERSION, .timeout_us = call->timeout_us};
    return name_remove(call->admin->control, &order, NULL, err);
}

static void make_change(void *context)
{
    struct change *change = context;
    struct error *err = &change->error;
    struct call call = {change->admin, api_parse_body(change->exchange, err),
                        .timeout_us = DEFAULT_TIMEOUT_US};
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
        json_t *body = http_error_json(&change->error, 400);
        json_put(json_field(body, "error"), "type", json_string("InvalidUserInput"));
        exchange_reply_json(change->exchange, 400, body);
    } else {
        http_refuse(change->exchange, &change->error);
    }
    buffer_free(&change->reply);
    free(change);
}

static void start(struct api *api, enum lane lane, struct change change)
{
    api_run_on(api, control_lane(change.admin->control, lane), make_change, send_outcome,
               xmemdup(&change, sizeof change));
}

void admin_load_adapter(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    start(api, LANE_LOAD, (struct change){admin, exchange, .make = load, .verb = "added"});
}

void admin_unload_adapter(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    start(api, LANE_SLOW, (struct change){admin, exchange, .make = unload, .verb = "removed"});
}
