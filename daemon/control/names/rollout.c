#include "control/names/rollout.h"

#include <stdlib.h>

#include "adapters/catalog/upkeep.h"
#include "base/log.h"
#include "base/memory.h"
#include "control/state.h"
#include "control/tiers/pins.h"
#include "control/tiers/placement.h"
#include "control/waiting.h"

/* ---- Preparing */

static bool pin_ahead(struct rollout *rollout, struct content *content, struct error *err)
{
    struct control *control = rollout->control;
    bool ok = pin_hold(control, content, rollout->timeout_us, err);

    /* Where only one of the two fits, the old one gives way; rollout_finish may pin it again. */
    if (!ok && err->code == ERR_TOO_LARGE)
        ok = pin_move(control, rollout->name, NULL, rollout->timeout_us, err) &&
             pin_hold(control, content, rollout->timeout_us, err);
    rollout->pinned = ok ? content : NULL;
    return ok;
}

static bool raise_to(const struct rollout *rollout, struct content *content, struct placement like,
                     struct error *err)
{
    struct engine_command preload = {ENGINE_PRELOAD, content, .timeout_us = rollout->timeout_us};
    if (like.tier == TIER_DEVICE)
        return command_run_on(rollout->control, placement_holders(&like), preload, err);
    return like.tier == TIER_DISK ||
           load_to_host(rollout->control, content, rollout->timeout_us, err);
}

bool rollout_prepare(struct rollout *rollout, struct content *content, struct error *err)
{
    struct control *control = rollout->control;
    struct adapter_list versions;
    if (!catalog_versions(control->catalog, rollout->name, &versions, err))
        return false;
    const struct adapter_row *live = adapter_list_find(&versions, versions.rows->live);
    bool ok = true;
    if (versions.rows->pinned && !rollout->as_canary)
        ok = pin_ahead(rollout, content, err);
    else if (live && !live->needs_rebase)
        ok = raise_to(rollout, content, placement_of(&control->tiers, live->content), err);
    adapter_list_free(&versions);
    return ok || fail_context(err, "'%s' was not changed", rollout->name);
}

static void keep_version(struct rollout *rollout, json_int_t number)
{
    char *label = xasprintf("%s@%lld", rollout->name, number);
    struct error ignored; /* What is not there needs no sparing. */
    rollout->kept_count += catalog_find(rollout->control->catalog, label,
                                        &rollout->kept[rollout->kept_count], &ignored);
    free(label);
}

void rollout_keep(struct rollout *rollout, const json_t *numbers, uint32_t one_more)
{
    rollout->kept = xcalloc(json_array_size(numbers) + 1, sizeof *rollout->kept);
    for (size_t i = 0; i < json_array_size(numbers); i++)
        keep_version(rollout, json_integer_value(json_array_get(numbers, i)));
    if (one_more)
        keep_version(rollout, one_more);
}

void rollout_finish(struct rollout *rollout)
{
    while (rollout->kept_count)
        selection_free(&rollout->kept[--rollout->kept_count]);
    free(rollout->kept);
    rollout->kept = NULL;

    struct error err;
    if (!pin_settle(rollout->control, rollout->name, rollout->timeout_us, &err))
        log_warning("could not keep '%s' pinned: %s", rollout->name, err.message);
    if (rollout->pinned)
        pin_release(rollout->control, rollout->pinned);
    rollout->pinned = NULL;
}

/* ---- Cleaning up */

void rollout_retire(const struct rollout *rollout, struct content *content)
{
    struct control *control = rollout->control;
    if (catalog_has_content(control->catalog, content))
        return;
    struct placement placement = placement_of(&control->tiers, content);
    struct outcome *eviction =
        command_start(rollout->control, (struct engine_command){ENGINE_EVICT, content,
                                                                .timeout_us = rollout->timeout_us});
    struct error ignored; /* The name is gone, whatever becomes of this. */
    if (!placement.running && !placement.waiting)
        outcome_wait(eviction, NO_DEADLINE, &ignored);
    outcome_release(eviction);
    host_cache_drop(control->tiers.host_cache, content, "it was removed");
}

bool rollout_retire_pruned(const struct rollout *rollout, struct adapter_list *before)
{
    struct adapter_list after;
    catalog_versions(rollout->control->catalog, rollout->name, &after, NULL);
    bool pruned = false;
    for (size_t i = 0; i < before->count; i++) {
        const struct adapter_row *row = &before->rows[i];
        if (adapter_list_find(&after, row->number))
            continue;
        pruned = true;
        if (!row->needs_rebase)
            rollout_retire(rollout, row->content);
    }
    adapter_list_free(&after);
    adapter_list_free(before);
    return pruned;
}

void rollout_free_pruned(const struct rollout *rollout, struct adapter_list *before)
{
    if (rollout_retire_pruned(rollout, before))
        upkeep_collect(rollout->control->catalog);
}
