#include "control/names/rollout.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/upkeep.h"
#include "api/admin/answers.h"
#include "base/log.h"
#include "base/memory.h"
#include "control/reports/traffic.h"
#include "control/tiers/pins.h"
#include "control/tiers/placement.h"
#include "control/waiting.h"

#define MOST_KEPT 10000

/* ---- Preparing */

static bool pin_ahead(struct rollout *rollout, struct content *content, struct error *err)
{
    struct admin *admin = rollout->admin;
    bool ok = pin_hold(admin, content, rollout->timeout_us, err);

    /* Where only one of the two fits, the old one gives way; rollout_finish may pin it again. */
    if (!ok && err->code == ERR_TOO_LARGE)
        ok = pin_move(admin, rollout->name, NULL, rollout->timeout_us, err) &&
             pin_hold(admin, content, rollout->timeout_us, err);
    rollout->pinned = ok ? content : NULL;
    return ok;
}

static bool raise_to(const struct rollout *rollout, struct content *content, struct placement like,
                     struct error *err)
{
    struct engine_command preload = {ENGINE_PRELOAD, content, .timeout_us = rollout->timeout_us};
    if (like.tier == TIER_DEVICE)
        return command_run_on(rollout->admin, placement_holders(&like), preload, err);
    return like.tier == TIER_DISK ||
           load_to_host(rollout->admin, content, rollout->timeout_us, err);
}

bool rollout_prepare(struct rollout *rollout, struct content *content, struct error *err)
{
    const struct service *service = rollout->admin->service;
    struct adapter_list versions;
    if (!catalog_versions(service->catalog, rollout->name, &versions, err))
        return false;
    const struct adapter_row *live = adapter_list_find(&versions, versions.rows->live);
    bool ok = true;
    if (versions.rows->pinned && !rollout->as_canary)
        ok = pin_ahead(rollout, content, err);
    else if (live && !live->needs_rebase)
        ok = raise_to(rollout, content, placement_of(service, live->content), err);
    adapter_list_free(&versions);
    return ok || fail_context(err, "'%s' was not changed", rollout->name);
}

bool rollout_check_keep(const json_t *arguments, struct error *err)
{
    const json_t *numbers = json_field(arguments, "keep");
    bool ok = !numbers || (json_is_array(numbers) && json_array_size(numbers) <= MOST_KEPT);
    for (size_t i = 0; ok && i < json_array_size(numbers); i++)
        ok = json_is_integer(json_array_get(numbers, i));
    return ok || fail_field(err, "keep", "keep must be an array of at most %d version numbers",
                            MOST_KEPT);
}

static void keep_version(struct rollout *rollout, const json_t *number)
{
    char *label = xasprintf("%s@%lld", rollout->name, json_integer_value(number));
    struct error ignored; /* What is not there needs no sparing. */
    rollout->kept_count += catalog_find(rollout->admin->service->catalog, label,
                                        &rollout->kept[rollout->kept_count], &ignored);
    free(label);
}

void rollout_keep(struct rollout *rollout, const json_t *arguments)
{
    const json_t *numbers = json_field(arguments, "keep");
    rollout->kept = xcalloc(json_array_size(numbers) + 1, sizeof *rollout->kept);
    for (size_t i = 0; i < json_array_size(numbers); i++)
        keep_version(rollout, json_array_get(numbers, i));
    if (json_field(arguments, "previous"))
        keep_version(rollout, json_field(arguments, "previous"));
}

void rollout_finish(struct rollout *rollout)
{
    while (rollout->kept_count)
        selection_free(&rollout->kept[--rollout->kept_count]);
    free(rollout->kept);
    rollout->kept = NULL;

    struct error err;
    if (!pin_settle(rollout->admin, rollout->name, rollout->timeout_us, &err))
        log_warning("could not keep '%s' pinned: %s", rollout->name, err.message);
    if (rollout->pinned)
        pin_release(rollout->admin, rollout->pinned);
    rollout->pinned = NULL;
}

/* ---- Cleaning up */

/* Frees the memory of content that has lost its last name: now, or after its requests. */
static void retire(const struct rollout *rollout, struct content *content)
{
    const struct service *service = rollout->admin->service;
    if (catalog_has_content(service->catalog, content))
        return;
    struct placement placement = placement_of(service, content);
    struct outcome *eviction =
        command_start(rollout->admin, (struct engine_command){ENGINE_EVICT, content,
                                                              .timeout_us = rollout->timeout_us});
    struct error ignored; /* The name is gone, whatever becomes of this. */
    if (!placement.running && !placement.waiting)
        outcome_wait(eviction, NO_DEADLINE, &ignored);
    outcome_release(eviction);
    host_cache_drop(service->host_cache, content, "it was removed");
}

