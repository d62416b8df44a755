/* publish.c - the last step of an import: files into the store, then one commit. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "adapters/import/state.h"
#include "adapters/pack/copy.h"
#include "adapters/registry/state.h"
#include "base/files/file.h"
#include "base/os/clock.h"
#include "base/size.h"

/* The packed copy names its content, so it is written again in the rare case that this changes. */
static bool settle_digest(struct import *import, struct error *err)
{
    struct digest chosen;
    if (!import_choose_digest(import, &chosen, err))
        return false;
    if (digest_equal(&chosen, &import->content.row.digest))
        return true;
    import->content.row.digest = chosen;
    if (!import->packed)
        return true;
    unlink(import->packed);
    return copy_write(&import->registry->library, &import->content, import->packed, err);
}

static bool choose_number(const struct import *import, uint32_t *number, struct error *err)
{
    struct database *db = import->registry->db;
    const char *name = import->request->name;
    database_begin_read(db);
    *number = import->request->number ? import->request->number : db_last_number(db, name) + 1;
    bool taken = db_number_stood_for_other(db, name, *number, &import->content.row.digest,
                                           import->defaults.text);
    if (!database_finish(db, err))
        return false;
    if (taken)
        return fail(err, ERR_CONFLICT,
                    "%s@%u has stood for other content, and a number is never reused", name,
                    *number);
    return *number <= MAX_VERSION_NUMBER ||
           fail(err, ERR_INVALID, "a version number is at most %d", MAX_VERSION_NUMBER);
}

/* ---- Files */

static uint64_t bytes_if_absent(struct store *store, const char *area, const struct digest *digest,
                                uint64_t size_bytes)
{
    char *path = store_path(store, area, digest);
    bool present = path_is_file(path);
    free(path);
    return present ? 0 : size_bytes;
}

static uint64_t added_bytes(const struct import *import)
{
    struct store *store = import->registry->library.store;
    uint64_t size_bytes =
        bytes_if_absent(store, STORE_PACKED, &import->content.row.digest, import->packed_bytes);
    for (size_t i = 0; i < import->files.count; i++) {
        const struct file_row *file = &import->files.items[i];
        size_bytes += bytes_if_absent(store, STORE_BLOBS, &file->blob, file->size_bytes);
    }
    return size_bytes;
}

static bool make_room(const struct import *import, struct error *err)
{
    struct registry *registry = import->registry;
    if (!registry_has_room(registry, added_bytes(import)))
        registry_collect(registry);
    uint64_t size_bytes = added_bytes(import);
    if (!registry_has_room(registry, size_bytes))
        return fail(err, ERR_DISK_FULL,
                    "the store holds %s and this needs %s more, but --store-size is %s; remove "
                    "versions or raise it",
                    size_text(registry->store_bytes).text, size_text(size_bytes).text,
                    size_text(registry->limits.store_bytes).text);
    if (!registry_check_disk(registry, size_bytes, 0, import->request->on_demand, err))
        return false;
    registry->store_bytes += size_bytes;
    return true;
}

/* Content that is stored already keeps the files it has, however this source spells them. */
static bool install_files(const struct import *import, bool *was_stored, struct error *err)
{
    struct database *db = import->registry->db;
    struct store *store = import->registry->library.store;
    const struct digest *digest = &import->content.row.digest;
    struct file_list stored = {0};
    database_begin_read(db);
    json_decref(db_content(db, digest, &stored));
    *was_stored = stored.count;

    char *packed = store_path(store, STORE_PACKED, digest);
    bool ok = database_finish(db, err) &&
              blobs_install(store, import->staged, &import->files,
                            *was_stored ? &stored : &import->files, err) &&
              (rename(import->packed, packed) == 0 || fail_errno(err, "store %s", packed));
    free(packed);
    free(stored.items);
    return ok;
}

static bool is_damaged(const struct import *import)
{
    struct library *library = &import->registry->library;
    const struct digest *digest = &import->content.row.digest;
    struct error ignored;
    char *view = blobs_view(library->store, digest, VERIFY_ALL, NULL, &ignored);
    bool intact = view && copy_verify(library, digest, &ignored);
    store_discard(view);
    return !intact;
}

/* ---- Versions */

/* Inside the transaction that acts on it, so that a crash can't part the two. */
static void record_module(const struct import *import)
{
    struct module_row module = import_module_row(import);
    if (import->request->intent == IMPORT_MODULE)
        db_put_module(import->registry->db, &module);
}

static bool add_version(const struct import *import, const struct adapter *adapter,
                        struct import_result *result, struct error *err)
{
    struct registry *registry = import->registry;
    const struct import_request *request = import->request;
    struct version_row row = {
        .name = request->name,
        .content = import->content.row,
        .base = registry->library.base.fingerprint,
        .source = import->source,
        .commit = *import->commit ? import->commit : NULL,
        .restricted = request->restricted || (*import->commit && request->token && *request->token),
        .defaults = import->defaults.text,
        .added_ms = clock_wall_ms(),
    };
    bool was_stored = false;
    if (!choose_number(import, &row.number, err) || !make_room(import, err) ||
        !install_files(import, &was_stored, err))
        return false;

    struct adapter_state state = adapter ? adapter->state : (struct adapter_state){0};
    if (!request->no_promote)
        adapter_state_promote(&state, row.number);
    database_begin_write(registry->db);
    if (was_stored)
        db_update_content(registry->db, &row.content);
    else
        db_add_content(registry->db, &row.content, import->content.details, &import->files);
    db_put_adapter(registry->db, row.name, &state);
    db_add_version(registry->db, &row, import->content.warnings);
    record_module(import);
    if (!database_finish(registry->db, err))
        return false;

