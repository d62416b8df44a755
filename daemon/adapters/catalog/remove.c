/* remove.c - removes names and versions, on command or as surplus. */
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/log.h"
#include "base/text/retention.h"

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
    catalog_note_ended_canary(catalog, adapter->name, &adapter->state, NULL);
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
    struct adapter_state before = adapter->state, state = before;
    if (state.previous == removed.number)
        state.previous = 0;
    if (state.canary == removed.number)
        adapter_state_end_canary(&state);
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
    if (before.canary == removed.number)
        catalog_note_ended_canary(catalog, adapter->name, &before, NULL);
    history_forget_version(catalog->history, adapter->name, removed.number);
    version_free(&removed);
    return true;
}

static bool remove_number(struct catalog *catalog, struct adapter *adapter, uint32_t number,
                          struct error *err)
{
    struct version *version = adapter_require_version(adapter, number, err);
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
    struct adapter *adapter = catalog_begin_change(catalog, name, expected_live, err);
    if (adapter && !adapter_check_not_default(catalog, adapter, number, err))
        return catalog_end_change(catalog, false);
    return catalog_end_change(catalog,
                              adapter && (number ? remove_number(catalog, adapter, number, err)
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

bool catalog_is_term(struct catalog *catalog, const char *name, uint32_t number)
{
    pthread_rwlock_rdlock(&catalog->view);
    bool is_term = is_term_of_a_merge(catalog, name, number);
    pthread_rwlock_unlock(&catalog->view);
    return is_term;
}

static bool is_spared(struct catalog *catalog, const struct adapter *adapter,
                      const struct version *version)
{
    const struct adapter_state *state = &adapter->state;
    return version->number == state->live || version->number == state->previous ||
           version->number == state->canary || internals_of(version->content)->selections ||
           version_is_fixed_default(catalog, adapter, version) ||
           is_term_of_a_merge(catalog, adapter->name, version->number);
}

json_t *adapter_surplus(struct catalog *catalog, const struct adapter *adapter, const json_t *rules)
{
    uint32_t kept = retention_of(rules, adapter->name, catalog->limits.keep_versions);
    json_t *numbers = json_array();
    for (size_t i = 0; kept && i + kept < adapter->count; i++)
        if (!is_spared(catalog, adapter, &adapter->versions[i]))
            json_array_append_new(numbers, json_integer(adapter->versions[i].number));
    return numbers;
}

bool catalog_prune(struct catalog *catalog, struct adapter *adapter, uint32_t spared)
{
    uint32_t kept = retention_of(catalog->retention, adapter->name, catalog->limits.keep_versions);
    const char *cause =
        kept == catalog->limits.keep_versions ? " under --keep-versions" : " under `loractl keep`";
    size_t count_before = adapter->count;
    for (size_t i = 0; kept && i + kept < adapter->count;) {
        struct version *version = &adapter->versions[i];
        struct error err;
        if (version->number == spared || is_spared(catalog, adapter, version)) {
            i++;
        } else if (!remove_version(catalog, adapter, version, cause, &err)) {
            log_warning("could not prune '%s': %s", adapter->name, err.message);
            break;
        }
    }
    return adapter->count < count_before;
}