void rollout_free_pruned(const struct rollout *rollout, struct adapter_list *before)
{
    struct catalog *catalog = rollout->admin->service->catalog;
    struct adapter_list after;
    catalog_versions(catalog, rollout->name, &after, NULL);
    bool pruned = false;
    for (size_t i = 0; i < before->count; i++) {
        const struct adapter_row *row = &before->rows[i];
        if (adapter_list_find(&after, row->number))
            continue;
        pruned = true;
        if (!row->needs_rebase)
            retire(rollout, row->content);
    }
    adapter_list_free(&after);
    adapter_list_free(before);
    if (pruned)
        upkeep_collect(catalog);
}

/* ---- A command on one name */

struct change {
    const struct call *call;
    const char *target; /* NAME or NAME@VERSION */
    uint32_t expected_live;
    struct adapter_list before; /* the name's versions */
    struct rollout rollout;
    json_t *reply;
};

typedef bool change_maker(struct change *change, struct error *err);

static void put_name_state(const struct service *service, const char *name, json_t *reply)
{
    struct adapter_list versions;
    if (!catalog_versions(service->catalog, name, &versions, NULL))
        return;
    const struct adapter_row *row = versions.rows;
    put(reply, "version", json_version_number(row->live));
    put(reply, "previous", json_version_number(row->previous));
    put(reply, "canary",
        row->canary ? json_pack("{s:i, s:f}", "version", row->canary, "share", row->canary_share)
                    : json_null());
    put(reply, "disabled", json_boolean(row->disabled));
    adapter_list_free(&versions);
}

/* The catalog checks this too, but only after a load that would have been for nothing. */
static bool check_expected(const struct change *change, struct error *err)
{
    uint32_t live = change->before.rows->live;
    return change->expected_live == ANY_VERSION || change->expected_live == live ||
           fail(err, ERR_CONFLICT, "'%s' has moved from version %u to %u; nothing was changed",
                change->rollout.name, change->expected_live, live);
}

static json_t *change_name(const struct call *call, change_maker *make, struct error *err)
{
    struct change change = {.call = call, .target = required_text(call, "name", err)};
    if (!change.target || !read_expected_version(call, &change.expected_live, err))
        return NULL;
    char *name = xmemdup(change.target, strcspn(change.target, "@"));
    change.rollout = (struct rollout){call->admin, name, .timeout_us = call->timeout_us};
    change.reply = json_pack("{s:o}", "name", json_text(name));
    bool ok = name_claim(call->admin, name, call->timeout_us, err);
    if (ok) {
        ok = catalog_versions(call->service->catalog, name, &change.before, err) &&
             check_expected(&change, err) && make(&change, err);
        put_name_state(call->service, name, change.reply);
        name_give_up(call->admin, name);
    }
    adapter_list_free(&change.before);
    free(name);
    if (!ok)
        json_decref(change.reply);
    return ok ? change.reply : NULL;
}

static bool require_bare_name(const struct change *change, struct error *err)
{
    return !strchr(change->target, '@') ||
           fail_field(err, "name", "this applies to the whole name; leave out the version: '%s'",
                      change->rollout.name);
}

/* ---- Promoting */

static bool promote_selected(struct change *change, const struct selected *term, struct error *err)
{
    const struct call *call = change->call;
    struct catalog *catalog = call->service->catalog;
    double share = 1;
    uint32_t previous = 0;
    if (!json_read_number(call->arguments, "share", 0, 1, &share, err) ||
        !json_read_count(call->arguments, "previous", 0, UINT32_MAX, &previous, err) ||
        !rollout_check_keep(call->arguments, err))
        return false;
    if (previous && (previous == term->number || !adapter_list_find(&change->before, previous)))
        return fail_field(err, "previous", "previous must be another version of '%s'", term->name);

    change->rollout.as_canary = share < 1;
    rollout_keep(&change->rollout, call->arguments);
    bool ok = (share == 0 || rollout_prepare(&change->rollout, term->content, err)) &&
              catalog_promote(catalog, term->name, term->number, share, ANY_VERSION, err) &&
              (!json_field(call->arguments, "previous") ||
               catalog_set_previous(catalog, term->name, previous, err));
    rollout_finish(&change->rollout);
    return ok;
}

