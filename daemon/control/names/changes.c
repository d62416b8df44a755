#include "control/names/changes.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/upkeep.h"
#include "base/memory.h"
#include "control/names/rollout.h"
#include "control/reports/traffic.h"
#include "control/state.h"
#include "control/waiting.h"

/* ---- A command on one name */

struct change {
    struct control *control;
    const struct name_order *order;
    struct adapter_list before; /* the name's versions */
    struct rollout rollout;
    struct name_report report;
};

typedef bool change_maker(struct change *change, struct error *err);

void name_report_free(struct name_report *report)
{
    free(report->name);
    free(report->removed);
}

static void report_state(struct catalog *catalog, struct name_report *report)
{
    struct adapter_list versions;
    report->exists = catalog_versions(catalog, report->name, &versions, NULL);
    if (!report->exists)
        return;
    const struct adapter_row *row = versions.rows;
    report->live = row->live;
    report->previous = row->previous;
    report->canary = row->canary;
    report->canary_share = row->canary_share;
    report->canary_guarded = row->canary_guarded;
    report->disabled = row->disabled;
    adapter_list_free(&versions);
}

/* The catalog checks this too, but only after a load that would have been for nothing. */
static bool check_expected(const struct change *change, struct error *err)
{
    uint32_t live = change->before.rows->live;
    return change->order->expected_live == ANY_VERSION || change->order->expected_live == live ||
           fail(err, ERR_CONFLICT, "'%s' has moved from version %u to %u; nothing was changed",
                change->rollout.name, change->order->expected_live, live);
}

static bool change_name(struct control *control, const struct name_order *order, change_maker *make,
                        struct name_report *out, struct error *err)
{
    char *name = xmemdup(order->target, strcspn(order->target, "@"));
    struct change change = {control, order,
                            .rollout = {control, name, .timeout_us = order->timeout_us},
                            .report.name = name};
    bool ok = name_claim(control, name, order->timeout_us, err);
    if (ok) {
        ok = catalog_versions(control->catalog, name, &change.before, err);
        uint32_t canary = ok ? change.before.rows->canary : 0;
        ok = ok && check_expected(&change, err) && make(&change, err);
        report_state(control->catalog, &change.report);
        name_give_up(control, name);
        change.report.ended_canary = canary == change.report.canary ? 0 : canary;
    }
    adapter_list_free(&change.before);
    if (ok && out)
        *out = change.report;
    else
        name_report_free(&change.report);
    return ok;
}

static bool require_bare_name(const struct change *change, struct error *err)
{
    return !strchr(change->order->target, '@') ||
           fail_field(err, "name", "this applies to the whole name; leave out the version: '%s'",
                      change->rollout.name);
}

/* ---- Promoting */

/* Whoever widens or promotes a canary may not have seen that the guard has ended it. So it starts
 * again under its guard, and goes live only by force. */
static bool heed_guard(struct change *change, const struct selected *term, enum guard_order *guard,
                       struct error *err)
{
    const struct name_order *order = change->order;
    struct error ended;
    *guard = order->guard;
    if (catalog_check_not_ended(change->control->catalog, term->name, term->number, &ended))
        return true;
    if (order->unless_ended || ended.code != ERR_CONFLICT) {
        *err = ended;
        return false;
    }
    if (order->share == 1)
        return order->force ||
               fail(err, ERR_CONFLICT,
                    "%s@%u was not promoted: %s. `loractl promote --force` overrules that",
                    term->name, term->number, ended.message);
    change->report.restarted_canary = order->share > 0;
    if (*guard == GUARD_AS_IS)
        *guard = GUARD_ON;
    return true;
}

