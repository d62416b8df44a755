/* open.c - loads the catalog into memory. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "adapters/pack/binding.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"

void catalog_end_write(struct catalog *catalog)
{
    struct shared_list *outdated = catalog->shared; /* `view` keeps all its users out */
    catalog->shared = NULL;
    pthread_rwlock_unlock(&catalog->view);
    if (outdated)
        shared_list_release(&outdated->list);
}

struct adapter *catalog_adapter(struct catalog *catalog, const char *name)
{
    return table_get(&catalog->adapters, name, strlen(name));
}

struct version *adapter_version(const struct adapter *adapter, uint32_t number)
{
    for (size_t i = adapter->count; i-- > 0;)
        if (adapter->versions[i].number == number)
            return &adapter->versions[i];
    return NULL;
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

/* ---- Opening */

struct measuring {
    struct content_table *contents;
    struct digest_list digests;
    struct content_row *rows; /* with no pages where it failed */
};

static void measure(void *context, size_t index)
{
    struct measuring *measuring = context;
    const struct digest *digest = &measuring->digests.items[index];
    struct binding binding;
    struct error err;
    if (binding_open_stored(measuring->contents, digest, VERIFY_NOTHING, &binding, &err))
        measuring->rows[index] = binding.row;
    else
        log_warning("sha256:%.12s will not be served: %s", digest_text(digest).text, err.message);
    binding_close(&binding);
}

/* The first start with another precision, page size or byte of the base reads each adapter's
 * header, because a version's pages must be known before it is loaded. Any other start finds
 * nothing to do. */
static bool measure_for_new_packing(struct catalog *catalog, struct error *err)
{
    struct content_table *contents = &catalog->contents;
    struct measuring measuring = {.contents = contents};
    database_begin_read(catalog->db);
    db_unmeasured_contents(catalog->db, &contents->base.fingerprint, &contents->packing,
                           &measuring.digests);
    bool ok = database_finish(catalog->db, err);

    size_t count = measuring.digests.count;
    if (ok && count) {
        log_info("measuring %zu adapter versions for this base, precision and page size", count);
        measuring.rows = xcalloc(count, sizeof *measuring.rows);
        jobs_for_each(jobs_core_count(), count, measure, &measuring);
        database_begin_write(catalog->db);
        for (size_t i = 0; i < count; i++)
            if (measuring.rows[i].pages)
                db_update_content(catalog->db, &measuring.rows[i]);
        ok = database_finish(catalog->db, err);
    }
    free(measuring.rows);
    free(measuring.digests.items);
    return ok;
}

static bool check_base_name(struct catalog *catalog, const char *name, struct error *err)
{
    const struct adapter *taken = table_get(&catalog->adapters, name, strcspn(name, "@"));
    return !taken ||
           fail(err, ERR_CONFLICT,
                "the base model can't be named '%s', because it would answer in place of the "
                "catalog's adapter '%s'; give --served-model-name another name, and use `loractl "
                "rm` first if the base is to have this one",
                name, taken->name);
}

static bool check_base_names(struct catalog *catalog, struct error *err)
{
    const struct base_model *base = &catalog->contents.base;
    bool ok = check_base_name(catalog, base->served_name, err);
    for (char *const *other = base->other_names; ok && other && *other; other++)
        ok = check_base_name(catalog, *other, err);
    return ok;
}

static bool load_catalog(struct catalog *catalog, struct error *err)
{
    const struct base_model *base = &catalog->contents.base;
    database_begin_write(catalog->db);
    db_put_base(catalog->db, &base->fingerprint, base->source, base->commit);
    db_each_version(catalog->db, catalog_insert, catalog);
    if (!database_finish(catalog->db, err) || !check_base_names(catalog, err))
        return false;

    size_t cursor = 0, foreign = 0;
    bool pruned = false;
    pthread_mutex_lock(&catalog->changing);
    for (struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));) {
        pruned |= catalog_prune(catalog, adapter, 0);
        const struct version *live = adapter_version(adapter, adapter->state.live);
        foreign += live && live->other_base;
    }
    if (pruned)
        catalog_collect(catalog);
    pthread_mutex_unlock(&catalog->changing);
    if (foreign)
        log_warning("%zu of the catalog's adapters were checked against another base model, and "
                    "are not served until `loractl rebase '*'`",
                    foreign);
    return true;
}

bool catalog_open(struct store *store, const struct base_model *base, struct catalog_limits limits,
                  struct history *history, struct catalog **out, struct error *err)
{
    struct catalog *catalog = xcalloc(1, sizeof *catalog);
    catalog->db = store_database(store);
    catalog->history = history;
    catalog->limits = limits;
    pthread_mutex_init(&catalog->keeping_files, NULL);
    pthread_mutex_init(&catalog->changing, NULL);
    pthread_mutex_init(&catalog->sharing, NULL);
    pthread_rwlock_init(&catalog->view, NULL);
    if (!content_table_open(&catalog->contents, store, base, err) ||
        !measure_for_new_packing(catalog, err) || !load_catalog(catalog, err)) {
        catalog_close(catalog);
        return false;
    }
    *out = catalog;
    return true;
}

void catalog_close(struct catalog *catalog)
{
    if (!catalog)
        return;
    size_t cursor = 0;
    for (struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));)
        adapter_free(adapter);
    table_free(&catalog->adapters);
    if (catalog->shared)
        shared_list_release(&catalog->shared->list);
    content_table_close(&catalog->contents);
    pthread_mutex_destroy(&catalog->keeping_files);
    pthread_mutex_destroy(&catalog->changing);
    pthread_mutex_destroy(&catalog->sharing);
    pthread_rwlock_destroy(&catalog->view);
    free(catalog);
}

struct catalog_limits catalog_limits(const struct catalog *catalog)
{
    return catalog->limits;
}

/* ---- Names */

const char *base_model_match(const struct base_model *base, const char *name)
{
    for (char *const *other = base->other_names; name && other && *other; other++)
        if (strcmp(name, *other) == 0)
            return name;
    return name && strcmp(name, base->served_name) == 0 ? name : NULL;
}

bool catalog_check_name(const struct catalog *catalog, const char *name, struct error *err)
{
    return name_check(name, base_model_match(&catalog->contents.base, name), err);
}

static bool is_match(const char *glob, const char *name)
{
    return strcmp(glob, name) == 0 || fnmatch(glob, name, 0) == 0;
}

bool catalog_name_matches(const char *glob, const char *name)
{
    if (!glob)
        return true;
    for (const char *end; (end = strchr(glob, '\n')); glob = end + 1) {
        char *first = xmemdup(glob, (size_t)(end - glob));
        bool matches = is_match(first, name);
        free(first);
        if (matches)
            return true;
    }
    return is_match(glob, name);
}
