/* names.c - the routes that change what a name stands for. */
#include "adapters/catalog/retention.h"
#include "api/admin/answers.h"
#include "control/names/changes.h"
#include "control/names/retention.h"

static bool read_guard(const json_t *arguments, struct name_order *order, struct error *err)
{
    bool guards = false;
    if (!json_read_bool(arguments, "guard", &guards, err))
        return false;
    if (json_field(arguments, "guard"))
        order->guard = guards ? GUARD_ON : GUARD_OFF;
    return json_read_bool(arguments, "unless_ended", &order->unless_ended, err) &&
           json_read_bool(arguments, "force", &order->force, err);
}

/* Only a promotion can have all the arguments. */
static bool read_order(const struct call *call, struct name_order *order, struct error *err)
{
    *order = (struct name_order){
        .target = required_text(call, "name", err),
        .timeout_us = call->timeout_us,
        .share = 1,
        .sets_previous = json_field(call->arguments, "previous") != NULL,
    };
    return order->target && read_expected_version(call, &order->expected_live, err) &&
           json_read_number(call->arguments, "share", 0, 1, &order->share, err) &&
           json_read_count(call->arguments, "previous", 0, UINT32_MAX, &order->previous, err) &&
           read_guard(call->arguments, order, err) && read_kept_versions(call, &order->keep, err);
}

static json_t *report_json(const struct name_report *report)
{
    json_t *reply = json_pack("{s:o}", "name", json_text(report->name));
    if (report->ended_canary)
        json_put_count(reply, "ended_canary", report->ended_canary);
    if (report->restarted_canary)
        json_put(reply, "restarted_canary", json_true());
    if (report->removed) {
        json_t *numbers = json_array();
        for (size_t i = 0; i < report->removed_count; i++)
            json_array_append_new(numbers, json_integer(report->removed[i]));
        json_put(reply, "removed", numbers);
    }
    if (report->returns_at_start)
        json_put(reply, "returns_at_start", json_true());
    if (report->was_term)
        json_put(reply, "was_term", json_true());
    if (!report->exists)
        return reply;
    json_put(reply, "version", json_version_number(report->live));
    json_put(reply, "previous", json_version_number(report->previous));
    json_put(reply, "canary",
             report->canary
                 ? json_pack("{s:i, s:f}", "version", report->canary, "share", report->canary_share)
                 : json_null());
    if (report->canary_guarded)
        json_put(json_object_get(reply, "canary"), "guard", json_true());
    json_put(reply, "disabled", json_boolean(report->disabled));
    return reply;
}

static json_t *answer_change(const struct call *call, name_command *command, struct error *err)
{
    struct name_order order;
    struct name_report report;
    if (!read_order(call, &order, err) || !command(call->admin->control, &order, &report, err))
        return NULL;
    json_t *reply = report_json(&report);
    name_report_free(&report);
    return reply;
}

json_t *answer_promote(const struct call *call, struct error *err)
{
    return answer_change(call, name_promote, err);
}

json_t *answer_rollback(const struct call *call, struct error *err)
{
    return answer_change(call, name_roll_back, err);
}

json_t *answer_remove(const struct call *call, struct error *err)
{
    return answer_change(call, name_remove, err);
}

json_t *answer_disable(const struct call *call, struct error *err)
{
    return answer_change(call, name_disable, err);
}

json_t *answer_enable(const struct call *call, struct error *err)
{
    return answer_change(call, name_enable, err);
}

json_t *answer_rebase(const struct call *call, struct error *err)
{
    const char *glob = required_text(call, "glob", err);
    return glob ? names_rebase(call->admin->control, glob, call->timeout_us, err) : NULL;
}

static json_t *with_fallback(const struct call *call, json_t *reply)
{
    if (reply)
        json_put_count(reply, "keep_versions", catalog_limits(call->admin->catalog).keep_versions);
    return reply;
}

json_t *answer_retention(const struct call *call, struct error *err)
{
    (void)err;
    return with_fallback(call,
                         json_pack("{s:o}", "rules", catalog_retention(call->admin->catalog)));
}

json_t *answer_set_retention(const struct call *call, struct error *err)
{
    struct retention_order order = {json_field(call->arguments, "rules"), .prunes = true,
                                    .timeout_us = call->timeout_us};
    if (!json_read_bool(call->arguments, "prune", &order.prunes, err) ||
        !json_read_bool(call->arguments, "dry_run", &order.dry_run, err))
        return NULL;
    json_t *reply = retention_change(call->admin->control, &order, err);
    if (reply)
        json_put(reply, "dry_run", json_boolean(order.dry_run));
    return with_fallback(call, reply);
}
