/* change.c - moving, removing and rebasing names. Each change commits, then shows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/pack/copy.h"
#include "adapters/registry/state.h"
#include "base/log.h"
#include "base/memory.h"

bool adapter_check_expected(const struct adapter *adapter, const char *name, uint32_t expected_live,
                            struct error *err)
{
    uint32_t live = adapter ? adapter->state.live : 0;
    return expected_live == ANY_VERSION || expected_live == live ||
           fail(err, ERR_CONFLICT,
                "the live version of '%s' is now %u, not %u; nothing was changed, so look again",
                name, live, expected_live);
}

/* Takes `changing`, whatever it returns; end_change gives it back. */
static struct adapter *begin_change(struct registry *registry, const char *name,
                                    uint32_t expected_live, struct error *err)
{
    pthread_mutex_lock(&registry->changing);
    struct adapter *adapter = registry_adapter(registry, name);
    if (!adapter)
        registry_fail_unknown(registry, name, NULL, err);
    return adapter && adapter_check_expected(adapter, name, expected_live, err) ? adapter : NULL;
}

static bool end_change(struct registry *registry, bool ok)
{
    pthread_mutex_unlock(&registry->changing);
    return ok;
}

static bool commit_state(struct registry *registry, struct adapter *adapter,
                         const struct adapter_state *state, struct error *err)
{
    database_begin_write(registry->db);
    db_put_adapter(registry->db, adapter->name, state);
    if (!database_finish(registry->db, err))
        return false;
    pthread_rwlock_wrlock(&registry->view);
    adapter->state = *state;
    adapter_assign_roles(registry, adapter);
    registry_end_write(registry);
    return true;
}

static struct edition *require_edition(const struct adapter *adapter, uint32_t number,
                                       struct error *err)
{
    struct edition *edition = adapter_edition(adapter, number);
    if (!edition) {
        char text[16];
        snprintf(text, sizeof text, "%u", number);
        adapter_fail_no_version(adapter, text, err);
    }
    return edition;
}

static bool require_servable(struct registry *registry, const struct adapter *adapter,
                             uint32_t number, struct error *err)
{
    const struct edition *edition = require_edition(adapter, number, err);
    return edition && edition_check_servable(registry, adapter, edition, err);
}

/* ---- Promoting */

static void clear_canary(struct adapter_state *state)
{
    state->canary = 0;
    state->canary_share = 0;
}

void adapter_state_promote(struct adapter_state *state, uint32_t number)
{
    if (state->live != number)
        state->previous = state->live;
    state->live = number;
    clear_canary(state);
}

static bool make_live(struct registry *registry, struct adapter *adapter, uint32_t number,
                      const char *verb, struct error *err)
{
    struct adapter_state state = adapter->state;
    adapter_state_promote(&state, number);
    bool changes = adapter->state.live != number || adapter->state.canary;
    if (!require_servable(registry, adapter, number, err) ||
        (changes && !commit_state(registry, adapter, &state, err)))
        return false;
    if (changes)
        history_name_event(registry->history, EVENT_PROMOTE, adapter->name, "%s %s@%u", verb,
                           adapter->name, number);
    if (registry_prune(registry, adapter, 0))
        registry_collect(registry);
    return true;
}

static bool end_canary(struct registry *registry, struct adapter *adapter, struct error *err)
{
    struct adapter_state state = adapter->state;
    uint32_t number = state.canary;
    clear_canary(&state);
    if (!commit_state(registry, adapter, &state, err))
        return false;
    history_name_event(registry->history, EVENT_PROMOTE, adapter->name, "Ended the canary %s@%u",
                       adapter->name, number);
    return true;
}

