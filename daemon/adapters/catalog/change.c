/* change.c - moving, removing and rebasing names. Each change commits, then shows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "adapters/pack/copy.h"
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
static struct adapter *begin_change(struct catalog *catalog, const char *name,
                                    uint32_t expected_live, struct error *err)
{
    pthread_mutex_lock(&catalog->changing);
    struct adapter *adapter = catalog_adapter(catalog, name);
    if (!adapter)
        catalog_fail_unknown(catalog, name, NULL, err);
    return adapter && adapter_check_expected(adapter, name, expected_live, err) ? adapter : NULL;
}

static bool end_change(struct catalog *catalog, bool ok)
{
    pthread_mutex_unlock(&catalog->changing);
    return ok;
}

static bool commit_state(struct catalog *catalog, struct adapter *adapter,
                         const struct adapter_state *state, struct error *err)
{
    database_begin_write(catalog->db);
    db_put_adapter(catalog->db, adapter->name, state);
    if (!database_finish(catalog->db, err))
        return false;
    pthread_rwlock_wrlock(&catalog->view);
    adapter->state = *state;
    adapter_assign_roles(catalog, adapter);
    catalog_end_write(catalog);
    return true;
}

static struct version *require_version(const struct adapter *adapter, uint32_t number,
                                       struct error *err)
{
    struct version *version = adapter_version(adapter, number);
    if (!version) {
        char text[16];
        snprintf(text, sizeof text, "%u", number);
        adapter_fail_no_version(adapter, text, err);
    }
    return version;
}

static bool require_servable(struct catalog *catalog, const struct adapter *adapter,
                             uint32_t number, struct error *err)
{
    const struct version *version = require_version(adapter, number, err);
    return version && version_check_servable(catalog, adapter, version, err);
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

static bool make_live(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                      const char *verb, struct error *err)
{
    struct adapter_state state = adapter->state;
    adapter_state_promote(&state, number);
    bool changes = adapter->state.live != number || adapter->state.canary;
    if (!require_servable(catalog, adapter, number, err) ||
        (changes && !commit_state(catalog, adapter, &state, err)))
        return false;
    if (changes)
        history_name_event(catalog->history, EVENT_PROMOTE, adapter->name, "%s %s@%u", verb,
                           adapter->name, number);
    if (catalog_prune(catalog, adapter, 0))
        catalog_collect(catalog);
    return true;
}

static bool end_canary(struct catalog *catalog, struct adapter *adapter, struct error *err)
{
    struct adapter_state state = adapter->state;
    uint32_t number = state.canary;
    clear_canary(&state);
    if (!commit_state(catalog, adapter, &state, err))
        return false;
    history_name_event(catalog->history, EVENT_PROMOTE, adapter->name, "Ended the canary %s@%u",
                       adapter->name, number);
    return true;
}

static bool set_canary(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                       double share, struct error *err)
{
    struct adapter_state state = adapter->state;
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
    state.canary = number;
    state.canary_share = share;
    if (!commit_state(catalog, adapter, &state, err))
        return false;
    history_name_event(catalog->history, EVENT_PROMOTE, adapter->name,
                       "Sending %g%% of requests to the canary %s@%u", share * 100, adapter->name,
                       number);
    return true;
}

bool catalog_promote(struct catalog *catalog, const char *name, uint32_t number, double share,
                     uint32_t expected_live, struct error *err)
{
    if (!(share >= 0 && share <= 1))
        return fail_field(err, "share", "a share must be between 0 and 1, not %g", share);
    struct adapter *adapter = begin_change(catalog, name, expected_live, err);
    return end_change(catalog,
                      adapter && (share == 1 ? make_live(catalog, adapter, number, "Promoted", err)
                                             : set_canary(catalog, adapter, number, share, err)));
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
    struct adapter *adapter = begin_change(catalog, name, expected_live, err);
    return end_change(catalog, adapter && roll_back(catalog, adapter, err));
}

static bool set_previous(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                         struct error *err)
{
    struct adapter_state state = adapter->state;
    state.previous = number;
    if (number && number == state.live)
        return fail(err, ERR_CONFLICT, "%s@%u is the live version, so a rollback can't go there",
                    adapter->name, number);
    return (!number || require_version(adapter, number, err)) &&
           commit_state(catalog, adapter, &state, err);
}

bool catalog_set_previous(struct catalog *catalog, const char *name, uint32_t number,
                          struct error *err)
{
    struct adapter *adapter = begin_change(catalog, name, ANY_VERSION, err);
    return end_change(catalog, adapter && set_previous(catalog, adapter, number, err));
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
    if (!commit_state(catalog, adapter, &state, err))
        return false;
    history_name_event(catalog->history, EVENT_CHANGE, adapter->name, "%s %s", verb, adapter->name);
    return true;
}

bool catalog_set_disabled(struct catalog *catalog, const char *name, bool disabled,
                          uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = begin_change(catalog, name, expected_live, err);
    if (adapter && disabled && !adapter_check_not_default(catalog, adapter, 0, err))
        return end_change(catalog, false);
    return end_change(catalog,
                      adapter && commit_flags(catalog, adapter, adapter->state.pinned, disabled,
                                              disabled ? "Disabled" : "Enabled", err));
}

bool catalog_set_pinned(struct catalog *catalog, const char *name, bool pinned,
                        uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = begin_change(catalog, name, expected_live, err);
    return end_change(catalog,
                      adapter && commit_flags(catalog, adapter, pinned, adapter->state.disabled,
                                              pinned ? "Pinned" : "Unpinned", err));
}

/* ---- Removing */

