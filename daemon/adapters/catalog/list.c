/* list.c - copies of the names and their versions, for those who list or show them. */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/memory.h"
#include "hub/s3/s3.h"

static const struct version *live_or_newest(const struct adapter *adapter)
{
    const struct version *live = adapter_version(adapter, adapter->state.live);
    return live ? live : &adapter->versions[adapter->count - 1];
}

static struct adapter_row row_of(const struct adapter *adapter, const struct version *shown)
{
    const struct adapter_state *state = &adapter->state;
    return (struct adapter_row){
        .name = xstrdup(adapter->name),
        .live = state->live,
        .previous = state->previous,
        .canary = state->canary,
        .canary_share = state->canary_share,
        .canary_guarded = state->canary_guarded,
        .pinned = state->pinned,
        .disabled = state->disabled,
        .version_count = adapter->count,
        .number = shown->number,
        .content = content_hold(shown->content),
        .needs_rebase = !shown->content->pages,
        .restricted = shown->restricted,
        .source = xstrdup(shown->source),
        .added_ms = shown->added_ms,
    };
}

static int by_name(const void *left, const void *right)
{
    const struct adapter_row *a = left, *b = right;
    return strcmp(a->name, b->name);
}

/* Call it holding `view`. */
static struct adapter_list copy_rows(const struct catalog *catalog, const char *glob)
{
    struct adapter_list list = {xcalloc(catalog->adapters.count + 1, sizeof *list.rows), 0};
    size_t cursor = 0;
    for (const struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));)
        if (catalog_name_matches(glob, adapter->name))
            list.rows[list.count++] = row_of(adapter, live_or_newest(adapter));
    return list;
}

struct adapter_list catalog_list(struct catalog *catalog, const char *glob)
{
    pthread_rwlock_rdlock(&catalog->view);
    struct adapter_list list = copy_rows(catalog, glob);
    pthread_rwlock_unlock(&catalog->view);
    qsort(list.rows, list.count, sizeof *list.rows, by_name);
    return list;
}

const struct adapter_list *catalog_share_list(struct catalog *catalog)
{
    pthread_rwlock_rdlock(&catalog->view);
    pthread_mutex_lock(&catalog->sharing);
    struct shared_list *shared = catalog->shared;
    if (!shared) {
        shared = catalog->shared = xcalloc(1, sizeof *shared);
        shared->list = copy_rows(catalog, NULL);
        shared->holds = 1;
        qsort(shared->list.rows, shared->list.count, sizeof *shared->list.rows, by_name);
    }
    shared->holds++;
    pthread_mutex_unlock(&catalog->sharing);
    pthread_rwlock_unlock(&catalog->view);
    return &shared->list;
}

void shared_list_release(const struct adapter_list *list)
{
    struct shared_list *shared = (struct shared_list *)list;
    if (--shared->holds > 0)
        return;
    adapter_list_free(&shared->list);
    free(shared);
}

bool catalog_versions(struct catalog *catalog, const char *name, struct adapter_list *out,
                      struct error *err)
{
    *out = (struct adapter_list){0};
    pthread_rwlock_rdlock(&catalog->view);
    const struct adapter *adapter = catalog_adapter(catalog, name);
    if (adapter) {
        out->rows = xcalloc(adapter->count, sizeof *out->rows);
        for (; out->count < adapter->count; out->count++)
            out->rows[out->count] = row_of(adapter, &adapter->versions[out->count]);
    } else if (err) {
        catalog_fail_unknown(catalog, name, NULL, err);
    }
    pthread_rwlock_unlock(&catalog->view);
    return adapter != NULL;
}

const struct adapter_row *adapter_list_find(const struct adapter_list *versions, uint32_t number)
{
    for (size_t i = 0; i < versions->count; i++)
        if (versions->rows[i].number == number)
            return &versions->rows[i];
    return NULL;
}

bool catalog_has_content(struct catalog *catalog, const struct content *content)
{
    bool found = false;
    size_t cursor = 0;
    pthread_rwlock_rdlock(&catalog->view);
    for (const struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));)
        for (size_t i = 0; i < adapter->count; i++)
            found = found || adapter->versions[i].content == content;
    pthread_rwlock_unlock(&catalog->view);
    return found;
}

void adapter_list_free(struct adapter_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        content_release(list->rows[i].content);
        free(list->rows[i].name);
        free(list->rows[i].source);
    }
    free(list->rows);
    *list = (struct adapter_list){0};
}

size_t catalog_count_needing_rebase(struct catalog *catalog)
{
    size_t cursor = 0, count = 0;
    pthread_rwlock_rdlock(&catalog->view);
    for (const struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));) {
        const struct version *live = adapter_version(adapter, adapter->state.live);
        count += live && !live->content->pages && !adapter->state.disabled;
    }
    pthread_rwlock_unlock(&catalog->view);
    return count;
}

bool catalog_is_listed(struct catalog *catalog, const char *name)
{
    pthread_rwlock_rdlock(&catalog->view);
    const struct adapter *adapter = catalog_adapter(catalog, name);
    bool listed = adapter && !adapter->versions[adapter->count - 1].restricted;
    pthread_rwlock_unlock(&catalog->view);
    return listed;
}

static bool spells_repository(const char *name, const char *source)
{
    int caseless_parts = s3_is_source(source) ? 0 : 2;
    if (s3_is_source(source)) {
        source += strlen(S3_SCHEME);
        name += s3_is_source(name) ? strlen(S3_SCHEME) : 0;
    }
    for (int part = 0; *name || *source; part++) {
        size_t length = strcspn(name, "/");
        if (length != strcspn(source, "/") ||
            (part < caseless_parts ? strncasecmp : strncmp)(name, source, length) != 0)
            return false;
        name += length + strspn(name + length, "/");
        source += length + strspn(source + length, "/");
    }
    return true;
}

char *catalog_name_of_repository(struct catalog *catalog, const char *source)
{
    const struct adapter *found = NULL;
    size_t cursor = 0;
    pthread_rwlock_rdlock(&catalog->view);
    for (const struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));)
        if (spells_repository(adapter->name, source) && (!found || adapter->state.disabled))
            found = adapter;
    char *name = found ? xstrdup(found->name) : NULL;
    pthread_rwlock_unlock(&catalog->view);
    return name;
}

size_t catalog_count(struct catalog *catalog)
{
    pthread_rwlock_rdlock(&catalog->view);
    size_t count = catalog->adapters.count;
    pthread_rwlock_unlock(&catalog->view);
    return count;
}