static bool set_canary(struct registry *registry, struct adapter *adapter, uint32_t number,
                       double share, struct error *err)
{
    struct adapter_state state = adapter->state;
    if (!require_servable(registry, adapter, number, err))
        return false;
    if (state.live == number)
        return fail(err, ERR_CONFLICT, "%s@%u is the live version, so it can't be the canary",
                    adapter->name, number);
    if (share == 0)
        return state.canary != number || end_canary(registry, adapter, err);
    if (!state.live)
        return fail(err, ERR_CONFLICT,
                    "'%s' has no live version to take the other requests; promote one first",
                    adapter->name);
    state.canary = number;
    state.canary_share = share;
    if (!commit_state(registry, adapter, &state, err))
        return false;
    history_name_event(registry->history, EVENT_PROMOTE, adapter->name,
                       "Sending %g%% of requests to the canary %s@%u", share * 100, adapter->name,
                       number);
    return true;
}

bool registry_promote(struct registry *registry, const char *name, uint32_t number, double share,
                      uint32_t expected_live, struct error *err)
{
    if (!(share >= 0 && share <= 1))
        return fail_field(err, "share", "a share must be between 0 and 1, not %g", share);
    struct adapter *adapter = begin_change(registry, name, expected_live, err);
    return end_change(registry,
                      adapter && (share == 1 ? make_live(registry, adapter, number, "Promoted", err)
                                             : set_canary(registry, adapter, number, share, err)));
}

static bool roll_back(struct registry *registry, struct adapter *adapter, struct error *err)
{
    if (adapter->state.canary)
        return end_canary(registry, adapter, err);
    if (!adapter->state.previous)
        return fail(
            err, ERR_CONFLICT,
            "'%s' has no earlier version to roll back to; `loractl show` lists its versions",
            adapter->name);
    return make_live(registry, adapter, adapter->state.previous, "Rolled back to", err);
}

bool registry_rollback(struct registry *registry, const char *name, uint32_t expected_live,
                       struct error *err)
{
    struct adapter *adapter = begin_change(registry, name, expected_live, err);
    return end_change(registry, adapter && roll_back(registry, adapter, err));
}

static bool set_previous(struct registry *registry, struct adapter *adapter, uint32_t number,
                         struct error *err)
{
    struct adapter_state state = adapter->state;
    state.previous = number;
    if (number && number == state.live)
        return fail(err, ERR_CONFLICT, "%s@%u is the live version, so a rollback can't go there",
                    adapter->name, number);
    return (!number || require_edition(adapter, number, err)) &&
           commit_state(registry, adapter, &state, err);
}

bool registry_set_previous(struct registry *registry, const char *name, uint32_t number,
                           struct error *err)
{
    struct adapter *adapter = begin_change(registry, name, ANY_VERSION, err);
    return end_change(registry, adapter && set_previous(registry, adapter, number, err));
}

/* ---- Flags */

static bool commit_flags(struct registry *registry, struct adapter *adapter, bool pinned,
                         bool disabled, const char *verb, struct error *err)
{
    struct adapter_state state = adapter->state;
    if (state.pinned == pinned && state.disabled == disabled)
        return true;
    state.pinned = pinned;
    state.disabled = disabled;
    if (!commit_state(registry, adapter, &state, err))
        return false;
    history_name_event(registry->history, EVENT_CHANGE, adapter->name, "%s %s", verb,
                       adapter->name);
    return true;
}

bool registry_set_disabled(struct registry *registry, const char *name, bool disabled,
                           uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = begin_change(registry, name, expected_live, err);
    if (adapter && disabled && !adapter_check_not_default(registry, adapter, 0, err))
        return end_change(registry, false);
    return end_change(registry,
                      adapter && commit_flags(registry, adapter, adapter->state.pinned, disabled,
                                              disabled ? "Disabled" : "Enabled", err));
}

bool registry_set_pinned(struct registry *registry, const char *name, bool pinned,
                         uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = begin_change(registry, name, expected_live, err);
    return end_change(registry,
                      adapter && commit_flags(registry, adapter, pinned, adapter->state.disabled,
                                              pinned ? "Pinned" : "Unpinned", err));
}

/* ---- Removing */

