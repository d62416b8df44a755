/* change.c - the steps that all changes share: each commits first, and then alters memory. */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/log.h"
#include "base/memory.h"

struct adapter *catalog_begin_change(struct catalog *catalog, const char *name,
                                     uint32_t expected_live, struct error *err)
{
    pthread_mutex_lock(&catalog->changing);
    struct adapter *adapter = catalog_adapter(catalog, name);
    if (!adapter)
        catalog_fail_unknown(catalog, name, NULL, err);
    return adapter && adapter_check_expected(adapter, name, expected_live, err) ? adapter : NULL;
}

bool catalog_end_change(struct catalog *catalog, bool ok)
{
    pthread_mutex_unlock(&catalog->changing);
    return ok;
}

void catalog_end_write(struct catalog *catalog)
{
    struct shared_list *outdated = catalog->shared; /* `view` keeps all its users out */
    catalog->shared = NULL;
    pthread_rwlock_unlock(&catalog->view);
    if (outdated)
        shared_list_release(&outdated->list);
}

void catalog_adopt_state(struct catalog *catalog, struct adapter *adapter,
                         const struct adapter_state *state)
{
    pthread_rwlock_wrlock(&catalog->view);
    adapter->state = *state;
    adapter_assign_roles(catalog, adapter);
    catalog_end_write(catalog);
}

bool catalog_commit_state(struct catalog *catalog, struct adapter *adapter,
                          const struct adapter_state *state, struct error *err)
{
    database_begin_write(catalog->db);
    db_put_adapter(catalog->db, adapter->name, state);
    if (!database_finish(catalog->db, err))
        return false;
    catalog_adopt_state(catalog, adapter, state);
    return true;
}

void adapter_state_end_canary(struct adapter_state *state)
{
    state->canary = 0;
    state->canary_share = 0;
    state->canary_guarded = false;
    state->guard_came_last = false;
}

void adapter_state_promote(struct adapter_state *state, uint32_t number)
{
    if (state->live != number)
        state->previous = state->live;
    state->live = number;
    adapter_state_end_canary(state);
}

void catalog_insert(void *context, const struct adapter_state *state, const struct version_row *row)
{
    struct catalog *catalog = context;
    struct content_table *contents = &catalog->contents;
    bool other_base = !digest_equal(&row->base, &contents->base.fingerprint);
    bool servable = !other_base && digest_equal(&row->content.packing, &contents->packing);
    struct version version = {
        .number = row->number,
        .content = servable
                       ? content_table_get(contents, &row->content, row->name, row->number)
                       : content_table_stand_in(contents, &row->content, row->name, row->number),
        .other_base = other_base,
        .restricted = row->restricted,
        .source = xstrdup(row->source),
        .defaults_unread = !row->defaults,
        .added_ms = row->added_ms,
    };
    struct error err;
    if (row->defaults && !sampling_defaults_parse(row->defaults, &version.defaults, &err))
        log_warning("the sampling defaults of %s@%u: %s", row->name, row->number, err.message);

    pthread_rwlock_wrlock(&catalog->view);
    struct adapter *adapter = catalog_adapter(catalog, row->name);
    if (!adapter) {
        adapter = xcalloc(1, sizeof *adapter);
        adapter->name = xstrdup(row->name);
        table_put(&catalog->adapters, adapter->name, strlen(adapter->name), adapter);
    }
    adapter->state = *state;
    adapter->versions =
        array_reserve(adapter->versions, &adapter->capacity, adapter->count + 1, sizeof version);
    size_t at = adapter->count++;
    for (; at && adapter->versions[at - 1].number > row->number; at--)
        adapter->versions[at] = adapter->versions[at - 1];
    adapter->versions[at] = version;
    adapter_assign_new_role(catalog, adapter, &adapter->versions[at]);
    catalog_end_write(catalog);
}

void version_free(struct version *version)
{
    version_set_role(version, ROLE_NONE);
    content_release(version->content);
    free(version->source);
}

void adapter_free(struct adapter *adapter)
{
    for (size_t i = 0; i < adapter->count; i++)
        version_free(&adapter->versions[i]);
    free(adapter->versions);
    free(adapter->name);
    free(adapter);
}
