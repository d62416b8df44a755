/* open.c - loads the catalog into memory. */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "adapters/pack/binding.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"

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
        !measure_for_new_packing(catalog, err) || !catalog_load_retention(catalog, err) ||
        !load_catalog(catalog, err)) {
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
    json_decref(catalog->retention);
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