static bool remove_adapter(struct registry *registry, struct adapter *adapter, struct error *err)
{
    database_begin_write(registry->db);
    db_remove_adapter(registry->db, adapter->name);
    if (!database_finish(registry->db, err))
        return false;
    pthread_rwlock_wrlock(&registry->view);
    table_remove(&registry->adapters, adapter->name, strlen(adapter->name));
    registry_end_write(registry);
    history_name_event(registry->history, EVENT_REMOVE, adapter->name, "Removed %s", adapter->name);
    for (size_t i = 0; i < adapter->count; i++)
        history_forget_version(registry->history, adapter->name, adapter->editions[i].number);
    adapter_free(adapter);
    return true;
}

/* It must be neither the live version nor the only one. */
static bool remove_edition(struct registry *registry, struct adapter *adapter,
                           struct edition *edition, const char *cause, struct error *err)
{
    struct edition removed = *edition;
    struct adapter_state state = adapter->state;
    if (state.previous == removed.number)
        state.previous = 0;
    if (state.canary == removed.number)
        clear_canary(&state);
    database_begin_write(registry->db);
    db_put_adapter(registry->db, adapter->name, &state);
    db_remove_version(registry->db, adapter->name, removed.number);
    if (!database_finish(registry->db, err))
        return false;

    pthread_rwlock_wrlock(&registry->view);
    adapter->state = state;
    size_t after = --adapter->count - (edition - adapter->editions);
    memmove(edition, edition + 1, after * sizeof *edition);
    registry_end_write(registry);
    history_name_event(registry->history, EVENT_REMOVE, adapter->name, "Removed %s@%u%s",
                       adapter->name, removed.number, cause);
    history_forget_version(registry->history, adapter->name, removed.number);
    edition_free(&removed);
    return true;
}

static bool remove_version(struct registry *registry, struct adapter *adapter, uint32_t number,
                           struct error *err)
{
    struct edition *edition = require_edition(adapter, number, err);
    if (!edition)
        return false;
    if (adapter->state.live == number)
        return fail(err, ERR_CONFLICT,
                    "%s@%u is the live version; promote another first, or remove the whole name",
                    adapter->name, number);
    return adapter->count == 1 ? remove_adapter(registry, adapter, err)
                               : remove_edition(registry, adapter, edition, "", err);
}

bool registry_remove(struct registry *registry, const char *name, uint32_t number,
                     uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = begin_change(registry, name, expected_live, err);
    if (adapter && !adapter_check_not_default(registry, adapter, number, err))
        return end_change(registry, false);
    return end_change(registry, adapter && (number ? remove_version(registry, adapter, number, err)
                                                   : remove_adapter(registry, adapter, err)));
}

/* A manifest makes a merge again from its terms. */
static bool is_term_of_a_merge(struct registry *registry, const char *name, uint32_t number)
{
    size_t cursor = 0;
    for (const struct adapter *other; (other = table_next(&registry->adapters, &cursor));)
        for (size_t i = 0; i < other->count; i++)
            if (source_has_term(other->editions[i].source, name, number))
                return true;
    return false;
}

bool registry_prune(struct registry *registry, struct adapter *adapter, uint32_t spared)
{
    uint32_t kept = registry->limits.keep_versions;
    const struct adapter_state *state = &adapter->state;
    size_t count_before = adapter->count;
    for (size_t i = 0; kept && i + kept < adapter->count;) {
        struct edition *edition = &adapter->editions[i];
        struct error err;
        if (edition->number == state->live || edition->number == state->previous ||
            edition->number == state->canary || edition->number == spared ||
            shelved_of(edition->version)->selections ||
            edition_is_fixed_default(registry, adapter, edition) ||
            is_term_of_a_merge(registry, adapter->name, edition->number)) {
            i++;
        } else if (!remove_edition(registry, adapter, edition, " under --keep-versions", &err)) {
            log_warning("could not prune '%s': %s", adapter->name, err.message);
            break;
        }
    }
    return adapter->count < count_before;
}

/* ---- Rebasing */

