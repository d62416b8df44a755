/* loads.c - the load and unload routes of vLLM and of trainers, as changes to the catalog. */
#include <stdlib.h>
#include <string.h>

#include "api/admin/answers.h"
#include "api/admin/trainers.h"
#include "api/http/errors.h"
#include "base/memory.h"
#include "control/imports/imports.h"
#include "control/names/changes.h"

#define PLAIN_TEXT "text/plain; charset=utf-8"

struct change {
    const struct admin *admin;
    struct exchange *exchange;
    bool (*make)(struct change *change, const struct call *call, const char *name,
                 struct error *err);
    const char *content_type;
    char *label;         /* of the version that a load has made live */
    struct buffer reply; /* empty after a failure */
    struct error error;
};

/* ART calls each of its checkpoints NAME@STEP. Returns the step, or 0 for any other name. */
static uint32_t step_in(const char *name)
{
    const char *at = strchr(name, '@');
    bool is_step =
        at && at[1] != '0' && strlen(at + 1) < 10 && !at[1 + strspn(at + 1, "0123456789")];
    return is_step ? (uint32_t)strtoul(at + 1, NULL, 10) : 0;
}

static bool import_as(struct change *change, const char *name, uint32_t number, const char *source,
                      bool in_place, struct error *err)
{
    struct control *control = change->admin->control;
    bool taken = !in_place && name_is_in_catalog(control, name);
    if (!taken && import_and_promote(control, name, source, in_place, &number, err)) {
        change->label = xasprintf("%s@%u", name, number);
        return true;
    }
    if (taken || (!in_place && name_is_in_catalog(control, name)))
        return fail_field(err, "lora_name",
                          "The lora adapter '%s' has already been loaded; load_inplace replaces it",
                          name);
    if (err->code == ERR_UNAUTHORIZED || err->code == ERR_FORBIDDEN)
        err->code = ERR_NOT_FOUND; /* A 401 or 403 would seem to be about the caller's own key. */
    return false;
}

static bool import(struct change *change, const struct call *call, const char *name, bool in_place,
                   struct error *err)
{
    const char *source = required_text(call, "lora_path", err);
    uint32_t step = step_in(name);
    char *stored = step ? xmemdup(name, strcspn(name, "@")) : name_of_step_zero(name);
    bool ok =
        source && import_as(change, stored ? stored : name, step, source, in_place || stored, err);
    free(stored);
    return ok;
}

static bool load(struct change *change, const struct call *call, const char *name,
                 struct error *err)
{
    bool in_place = false;
    if (!json_read_bool(call->arguments, "load_inplace", &in_place, err) ||
        !import(change, call, name, in_place, err))
        return false;
    buffer_printf(&change->reply, "Success: LoRA adapter '%s' added successfully. It is %s.", name,
                  change->label);
    return true;
}

static bool replace(struct change *change, const struct call *call, const char *name,
                    struct error *err)
{
    bool in_memory = false;
    if (!json_read_bool(call->arguments, "in_memory", &in_memory, err))
        return false;
    if (in_memory)
        return fail_field(err, "in_memory",
                          "in_memory is not supported; save the adapter, and send its lora_path");
    if (!import(change, call, name, true, err))
        return false;
    json_t *reply = json_pack("{s:s, s:o, s:o}", "status", "ok", "lora_name", json_text(name),
                              "version", json_text(change->label));
    json_append(&change->reply, reply);
    json_decref(reply);
    return true;
}

static bool unload(struct change *change, const struct call *call, const char *name,
                   struct error *err)
{
    char *stored = name_of_step_zero(name);
    struct name_order order = {stored ? stored : name, ANY_VERSION, .timeout_us = call->timeout_us,
                               .even_if_live = step_in(name) > 0}; /* ART ends by unloading all. */
    bool ok = name_remove(call->admin->control, &order, NULL, err);
    if (ok)
        buffer_printf(&change->reply, "Success: LoRA adapter '%s' removed successfully.", name);
    free(stored);
    return ok;
}

static void make_change(void *context)
{
    struct change *change = context;
    struct error *err = &change->error;
    struct call call = {change->admin, api_parse_body(change->exchange, err),
                        .timeout_us = DEFAULT_TIMEOUT_US};
    const char *name = call.arguments ? required_text(&call, "lora_name", err) : NULL;
    if (name)
        change->make(change, &call, name, err);
    json_decref(call.arguments);
}

static void send_outcome(void *context)
{
    struct change *change = context;
    if (change->reply.length > 0) {
        if (change->label)
            exchange_add_header(change->exchange, "X-Lorad-Adapter", change->label);
        exchange_reply(change->exchange, 200, change->content_type, &change->reply);
    } else if (*change->error.field && change->error.code == ERR_INVALID) {
        json_t *body = http_error_json(&change->error, 400);
        json_put(json_field(body, "error"), "type", json_string("InvalidUserInput"));
        exchange_reply_json(change->exchange, 400, body);
    } else {
        http_refuse(change->exchange, &change->error);
    }
    buffer_free(&change->reply);
    free(change->label);
    free(change);
}

static void start(struct api *api, enum lane lane, struct change change)
{
    api_run_on(api, control_lane(change.admin->control, lane), make_change, send_outcome,
               xmemdup(&change, sizeof change));
}

void trainer_load(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    start(api, LANE_LOAD, (struct change){admin, exchange, load, .content_type = PLAIN_TEXT});
}

void trainer_replace(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    start(api, LANE_LOAD,
          (struct change){admin, exchange, replace, .content_type = "application/json"});
}

void trainer_unload(struct api *api, const struct admin *admin, struct exchange *exchange)
{
    start(api, LANE_SLOW, (struct change){admin, exchange, unload, .content_type = PLAIN_TEXT});
}