    registry_insert(registry, &state, &row);
    history_name_event(registry->history, EVENT_IMPORT, row.name, "Added %s@%u from %s%s", row.name,
                       row.number, row.source, request->no_promote ? ", not live" : "");
    if (registry_prune(registry, registry_adapter(registry, row.name), row.number))
        registry_collect(registry);
    result->number = row.number;
    result->added = true;
    result->live = !request->no_promote;
    return true;
}

static void describe(const struct import *import, const struct adapter *adapter,
                     const struct verdict *verdict, struct import_result *result)
{
    const struct edition *known = verdict->edition;
    result->number = known ? known->number : verdict->removed_number;
    result->removed = !known;
    result->live =
        known && (adapter->state.live == known->number || verdict->kind == VERDICT_PROMOTE);
    struct error problem;
    if (known && !edition_check_servable(import->registry, adapter, known, &problem))
        json_array_append_new(import->content.warnings, json_text(problem.message));
    else if (known && !result->live && !import->request->no_promote)
        json_array_append_new(
            import->content.warnings,
            json_sprintf("this is version %u, which is not live; `loractl promote "
                         "%s@%u` would make it so",
                         known->number, adapter->name, known->number));
}

/* A repetition adds no version, but its files replace any that were damaged. */
static bool repeat(const struct import *import, struct adapter *adapter,
                   const struct verdict *verdict, struct import_result *result, struct error *err)
{
    struct registry *registry = import->registry;
    struct edition *known = adapter_edition(adapter, result->number);
    bool was_stored = false, was_damaged = known && !result->live && is_damaged(import);
    if (known && !import->in_memory && !install_files(import, &was_stored, err))
        return false;
    result->repaired = was_damaged && !is_damaged(import);

    struct adapter_state state = adapter->state;
    bool promotes = verdict->kind == VERDICT_PROMOTE && state.live != result->number;
    bool restricts = known && import->request->restricted && !known->restricted;
    if (!promotes && !restricts && import->request->intent != IMPORT_MODULE)
        return true;
    database_begin_write(registry->db);
    if (promotes) {
        adapter_state_promote(&state, result->number);
        db_put_adapter(registry->db, adapter->name, &state);
    }
    if (restricts)
        db_restrict_version(registry->db, adapter->name, known->number);
    record_module(import);
    if (!database_finish(registry->db, err))
        return false;

    pthread_rwlock_wrlock(&registry->view);
    adapter->state = state;
    if (restricts)
        known->restricted = true;
    adapter_assign_roles(registry, adapter);
    registry_end_write(registry);
    if (promotes)
        history_name_event(registry->history, EVENT_PROMOTE, adapter->name,
                           "Promoted %s@%u, which --lora-modules now gives", adapter->name,
                           result->number);
    return true;
}

static bool publish(struct import *import, struct import_result *result, struct error *err)
{
    const struct import_request *request = import->request;
    struct adapter *adapter =
        request->name ? registry_adapter(import->registry, request->name) : NULL;
    struct verdict verdict;
    if (!settle_digest(import, err) || !import_judge(import, adapter, &verdict, err))
        return false;
    bool is_new = !adapter || verdict.kind == VERDICT_NEW;
    if (!is_new)
        describe(import, adapter, &verdict, result);
    if (request->dry_run)
        return true;
    if (request->expected_live &&
        !adapter_check_expected(adapter, request->name, *request->expected_live, err))
        return false;
    if (is_new && import->in_memory)
        return fail(err, ERR_DISK_FULL, "there is no room to store it");
    return is_new ? add_version(import, adapter, result, err)
                  : repeat(import, adapter, &verdict, result, err);
}

/* Sets *offered to the version about to go live, held, if there is one. A load needs only the
 * packed copy, so that goes into the store ahead of the rest; if the import then fails, gc finds
 * it. */
static bool offer_version(struct import *import, struct version **offered, struct error *err)
{
    struct registry *registry = import->registry;
    const struct import_request *request = import->request;
    const struct adapter *adapter = registry_adapter(registry, request->name);
    uint32_t number = 0;
    struct verdict verdict;
    if (!adapter)
        return true;
    if (!settle_digest(import, err) || !import_judge(import, adapter, &verdict, err))
        return false;
    if (verdict.kind != VERDICT_NEW)
        return true;
    if (!choose_number(import, &number, err) || !make_room(import, err))
        return false;
    char *packed = store_path(registry->library.store, STORE_PACKED, &import->content.row.digest);
    bool ok =
        link(import->packed, packed) == 0 || errno == EEXIST || fail_errno(err, "store %s", packed);
    free(packed);
    if (ok)
        *offered = library_version(&registry->library, &import->content.row, request->name, number);
    return ok;
}

bool import_publish(struct import *import, struct import_result *result, struct error *err)
{
    const struct import_request *request = import->request;
    pthread_mutex_t *changing = &import->registry->changing;
    if (request->before_publish && !request->before_publish(request->progress_context, err))
        return false;

    struct version *offered = NULL;
    pthread_mutex_lock(changing);
    bool ok = !request->before_live || request->dry_run || request->no_promote ||
              offer_version(import, &offered, err);
    if (offered) {
        shelved_of(offered)->selections++; /* so that it is not the first to be evicted */
        pthread_mutex_unlock(changing);
        ok = request->before_live(request->progress_context, offered, err);
        pthread_mutex_lock(changing);
    }
    ok = ok && publish(import, result, err);
    pthread_mutex_unlock(changing);
    if (offered)
        shelved_of(offered)->selections--;
    version_release(offered);
    return ok;
}
