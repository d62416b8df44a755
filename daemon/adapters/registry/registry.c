/* registry.c - loads the catalog into memory. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/pack/content.h"
#include "adapters/registry/state.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"

void registry_end_write(struct registry *registry)
{
    struct shared_list *outdated = registry->shared; /* `view` keeps all its users out */
    registry->shared = NULL;
    pthread_rwlock_unlock(&registry->view);
    if (outdated)
        shared_list_release(&outdated->list);
}

struct adapter *registry_adapter(struct registry *registry, const char *name)
{
    return table_get(&registry->adapters, name, strlen(name));
}

struct edition *adapter_edition(const struct adapter *adapter, uint32_t number)
{
    for (size_t i = adapter->count; i-- > 0;)
        if (adapter->editions[i].number == number)
            return &adapter->editions[i];
    return NULL;
}

void registry_insert(void *context, const struct adapter_state *state,
                     const struct version_row *row)
{
    struct registry *registry = context;
    struct library *library = &registry->library;
    bool other_base = !digest_equal(&row->base, &library->base.fingerprint);
    bool servable = !other_base && digest_equal(&row->content.packing, &library->packing);
    struct edition edition = {
        .number = row->number,
        .version = servable ? library_version(library, &row->content, row->name, row->number)
                            : library_stand_in(library, &row->content, row->name, row->number),
        .other_base = other_base,
        .restricted = row->restricted,
        .source = xstrdup(row->source),
        .defaults_unread = !row->defaults,
        .added_ms = row->added_ms,
    };
    struct error err;
    if (row->defaults && !sampling_defaults_parse(row->defaults, &edition.defaults, &err))
        log_warning("the sampling defaults of %s@%u: %s", row->name, row->number, err.message);

    pthread_rwlock_wrlock(&registry->view);
    struct adapter *adapter = registry_adapter(registry, row->name);
    if (!adapter) {
        adapter = xcalloc(1, sizeof *adapter);
        adapter->name = xstrdup(row->name);
        table_put(&registry->adapters, adapter->name, strlen(adapter->name), adapter);
    }
    adapter->state = *state;
    adapter->editions =
        array_reserve(adapter->editions, &adapter->capacity, adapter->count + 1, sizeof edition);
    size_t at = adapter->count++;
    for (; at && adapter->editions[at - 1].number > row->number; at--)
        adapter->editions[at] = adapter->editions[at - 1];
    adapter->editions[at] = edition;
    adapter_assign_new_role(registry, adapter, &adapter->editions[at]);
    registry_end_write(registry);
}

void edition_free(struct edition *edition)
{
    edition_set_role(edition, ROLE_NONE);
    version_release(edition->version);
    free(edition->source);
}

void adapter_free(struct adapter *adapter)
{
    for (size_t i = 0; i < adapter->count; i++)
        edition_free(&adapter->editions[i]);
    free(adapter->editions);
    free(adapter->name);
    free(adapter);
}

/* ---- Opening */

struct measuring {
    struct library *library;
    struct digest_list contents;
    struct content_row *rows; /* with no pages where it failed */
};

static void measure(void *context, size_t index)
{
    struct measuring *measuring = context;
    const struct digest *digest = &measuring->contents.items[index];
    struct content content;
    struct error err;
    if (content_open_stored(measuring->library, digest, VERIFY_NOTHING, &content, &err))
        measuring->rows[index] = content.row;
    else
        log_warning("sha256:%.12s will not be served: %s", digest_text(digest).text, err.message);
    content_close(&content);
}

/* The first start with another precision, page size or byte of the base reads each adapter's
 * header, because a version's pages must be known before it is loaded. Any other start finds
 * nothing to do. */
static bool measure_for_new_packing(struct registry *registry, struct error *err)
{
    struct library *library = &registry->library;
    struct measuring measuring = {.library = library};
    database_begin_read(registry->db);
    db_unmeasured_contents(registry->db, &library->base.fingerprint, &library->packing,
                           &measuring.contents);
    bool ok = database_finish(registry->db, err);

    size_t count = measuring.contents.count;
    if (ok && count) {
        log_info("measuring %zu adapter versions for this base, precision and page size", count);
        measuring.rows = xcalloc(count, sizeof *measuring.rows);
        jobs_for_each(jobs_core_count(), count, measure, &measuring);
        database_begin_write(registry->db);
        for (size_t i = 0; i < count; i++)
            if (measuring.rows[i].pages)
                db_update_content(registry->db, &measuring.rows[i]);
        ok = database_finish(registry->db, err);
    }
    free(measuring.rows);
    free(measuring.contents.items);
    return ok;
}

