/* promote.c - chooses what a name serves: its live version, its canary, and its flags. */
#include "adapters/catalog/state.h"
#include "base/os/clock.h"
#include "base/size.h"

static bool require_servable(struct catalog *catalog, const struct adapter *adapter,
                             uint32_t number, struct error *err)
{
    const struct version *version = adapter_require_version(adapter, number, err);
    return version && version_check_servable(catalog, adapter, version, err);
}

static bool make_live(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                      const char *verb, struct error *err)
{
    struct adapter_state before = adapter->state, state = before;
    adapter_state_promote(&state, number);
    bool changes = adapter->state.live != number || adapter->state.canary;
    if (!require_servable(catalog, adapter, number, err) ||
        (changes && !catalog_commit_state(catalog, adapter, &state, err)))
        return false;
    catalog_note_ended_canary(catalog, adapter->name, &before, &state);
    if (before.live != number)
        history_name_event(catalog->history, EVENT_PROMOTE, adapter->name, "%s %s@%u", verb,
                           adapter->name, number);
    if (catalog_prune(catalog, adapter, 0))
        catalog_collect(catalog);
    return true;
}

static bool end_canary(struct catalog *catalog, struct adapter *adapter, struct error *err)
{
    struct adapter_state before = adapter->state, state = before;
    adapter_state_end_canary(&state);
    if (!catalog_commit_state(catalog, adapter, &state, err))
        return false;
    catalog_note_ended_canary(catalog, adapter->name, &before, &state);
    return true;
}

static bool set_canary(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                       double share, enum guard_order guard, struct error *err)
{
    struct adapter_state before = adapter->state, state = before;
    if (!require_servable(catalog, adapter, number, err))
        return false;
    if (state.live == number)
        return fail(err, ERR_CONFLICT, "%s@%u is the live version, so it can't be the canary",
                    adapter->name, number);
    if (share == 0)
        return state.canary != number || end_canary(catalog, adapter, err);
    if (!state.live)
        return fail(err, ERR_CONFLICT,
                    "'%s' has no live version to take the other requests; promote one first",
                    adapter->name);
    enum task own = adapter_version(adapter, number)->content->head.task,
              live = adapter_version(adapter, state.live)->content->head.task;
    if (own != live)
        return fail(err, ERR_CONFLICT,
                    "%s@%u %s, but the live version %s, so they can't share requests",
                    adapter->name, number, task_description(own), task_description(live));
    if (state.canary != number) {
        adapter_state_end_canary(&state);
        state.canary_since_ms = MAX(clock_wall_ms(), state.canary_since_ms + 1);
    }
    if (guard != GUARD_AS_IS)
        state.canary_guarded = guard == GUARD_ON;
    state.canary = number;
    state.canary_share = share;
    if (!catalog_commit_state(catalog, adapter, &state, err))
        return false;
    catalog_note_ended_canary(catalog, adapter->name, &before, &state);
    history_name_event(catalog->history, EVENT_PROMOTE, adapter->name,
                       "Sending %g%% of requests to the canary %s@%u%s", share * 100, adapter->name,
                       number, state.canary_guarded ? ", guarded" : "");
    return true;
}

bool catalog_promote(struct catalog *catalog, const char *name, uint32_t number, double share,
                     enum guard_order guard, uint32_t expected_live, struct error *err)
{
    if (!(share >= 0 && share <= 1))
        return fail_field(err, "share", "a share must be between 0 and 1, not %g", share);
    struct adapter *adapter = catalog_begin_change(catalog, name, expected_live, err);
    return catalog_end_change(
        catalog, adapter && (share == 1 ? make_live(catalog, adapter, number, "Promoted", err)
                                        : set_canary(catalog, adapter, number, share, guard, err)));
}

static bool roll_back(struct catalog *catalog, struct adapter *adapter, struct error *err)
{
    if (adapter->state.canary)
        return end_canary(catalog, adapter, err);
    if (!adapter->state.previous)
        return fail(
            err, ERR_CONFLICT,
            "'%s' has no earlier version to roll back to; `loractl show` lists its versions",
            adapter->name);
    return make_live(catalog, adapter, adapter->state.previous, "Rolled back to", err);
}

bool catalog_rollback(struct catalog *catalog, const char *name, uint32_t expected_live,
                      struct error *err)
{
    struct adapter *adapter = catalog_begin_change(catalog, name, expected_live, err);
    return catalog_end_change(catalog, adapter && roll_back(catalog, adapter, err));
}

static bool set_previous(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                         struct error *err)
{
    struct adapter_state state = adapter->state;
    state.previous = number;
    if (number && number == state.live)
        return fail(err, ERR_CONFLICT, "%s@%u is the live version, so a rollback can't go there",
                    adapter->name, number);
    if (number == adapter->state.previous)
        return true;
    if ((number && !adapter_require_version(adapter, number, err)) ||
        !catalog_commit_state(catalog, adapter, &state, err))
        return false;
    if (number)
        history_name_event(catalog->history, EVENT_CHANGE, adapter->name,
                           "Made %s@%u the previous version", adapter->name, number);
    else
        history_name_event(catalog->history, EVENT_CHANGE, adapter->name,
                           "Left %s without a previous version", adapter->name);
    return true;
}

bool catalog_set_previous(struct catalog *catalog, const char *name, uint32_t number,
                          struct error *err)
{
    struct adapter *adapter = catalog_begin_change(catalog, name, ANY_VERSION, err);
    return catalog_end_change(catalog, adapter && set_previous(catalog, adapter, number, err));
}

/* ---- Flags */

static bool commit_flags(struct catalog *catalog, struct adapter *adapter, bool pinned,
                         bool disabled, const char *verb, struct error *err)
{
    struct adapter_state state = adapter->state;
    if (state.pinned == pinned && state.disabled == disabled)
        return true;
    state.pinned = pinned;
    state.disabled = disabled;
    if (!catalog_commit_state(catalog, adapter, &state, err))
        return false;
    history_name_event(catalog->history, EVENT_CHANGE, adapter->name, "%s %s", verb, adapter->name);
    return true;
}

bool catalog_set_disabled(struct catalog *catalog, const char *name, bool disabled,
                          uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = catalog_begin_change(catalog, name, expected_live, err);
    if (adapter && disabled && !adapter_check_not_default(catalog, adapter, 0, err))
        return catalog_end_change(catalog, false);
    return catalog_end_change(
        catalog, adapter && commit_flags(catalog, adapter, adapter->state.pinned, disabled,
                                         disabled ? "Disabled" : "Enabled", err));
}

bool catalog_set_pinned(struct catalog *catalog, const char *name, bool pinned,
                        uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = catalog_begin_change(catalog, name, expected_live, err);
    return catalog_end_change(
        catalog, adapter && commit_flags(catalog, adapter, pinned, adapter->state.disabled,
                                         pinned ? "Pinned" : "Unpinned", err));
}
