/* tiers.c - the routes that say where versions should be: preload, evict, pins and the fraction. */
#include <string.h>

#include "api/admin/answers.h"
#include "control/tiers/fraction.h"
#include "control/tiers/moves.h"

/* ---- Moves */

/* Only an eviction can have "to". */
static bool read_move(const struct call *call, struct move_order *order, struct error *err)
{
    json_t *names;
    const char *to = tier_names[TIER_HOST];
    if (!read_texts(call, "names", &names, err) ||
        !json_read_string(call->arguments, "to", &to, err))
        return false;
    *order = (struct move_order){names, call->timeout_us, strcmp(to, tier_names[TIER_DISK]) == 0};
    if (json_array_size(names) == 0)
        return fail_field(err, "names", "names needs at least one name");
    return order->to_disk || strcmp(to, tier_names[TIER_HOST]) == 0 ||
           fail_field(err, "to", "an adapter is evicted to host or to disk, not to '%.40s'", to);
}

static json_t *answer_move(const struct call *call, tier_command *command, struct error *err)
{
    struct move_order order;
    struct move_report report;
    if (!read_move(call, &order, err) || !command(call->admin->control, &order, &report, err))
        return NULL;
    json_t *rows = json_array();
    for (size_t i = 0; i < report.count; i++) {
        const struct moved_version *moved = &report.versions[i];
        json_array_append_new(rows, json_pack("{s:s, s:i, s:I, s:s, s:s*}", "name", moved->name,
                                              "version", moved->number, "bytes",
                                              (json_int_t)moved->size_bytes, "tier",
                                              tier_names[moved->tier], "kept_by", moved->kept_by));
    }
    move_report_free(&report);
    return json_pack("{s:o}", "adapters", rows);
}

json_t *answer_preload(const struct call *call, struct error *err)
{
    return answer_move(call, tiers_preload, err);
}

json_t *answer_evict(const struct call *call, struct error *err)
{
    return answer_move(call, tiers_evict, err);
}

json_t *answer_pin(const struct call *call, struct error *err)
{
    return answer_move(call, tiers_pin, err);
}

json_t *answer_unpin(const struct call *call, struct error *err)
{
    return answer_move(call, tiers_unpin, err);
}

/* ---- The fraction */

static json_t *unfit_json(const struct fraction_preview *preview)
{
    json_t *names = json_array();
    for (size_t i = 0; i < MIN(preview->unfit_count, MOST_NAMED_UNFIT); i++)
        json_array_append_new(names, json_text(preview->unfit[i]));
    return json_pack("{s:I, s:o}", "versions", (json_int_t)preview->unfit_count, "first", names);
}

json_t *answer_fraction(const struct call *call, struct error *err)
{
    struct engine_status status;
    replicas_status(call->admin->tiers.replicas, &status);
    double fraction = status.adapter_fraction;
    if (!json_read_number(call->arguments, "value", 0, 1, &fraction, err))
        return NULL;
    struct fraction_preview preview = fraction_preview(call->admin->control, fraction);

    json_t *reply = json_pack("{s:f, s:f, s:b}", "value", fraction, "current",
                              status.adapter_fraction, "allowed", !preview.refused);
    json_put_count(reply, "pool", status.memory.pool_bytes);
    json_put_count(reply, "ceiling", preview.ceiling_bytes);
    json_put_count(reply, "adapters", status.memory.adapter_bytes);
    json_put_count(reply, "pinned", status.memory.pinned_bytes);
    json_put_count(reply, "in_use", preview.in_use_bytes);
    json_put(reply, "evicts",
             json_pack("{s:I, s:I, s:I}", "adapters", (json_int_t)preview.evicted, "in_use",
                       (json_int_t)preview.evicted_busy, "bytes",
                       (json_int_t)preview.evicted_bytes));
    json_put(reply, "unfit", unfit_json(&preview));
    return reply;
}

json_t *answer_set_fraction(const struct call *call, struct error *err)
{
    double fraction = -1;
    if (!json_read_number(call->arguments, "value", 0, 1, &fraction, err))
        return NULL;
    if (fraction < 0) {
        error_set(err, ERR_INVALID, "value", "value is required: a number from 0 to 1");
        return NULL;
    }
    bool ok = fraction_set(call->admin->control, fraction, call->timeout_us, err);
    return ok ? answer_fraction(call, err) : NULL;
}