static bool promote_selected(struct change *change, const struct selected *term, struct error *err)
{
    const struct name_order *order = change->order;
    struct catalog *catalog = change->control->catalog;
    double share = order->share;
    uint32_t previous = order->previous;
    if (previous && (previous == term->number || !adapter_list_find(&change->before, previous)))
        return fail_field(err, "previous", "previous must be another version of '%s'", term->name);
    if (order->guard == GUARD_ON && (share == 0 || share == 1))
        return fail_field(
            err, "guard",
            "a guard watches a canary, so it needs a share between 0 and 1, such as 0.1");
    enum guard_order guard;
    if (!heed_guard(change, term, &guard, err))
        return false;

    change->rollout.as_canary = share < 1;
    rollout_keep(&change->rollout, order->keep, previous);
    bool ok = (share == 0 || rollout_prepare(&change->rollout, term->content, err)) &&
              catalog_promote(catalog, term->name, term->number, share, guard, ANY_VERSION, err) &&
              (!order->sets_previous || catalog_set_previous(catalog, term->name, previous, err));
    rollout_finish(&change->rollout);
    return ok;
}

static bool promote(struct change *change, struct error *err)
{
    const struct adapter_row *newest = &change->before.rows[change->before.count - 1];
    if (!strchr(change->order->target, '@'))
        return fail_field(err, "name", "say which version to promote; the newest is %s@%u",
                          newest->name, newest->number);
    struct selection selection;
    if (!catalog_find(change->control->catalog, change->order->target, &selection, err))
        return false;
    bool ok = promote_selected(change, selection.terms, err);
    selection_free(&selection);
    rollout_free_pruned(&change->rollout, &change->before);
    return ok;
}

/* A rollback that was meant for the canary must not move the live version instead. */
static bool check_not_too_late(const struct change *change, struct error *err)
{
    const struct adapter_row *state = change->before.rows;
    struct trial trial;
    catalog_trial(change->control->catalog, state->name, &trial);
    return !trial.guard_came_last || !state->previous || change->order->force ||
           fail(err, ERR_CONFLICT,
                "the guard has ended the canary already, and %s@%u has every request; to go back "
                "to %s@%u, use `loractl rollback --force`",
                state->name, state->live, state->name, state->previous);
}

static bool roll_back(struct change *change, struct error *err)
{
    const struct adapter_row *state = change->before.rows;
    const struct adapter_row *previous = adapter_list_find(&change->before, state->previous);
    bool moves = !state->canary && previous && !previous->needs_rebase;
    bool ok = require_bare_name(change, err) && check_not_too_late(change, err) &&
              (!moves || rollout_prepare(&change->rollout, previous->content, err)) &&
              catalog_rollback(change->control->catalog, state->name, ANY_VERSION, err);
    rollout_finish(&change->rollout);
    rollout_free_pruned(&change->rollout, &change->before);
    return ok;
}

bool name_promote(struct control *control, const struct name_order *order, struct name_report *out,
                  struct error *err)
{
    return change_name(control, order, promote, out, err);
}

bool name_roll_back(struct control *control, const struct name_order *order,
                    struct name_report *out, struct error *err)
{
    return change_name(control, order, roll_back, out, err);
}

/* ---- Removing */

/* A version number is not resolved through the catalog, so it also works for a version that can't
 * be served. */
static bool find_number(const struct change *change, uint32_t *number, struct error *err)
{
    const char *at = strchr(change->order->target, '@');
    char *end = NULL;
    unsigned long written = at ? strtoul(at + 1, &end, 10) : 0;
    *number = (uint32_t)written;
    if (!at || (!*end && written == *number && adapter_list_find(&change->before, *number)))
        return true;
    struct selection selection;
    if (!catalog_find(change->control->catalog, change->order->target, &selection, err))
        return false;
    *number = selection.terms->number;
    selection_free(&selection);
    return true;
}

static bool is_lora_module(const struct control *control, const char *name)
{
    size_t length = strlen(name);
    for (char *const *item = control->lora_modules; item && *item; item++)
        if (strcspn(*item, "=") == length && strncmp(*item, name, length) == 0)
            return true;
    return false;
}