static bool promote(struct change *change, struct error *err)
{
    const struct adapter_row *newest = &change->before.rows[change->before.count - 1];
    if (!strchr(change->target, '@'))
        return fail_field(err, "name", "say which version to promote; the newest is %s@%u",
                          newest->name, newest->number);
    struct selection selection;
    if (!catalog_find(change->call->service->catalog, change->target, &selection, err))
        return false;
    bool ok = promote_selected(change, selection.terms, err);
    selection_free(&selection);
    rollout_free_pruned(&change->rollout, &change->before);
    return ok;
}

static bool roll_back(struct change *change, struct error *err)
{
    const struct adapter_row *state = change->before.rows;
    const struct adapter_row *previous = adapter_list_find(&change->before, state->previous);
    bool moves = !state->canary && previous && !previous->needs_rebase;
    if (state->canary)
        put_count(change->reply, "ended_canary", state->canary);
    bool ok = require_bare_name(change, err) &&
              (!moves || rollout_prepare(&change->rollout, previous->content, err)) &&
              catalog_rollback(change->call->service->catalog, state->name, ANY_VERSION, err);
    rollout_finish(&change->rollout);
    rollout_free_pruned(&change->rollout, &change->before);
    return ok;
}

json_t *answer_promote(const struct call *call, struct error *err)
{
    return change_name(call, promote, err);
}

json_t *answer_rollback(const struct call *call, struct error *err)
{
    return change_name(call, roll_back, err);
}

/* ---- Removing */

/* A number needs no resolving, and so works for a version that can't be served. */
static bool find_number(const struct change *change, uint32_t *number, struct error *err)
{
    const char *at = strchr(change->target, '@');
    char *end = NULL;
    unsigned long written = at ? strtoul(at + 1, &end, 10) : 0;
    *number = (uint32_t)written;
    if (!at || (!*end && written == *number && adapter_list_find(&change->before, *number)))
        return true;
    struct selection selection;
    if (!catalog_find(change->call->service->catalog, change->target, &selection, err))
        return false;
    *number = selection.terms->number;
    selection_free(&selection);
    return true;
}

static bool is_lora_module(const struct service *service, const char *name)
{
    size_t length = strlen(name);
    for (char *const *item = service->lora_modules; item && *item; item++)
        if (strcspn(*item, "=") == length && strncmp(*item, name, length) == 0)
            return true;
    return false;
}

static bool remove_target(struct change *change, struct error *err)
{
    const struct call *call = change->call;
    const char *name = change->rollout.name;
    uint32_t number;
    if (!find_number(change, &number, err) ||
        !catalog_remove(call->service->catalog, name, number, ANY_VERSION, err))
        return false;
    rollout_finish(&change->rollout);
    if (!number)
        traffic_forget(call->admin->traffic, name);

    json_t *removed = json_array();
    for (size_t i = 0; i < change->before.count; i++) {
        const struct adapter_row *row = &change->before.rows[i];
        if (number && row->number != number)
            continue;
        json_array_append_new(removed, json_integer(row->number));
        if (!row->needs_rebase)
            retire(&change->rollout, row->content);
    }
    bool is_gone = json_array_size(removed) == change->before.count;
    put(change->reply, "removed", removed);
    if (is_gone && is_lora_module(call->service, name))
        put(change->reply, "returns_at_start", json_true());
    adapter_list_free(&change->before); /* It holds the versions, and so their files. */
    upkeep_collect(call->service->catalog);
    return true;
}

json_t *answer_remove(const struct call *call, struct error *err)
{
    return change_name(call, remove_target, err);
}

/* ---- Disabling and rebasing */

static bool set_disabled(struct change *change, bool disabled, struct error *err)
{
    return require_bare_name(change, err) &&
           catalog_set_disabled(change->call->service->catalog, change->target, disabled,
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

json_t *answer_disable(const struct call *call, struct error *err)
{
    return change_name(call, disable, err);
}

json_t *answer_enable(const struct call *call, struct error *err)
{
    return change_name(call, enable, err);
}

json_t *answer_rebase(const struct call *call, struct error *err)
{
    const char *glob = required_text(call, "glob", err);
    json_t *report = glob ? catalog_rebase(call->service->catalog, glob, err) : NULL;
    if (!report)
        return NULL;
    struct adapter_list list = catalog_list(call->service->catalog, glob);
    for (size_t i = 0; i < list.count; i++) {
        struct rollout rollout = {call->admin, list.rows[i].name, .timeout_us = call->timeout_us};
        struct error busy; /* Then the command that has the name settles its pin. */
        if (list.rows[i].pinned && name_claim(call->admin, rollout.name, call->timeout_us, &busy)) {
            rollout_finish(&rollout);
            name_give_up(call->admin, rollout.name);
        }
    }
    adapter_list_free(&list);
    return report;
}