static bool check_base_name(struct registry *registry, const char *name, struct error *err)
{
    const struct adapter *taken = table_get(&registry->adapters, name, strcspn(name, "@"));
    return !taken ||
           fail(err, ERR_CONFLICT,
                "the base model can't be named '%s', because it would answer in place of the "
                "catalog's adapter '%s'; give --served-model-name another name, and use `loractl "
                "rm` first if the base is to have this one",
                name, taken->name);
}

static bool check_base_names(struct registry *registry, struct error *err)
{
    const struct base_model *base = &registry->library.base;
    bool ok = check_base_name(registry, base->served_name, err);
    for (char *const *other = base->other_names; ok && other && *other; other++)
        ok = check_base_name(registry, *other, err);
    return ok;
}

static bool load_catalog(struct registry *registry, struct error *err)
{
    const struct base_model *base = &registry->library.base;
    database_begin_write(registry->db);
    db_put_base(registry->db, &base->fingerprint, base->source, base->commit);
    db_each_version(registry->db, registry_insert, registry);
    if (!database_finish(registry->db, err) || !check_base_names(registry, err))
        return false;

    size_t cursor = 0, foreign = 0;
    bool pruned = false;
    pthread_mutex_lock(&registry->changing);
    for (struct adapter *adapter; (adapter = table_next(&registry->adapters, &cursor));) {
        pruned |= registry_prune(registry, adapter, 0);
        const struct edition *live = adapter_edition(adapter, adapter->state.live);
        foreign += live && live->other_base;
    }
    if (pruned)
        registry_collect(registry);
    pthread_mutex_unlock(&registry->changing);
    if (foreign)
        log_warning("%zu of the catalog's adapters were checked against another base model, and "
                    "are not served until `loractl rebase '*'`",
                    foreign);
    return true;
}

bool registry_open(struct store *store, const struct base_model *base,
                   struct registry_limits limits, struct history *history, struct registry **out,
                   struct error *err)
{
    struct registry *registry = xcalloc(1, sizeof *registry);
    registry->db = store_database(store);
    registry->history = history;
    registry->limits = limits;
    pthread_mutex_init(&registry->keeping_files, NULL);
    pthread_mutex_init(&registry->changing, NULL);
    pthread_mutex_init(&registry->sharing, NULL);
    pthread_rwlock_init(&registry->view, NULL);
    if (!library_open(&registry->library, store, base, err) ||
        !measure_for_new_packing(registry, err) || !load_catalog(registry, err)) {
        registry_close(registry);
        return false;
    }
    *out = registry;
    return true;
}

void registry_close(struct registry *registry)
{
    if (!registry)
        return;
    size_t cursor = 0;
    for (struct adapter *adapter; (adapter = table_next(&registry->adapters, &cursor));)
        adapter_free(adapter);
    table_free(&registry->adapters);
    if (registry->shared)
        shared_list_release(&registry->shared->list);
    library_close(&registry->library);
    pthread_mutex_destroy(&registry->keeping_files);
    pthread_mutex_destroy(&registry->changing);
    pthread_mutex_destroy(&registry->sharing);
    pthread_rwlock_destroy(&registry->view);
    free(registry);
}

struct registry_limits registry_limits(const struct registry *registry)
{
    return registry->limits;
}

/* ---- Names */

const char *base_model_match(const struct base_model *base, const char *name)
{
    for (char *const *other = base->other_names; name && other && *other; other++)
        if (strcmp(name, *other) == 0)
            return name;
    return name && strcmp(name, base->served_name) == 0 ? name : NULL;
}

bool registry_check_name(const struct registry *registry, const char *name, struct error *err)
{
    return name_check(name, base_model_match(&registry->library.base, name), err);
}

static bool is_match(const char *glob, const char *name)
{
    return strcmp(glob, name) == 0 || fnmatch(glob, name, 0) == 0;
}

bool registry_name_matches(const char *glob, const char *name)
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