/* The live version gives way to the previous one, or else to the newest other. If there is none,
 * the number becomes 0, for the whole name. Neither a canary nor the default adapter is moved. */
static bool give_way(struct change *change, uint32_t *number, struct error *err)
{
    struct catalog *catalog = change->control->catalog;
    const struct adapter_row *state = change->before.rows;
    if (*number != state->live || state->canary || catalog_is_default_name(catalog, state->name))
        return true;
    if (change->before.count == 1) {
        *number = 0;
        return true;
    }
    const struct adapter_row *other = &change->before.rows[change->before.count - 1];
    if (other->number == *number)
        other--;
    uint32_t heir = state->previous ? state->previous : other->number;
    if (!catalog_check_not_ended(catalog, state->name, heir, err) ||
        !catalog_promote(catalog, state->name, heir, 1, GUARD_AS_IS, ANY_VERSION, err))
        return false;
    rollout_free_pruned(&change->rollout, &change->before);
    return catalog_versions(catalog, change->rollout.name, &change->before, err);
}

static bool remove_target(struct change *change, struct error *err)
{
    struct control *control = change->control;
    const char *name = change->rollout.name;
    uint32_t number;
    if (!find_number(change, &number, err) ||
        (number && change->order->even_if_live && !give_way(change, &number, err)) ||
        !catalog_remove(control->catalog, name, number, ANY_VERSION, err))
        return false;
    rollout_finish(&change->rollout);
    if (!number)
        traffic_forget(control->traffic, name);

    struct name_report *report = &change->report;
    report->removed = xcalloc(change->before.count, sizeof *report->removed);
    for (size_t i = 0; i < change->before.count; i++) {
        const struct adapter_row *row = &change->before.rows[i];
        if (number && row->number != number)
            continue;
        report->removed[report->removed_count++] = row->number;
        if (!row->needs_rebase)
            rollout_retire(&change->rollout, row->content);
    }
    for (size_t i = 0; !report->was_term && i < report->removed_count; i++)
        report->was_term = catalog_is_term(control->catalog, name, report->removed[i]);
    bool is_gone = report->removed_count == change->before.count;
    report->returns_at_start = is_gone && is_lora_module(control, name);
    adapter_list_free(&change->before); /* It holds the versions, and so their files. */
    upkeep_collect(control->catalog);
    return true;
}

bool name_remove(struct control *control, const struct name_order *order, struct name_report *out,
                 struct error *err)
{
    return change_name(control, order, remove_target, out, err);
}

/* ---- Disabling and rebasing */

static bool set_disabled(struct change *change, bool disabled, struct error *err)
{
    return require_bare_name(change, err) &&
           catalog_set_disabled(change->control->catalog, change->order->target, disabled,
                                ANY_VERSION, err);
}

static bool disable(struct change *change, struct error *err)
{
    return set_disabled(change, true, err);
}

static bool enable(struct change *change, struct error *err)
{
    return set_disabled(change, false, err);
}

bool name_disable(struct control *control, const struct name_order *order, struct name_report *out,
                  struct error *err)
{
    return change_name(control, order, disable, out, err);
}

bool name_enable(struct control *control, const struct name_order *order, struct name_report *out,
                 struct error *err)
{
    return change_name(control, order, enable, out, err);
}

json_t *names_rebase(struct control *control, const char *glob, int64_t timeout_us,
                     struct error *err)
{
    json_t *report = catalog_rebase(control->catalog, glob, err);
    if (!report)
        return NULL;
    struct adapter_list list = catalog_list(control->catalog, glob);
    for (size_t i = 0; i < list.count; i++) {
        struct rollout rollout = {control, list.rows[i].name, .timeout_us = timeout_us};
        struct error busy; /* If another command has the claim, that one settles the pin. */
        if (list.rows[i].pinned && name_claim(control, rollout.name, timeout_us, &busy)) {
            rollout_finish(&rollout);
            name_give_up(control, rollout.name);
        }
    }
    adapter_list_free(&list);
    return report;
}
