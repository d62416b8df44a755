/* publish.c - the last step of an import: files into the store, then one commit. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "adapters/catalog/state.h"
#include "adapters/import/state.h"
#include "adapters/pack/copy.h"
#include "base/files/file.h"
#include "base/os/clock.h"
#include "base/size.h"

/* The packed copy names its content, so it is written again in the rare case that this changes. */
static bool settle_digest(struct import *import, struct error *err)
{
    struct digest chosen;
    if (!import_choose_digest(import, &chosen, err))
        return false;
    if (digest_equal(&chosen, &import->binding.row.digest))
        return true;
    import->binding.row.digest = chosen;
    if (!import->packed)
        return true;
    unlink(import->packed);
    return copy_write(&import->catalog->contents, &import->binding, import->packed, err);
}

static bool choose_number(const struct import *import, uint32_t *number, struct error *err)
{
    struct database *db = import->catalog->db;
    const char *name = import->request->name;
    database_begin_read(db);
    *number = import->request->number ? import->request->number : db_last_number(db, name) + 1;
    bool taken = db_number_stood_for_other(db, name, *number, &import->binding.row.digest,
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
    struct store *store = import->catalog->contents.store;
    uint64_t size_bytes =
        bytes_if_absent(store, STORE_PACKED, &import->binding.row.digest, import->packed_bytes);
    for (size_t i = 0; i < import->files.count; i++) {
        const struct file_row *file = &import->files.items[i];
        size_bytes += bytes_if_absent(store, STORE_BLOBS, &file->blob, file->size_bytes);
    }
    return size_bytes;
}

static bool make_room(const struct import *import, struct error *err)
{
    struct catalog *catalog = import->catalog;
    if (!catalog_has_room(catalog, added_bytes(import)))
        catalog_collect(catalog);
    uint64_t size_bytes = added_bytes(import);
    if (!catalog_has_room(catalog, size_bytes))
        return fail(err, ERR_DISK_FULL,
                    "the store holds %s and this needs %s more, but --store-size is %s; remove "
                    "versions or raise it",
                    size_text(catalog->store_bytes).text, size_text(size_bytes).text,
                    size_text(catalog->limits.store_bytes).text);
    if (!catalog_check_disk(catalog, size_bytes, 0, import->request->on_demand, err))
        return false;
    catalog->store_bytes += size_bytes;
    return true;
}

/* Content that is stored already keeps the files it has, however this source spells them. */
static bool install_files(const struct import *import, bool *was_stored, struct error *err)
{
    struct database *db = import->catalog->db;
    struct store *store = import->catalog->contents.store;
    const struct digest *digest = &import->binding.row.digest;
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
    struct content_table *contents = &import->catalog->contents;
    const struct digest *digest = &import->binding.row.digest;
    struct error ignored;
    char *view = blobs_view(contents->store, digest, VERIFY_ALL, NULL, &ignored);
    bool intact = view && copy_verify(contents, digest, &ignored);
    store_discard(view);
    return !intact;
}

/* ---- Versions */

/* Inside the transaction that acts on it, so that a crash can't part the two. */
static void record_module(const struct import *import)
{
    struct module_row module = import_module_row(import);
    if (import->request->intent == IMPORT_MODULE)
        db_put_module(import->catalog->db, &module);
}

static bool add_version(const struct import *import, const struct adapter *adapter,
                        struct import_result *result, struct error *err)
{
    struct catalog *catalog = import->catalog;
    const struct import_request *request = import->request;
    struct version_row row = {
        .name = request->name,
        .content = import->binding.row,
        .base = catalog->contents.base.fingerprint,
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

    struct adapter_state before = adapter ? adapter->state : (struct adapter_state){0};
    struct adapter_state state = before;
    if (!request->no_promote)
        adapter_state_promote(&state, row.number);
    database_begin_write(catalog->db);
    if (was_stored)
        db_update_content(catalog->db, &row.content);
    else
        db_add_content(catalog->db, &row.content, import->binding.details, &import->files);
    db_put_adapter(catalog->db, row.name, &state);
    db_add_version(catalog->db, &row, import->binding.warnings);
    record_module(import);
    if (!database_finish(catalog->db, err))
        return false;

    store_note_import(catalog->contents.store, row.name, &row.content.digest);
    catalog_insert(catalog, &state, &row);
    history_name_event(catalog->history, EVENT_IMPORT, row.name, "Added %s@%u from %s%s", row.name,
                       row.number, row.source, request->no_promote ? ", not live" : "");
    result->ended_canary = catalog_note_ended_canary(catalog, row.name, &before, &state);
    if (catalog_prune(catalog, catalog_adapter(catalog, row.name), row.number))
        catalog_collect(catalog);
    result->number = row.number;
    result->added = true;
    result->live = !request->no_promote;
    return true;
}

static void describe(const struct import *import, const struct adapter *adapter,
                     const struct verdict *verdict, struct import_result *result)
{
    const struct version *known = verdict->version;
    result->number = known ? known->number : verdict->removed_number;
    result->removed = !known;
    result->live =
        known && (adapter->state.live == known->number || verdict->kind == VERDICT_PROMOTE);
    struct error problem;
    if (known && !version_check_servable(import->catalog, adapter, known, &problem))
        json_array_append_new(import->binding.warnings, json_text(problem.message));
    else if (known && !result->live && !import->request->no_promote)
        json_array_append_new(
            import->binding.warnings,
            json_sprintf("this is version %u, which is not live; `loractl promote "
                         "%s@%u` would make it so",
                         known->number, adapter->name, known->number));
}

/* A repetition adds no version, but its files replace any that were damaged. */
static bool repeat(const struct import *import, struct adapter *adapter,
                   const struct verdict *verdict, struct import_result *result, struct error *err)
{
    struct catalog *catalog = import->catalog;
    struct version *known = adapter_version(adapter, result->number);
    bool was_stored = false, was_damaged = known && !result->live && is_damaged(import);
    if (known && !import->in_memory && !install_files(import, &was_stored, err))
        return false;
    result->repaired = was_damaged && !is_damaged(import);

    struct adapter_state before = adapter->state, state = before;
    bool promotes = verdict->kind == VERDICT_PROMOTE && state.live != result->number;
    bool restricts = known && import->request->restricted && !known->restricted;
    if (!promotes && !restricts && import->request->intent != IMPORT_MODULE)
        return true;
    database_begin_write(catalog->db);
    if (promotes) {
        adapter_state_promote(&state, result->number);
        db_put_adapter(catalog->db, adapter->name, &state);
    }
    if (restricts)
        db_restrict_version(catalog->db, adapter->name, known->number);
    record_module(import);
    if (!database_finish(catalog->db, err))
        return false;

    pthread_rwlock_wrlock(&catalog->view);
    adapter->state = state;
    if (restricts)
        known->restricted = true;
    adapter_assign_roles(catalog, adapter);
    catalog_end_write(catalog);
    if (restricts)
        history_name_event(catalog->history, EVENT_CHANGE, adapter->name, "Restricted %s@%u",
                           adapter->name, result->number);
    if (promotes)
        history_name_event(catalog->history, EVENT_PROMOTE, adapter->name,
                           "Promoted %s@%u, which --lora-modules now gives", adapter->name,
                           result->number);
    result->ended_canary = catalog_note_ended_canary(catalog, adapter->name, &before, &state);
    return true;
}

static bool publish(struct import *import, struct import_result *result, struct error *err)
{
    const struct import_request *request = import->request;
    struct adapter *adapter =
        request->name ? catalog_adapter(import->catalog, request->name) : NULL;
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
static bool offer_version(struct import *import, struct content **offered, struct error *err)
{
    struct catalog *catalog = import->catalog;
    const struct import_request *request = import->request;
    const struct adapter *adapter = catalog_adapter(catalog, request->name);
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
    char *packed = store_path(catalog->contents.store, STORE_PACKED, &import->binding.row.digest);
    bool ok =
        link(import->packed, packed) == 0 || errno == EEXIST || fail_errno(err, "store %s", packed);
    free(packed);
    if (ok)
        *offered =
            content_table_get(&catalog->contents, &import->binding.row, request->name, number);
    return ok;
}

bool import_publish(struct import *import, struct import_result *result, struct error *err)
{
    const struct import_request *request = import->request;
    pthread_mutex_t *changing = &import->catalog->changing;
    if (request->before_publish && !request->before_publish(request->progress_context, err))
        return false;

    struct content *offered = NULL;
    pthread_mutex_lock(changing);
    bool ok = !request->before_live || request->dry_run || request->no_promote ||
              offer_version(import, &offered, err);
    if (offered) {
        internals_of(offered)->selections++; /* so that it is not the first to be evicted */
        pthread_mutex_unlock(changing);
        ok = request->before_live(request->progress_context, offered, err);
        pthread_mutex_lock(changing);
    }
    ok = ok && publish(import, result, err);
    pthread_mutex_unlock(changing);
    if (offered)
        internals_of(offered)->selections--;
    content_release(offered);
    return ok;
}