static bool remove_adapter(struct catalog *catalog, struct adapter *adapter, struct error *err)
{
    database_begin_write(catalog->db);
    db_remove_adapter(catalog->db, adapter->name);
    if (!database_finish(catalog->db, err))
        return false;
    pthread_rwlock_wrlock(&catalog->view);
    table_remove(&catalog->adapters, adapter->name, strlen(adapter->name));
    catalog_end_write(catalog);
    history_name_event(catalog->history, EVENT_REMOVE, adapter->name, "Removed %s", adapter->name);
    for (size_t i = 0; i < adapter->count; i++)
        history_forget_version(catalog->history, adapter->name, adapter->versions[i].number);
    adapter_free(adapter);
    return true;
}

/* It must be neither the live version nor the only one. */
static bool remove_version(struct catalog *catalog, struct adapter *adapter,
                           struct version *version, const char *cause, struct error *err)
{
    struct version removed = *version;
    struct adapter_state state = adapter->state;
    if (state.previous == removed.number)
        state.previous = 0;
    if (state.canary == removed.number)
        clear_canary(&state);
    database_begin_write(catalog->db);
    db_put_adapter(catalog->db, adapter->name, &state);
    db_remove_version(catalog->db, adapter->name, removed.number);
    if (!database_finish(catalog->db, err))
        return false;

    pthread_rwlock_wrlock(&catalog->view);
    adapter->state = state;
    size_t after = --adapter->count - (version - adapter->versions);
    memmove(version, version + 1, after * sizeof *version);
    catalog_end_write(catalog);
    history_name_event(catalog->history, EVENT_REMOVE, adapter->name, "Removed %s@%u%s",
                       adapter->name, removed.number, cause);
    history_forget_version(catalog->history, adapter->name, removed.number);
    version_free(&removed);
    return true;
}

static bool remove_number(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                          struct error *err)
{
    struct version *version = require_version(adapter, number, err);
    if (!version)
        return false;
    if (adapter->state.live == number)
        return fail(err, ERR_CONFLICT,
                    "%s@%u is the live version; promote another first, or remove the whole name",
                    adapter->name, number);
    return adapter->count == 1 ? remove_adapter(catalog, adapter, err)
                               : remove_version(catalog, adapter, version, "", err);
}

bool catalog_remove(struct catalog *catalog, const char *name, uint32_t number,
                    uint32_t expected_live, struct error *err)
{
    struct adapter *adapter = begin_change(catalog, name, expected_live, err);
    if (adapter && !adapter_check_not_default(catalog, adapter, number, err))
        return end_change(catalog, false);
    return end_change(catalog, adapter && (number ? remove_number(catalog, adapter, number, err)
                                                  : remove_adapter(catalog, adapter, err)));
}

/* A manifest makes a merge again from its terms. */
static bool is_term_of_a_merge(struct catalog *catalog, const char *name, uint32_t number)
{
    size_t cursor = 0;
    for (const struct adapter *other; (other = table_next(&catalog->adapters, &cursor));)
        for (size_t i = 0; i < other->count; i++)
            if (source_has_term(other->versions[i].source, name, number))
                return true;
    return false;
}

bool catalog_prune(struct catalog *catalog, struct adapter *adapter, uint32_t spared)
{
    uint32_t kept = catalog->limits.keep_versions;
    const struct adapter_state *state = &adapter->state;
    size_t count_before = adapter->count;
    for (size_t i = 0; kept && i + kept < adapter->count;) {
        struct version *version = &adapter->versions[i];
        struct error err;
        if (version->number == state->live || version->number == state->previous ||
            version->number == state->canary || version->number == spared ||
            internals_of(version->content)->selections ||
            version_is_fixed_default(catalog, adapter, version) ||
            is_term_of_a_merge(catalog, adapter->name, version->number)) {
            i++;
        } else if (!remove_version(catalog, adapter, version, " under --keep-versions", &err)) {
            log_warning("could not prune '%s': %s", adapter->name, err.message);
            break;
        }
    }
    return adapter->count < count_before;
}