/* The first version above `after` that this base does not serve, as a held stand-in, or NULL. */
static struct version *next_to_rebase(struct registry *registry, const char *name, uint32_t *after)
{
    struct version *version = NULL;
    pthread_rwlock_rdlock(&registry->view);
    const struct adapter *adapter = registry_adapter(registry, name);
    for (size_t i = 0; adapter && !version && i < adapter->count; i++)
        if (adapter->editions[i].number > *after && !adapter->editions[i].version->pages) {
            version = version_hold(adapter->editions[i].version);
            *after = adapter->editions[i].number;
        }
    pthread_rwlock_unlock(&registry->view);
    return version;
}

static bool accept_for_base(struct registry *registry, struct adapter *adapter, uint32_t number,
                            const struct content *content, struct error *err)
{
    struct library *library = &registry->library;
    struct edition *edition = require_edition(adapter, number, err);
    if (!edition)
        return false;
    database_begin_write(registry->db);
    db_update_content(registry->db, &content->row);
    db_rebase_version(registry->db, adapter->name, number, &library->base.fingerprint,
                      content->warnings);
    if (!database_finish(registry->db, err))
        return false;

    struct version *stand_in = edition->version;
    struct version *version = library_version(library, &content->row, adapter->name, number);
    pthread_rwlock_wrlock(&registry->view);
    edition_set_role(edition, ROLE_NONE);
    edition->version = version;
    adapter_assign_roles(registry, adapter);
    edition->other_base = false;
    registry_end_write(registry);
    version_release(stand_in);
    history_name_event(registry->history, EVENT_CHANGE, adapter->name,
                       "Accepted %s@%u for this base model", adapter->name, number);
    return true;
}

static bool rebase_version(struct registry *registry, const char *name, uint32_t number,
                           struct version *stand_in, struct error *err)
{
    struct library *library = &registry->library;
    struct content content;
    bool ok = content_open_stored(library, &stand_in->digest, VERIFY_ALL, &content, err) &&
              content_pack(library, &content, err);
    if (ok) {
        content.row.text = shelved_of(stand_in)->own;
        copy_replace(library, &content);
        struct adapter *adapter = begin_change(registry, name, ANY_VERSION, err);
        ok = end_change(registry,
                        adapter && accept_for_base(registry, adapter, number, &content, err));
    }
    content_close(&content);
    return ok;
}

json_t *registry_rebase(struct registry *registry, const char *glob, struct error *err)
{
    struct adapter_list list = registry_list(registry, glob);
    if (!list.count) {
        error_set(err, ERR_NOT_FOUND, "", "no adapter matches '%s'", glob ? glob : "*");
        adapter_list_free(&list);
        return NULL;
    }
    json_t *rebased = json_array(), *failed = json_array();
    for (size_t i = 0; i < list.count; i++) {
        const char *name = list.rows[i].name;
        uint32_t number = 0;
        for (struct version *stand_in; (stand_in = next_to_rebase(registry, name, &number));) {
            struct error problem;
            json_t *label = json_sprintf("%s@%u", name, number);
            if (rebase_version(registry, name, number, stand_in, &problem))
                json_array_append_new(rebased, label);
            else
                json_array_append_new(failed, json_pack("{s:o, s:o}", "adapter", label, "error",
                                                        json_text(problem.message)));
            version_release(stand_in);
        }
    }
    adapter_list_free(&list);
    return json_pack("{s:o, s:o}", "rebased", rebased, "failed", failed);
}

/* ---- Settings */

char *registry_setting(struct registry *registry, const char *key)
{
    struct error err;
    database_begin_read(registry->db);
    char *value = db_setting(registry->db, key);
    if (!database_finish(registry->db, &err))
        log_warning("could not read the setting %s: %s", key, err.message);
    return value;
}

bool registry_set_setting(struct registry *registry, const char *key, const char *value,
                          struct error *err)
{
    database_begin_write(registry->db);
    char *before = db_setting(registry->db, key);
    db_put_setting(registry->db, key, value);
    bool ok = database_finish(registry->db, err);
    if (ok && (!before || strcmp(before, value) != 0))
        history_name_event(registry->history, EVENT_CHANGE, NULL, "Set %s to %s", key, value);
    free(before);
    return ok;
}