/* ---- Rebasing */

/* The first version above `after` that this base does not serve, as a held stand-in, or NULL. */
static struct content *next_to_rebase(struct catalog *catalog, const char *name, uint32_t *after)
{
    struct content *content = NULL;
    pthread_rwlock_rdlock(&catalog->view);
    const struct adapter *adapter = catalog_adapter(catalog, name);
    for (size_t i = 0; adapter && !content && i < adapter->count; i++)
        if (adapter->versions[i].number > *after && !adapter->versions[i].content->pages) {
            content = content_hold(adapter->versions[i].content);
            *after = adapter->versions[i].number;
        }
    pthread_rwlock_unlock(&catalog->view);
    return content;
}

static bool accept_for_base(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                            const struct binding *binding, struct error *err)
{
    struct content_table *contents = &catalog->contents;
    struct version *version = require_version(adapter, number, err);
    if (!version)
        return false;
    database_begin_write(catalog->db);
    db_update_content(catalog->db, &binding->row);
    db_rebase_version(catalog->db, adapter->name, number, &contents->base.fingerprint,
                      binding->warnings);
    if (!database_finish(catalog->db, err))
        return false;

    struct content *stand_in = version->content;
    struct content *content = content_table_get(contents, &binding->row, adapter->name, number);
    pthread_rwlock_wrlock(&catalog->view);
    version_set_role(version, ROLE_NONE);
    version->content = content;
    adapter_assign_roles(catalog, adapter);
    version->other_base = false;
    catalog_end_write(catalog);
    content_release(stand_in);
    history_name_event(catalog->history, EVENT_CHANGE, adapter->name,
                       "Accepted %s@%u for this base model", adapter->name, number);
    return true;
}

static bool rebase_version(struct catalog *catalog, const char *name, uint32_t number,
                           struct content *stand_in, struct error *err)
{
    struct content_table *contents = &catalog->contents;
    struct binding binding;
    bool ok = binding_open_stored(contents, &stand_in->digest, VERIFY_ALL, &binding, err) &&
              binding_pack(contents, &binding, err);
    if (ok) {
        binding.row.text = internals_of(stand_in)->own;
        copy_replace(contents, &binding);
        struct adapter *adapter = begin_change(catalog, name, ANY_VERSION, err);
        ok = end_change(catalog,
                        adapter && accept_for_base(catalog, adapter, number, &binding, err));
    }
    binding_close(&binding);
    return ok;
}

json_t *catalog_rebase(struct catalog *catalog, const char *glob, struct error *err)
{
    struct adapter_list list = catalog_list(catalog, glob);
    if (!list.count) {
        error_set(err, ERR_NOT_FOUND, "", "no adapter matches '%s'", glob ? glob : "*");
        adapter_list_free(&list);
        return NULL;
    }
    json_t *rebased = json_array(), *failed = json_array();
    for (size_t i = 0; i < list.count; i++) {
        const char *name = list.rows[i].name;
        uint32_t number = 0;
        for (struct content *stand_in; (stand_in = next_to_rebase(catalog, name, &number));) {
            struct error problem;
            json_t *label = json_sprintf("%s@%u", name, number);
            if (rebase_version(catalog, name, number, stand_in, &problem))
                json_array_append_new(rebased, label);
            else
                json_array_append_new(failed, json_pack("{s:o, s:o}", "adapter", label, "error",
                                                        json_text(problem.message)));
            content_release(stand_in);
        }
    }
    adapter_list_free(&list);
    return json_pack("{s:o, s:o}", "rebased", rebased, "failed", failed);
}

/* ---- Settings */

char *catalog_setting(struct catalog *catalog, const char *key)
{
    struct error err;
    database_begin_read(catalog->db);
    char *value = db_setting(catalog->db, key);
    if (!database_finish(catalog->db, &err))
        log_warning("could not read the setting %s: %s", key, err.message);
    return value;
}

bool catalog_set_setting(struct catalog *catalog, const char *key, const char *value,
                         struct error *err)
{
    database_begin_write(catalog->db);
    char *before = db_setting(catalog->db, key);
    db_put_setting(catalog->db, key, value);
    bool ok = database_finish(catalog->db, err);
    if (ok && (!before || strcmp(before, value) != 0))
        history_name_event(catalog->history, EVENT_CHANGE, NULL, "Set %s to %s", key, value);
    free(before);
    return ok;
}
