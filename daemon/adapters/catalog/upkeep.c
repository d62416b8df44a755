#include "adapters/catalog/upkeep.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "adapters/catalog/state.h"
#include "adapters/pack/copy.h"
#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"

struct file_count {
    uint64_t files;
    uint64_t size_bytes;
};

static uint64_t file_size(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : 0;
}

static void remove_file(struct store *store, const char *area, const struct digest *digest,
                        struct file_count *removed)
{
    char *path = store_path(store, area, digest);
    uint64_t size_bytes = file_size(path);
    if (unlink(path) == 0) {
        removed->files++;
        removed->size_bytes += size_bytes;
    }
    free(path);
}

/* ---- Collecting. An import adds files only while it holds `changing`, as all of these do. */

/* Rows go before files, so a crash between them leaves only files that the next gc finds. */
static bool drop_unnamed(struct catalog *catalog, struct file_count *removed, struct error *err)
{
    struct digest_list contents = {0}, blobs = {0};
    size_t dropped = 0;
    database_begin_write(catalog->db);
    db_unnamed_contents(catalog->db, &contents);
    for (size_t i = 0; i < contents.count; i++)
        if (!content_table_holds(&catalog->contents, &contents.items[i])) {
            db_drop_content(catalog->db, &contents.items[i], &blobs);
            contents.items[dropped++] = contents.items[i];
        }
    bool ok = database_finish(catalog->db, err);

    for (size_t i = 0; ok && i < dropped; i++) {
        remove_file(catalog->contents.store, STORE_PACKED, &contents.items[i], removed);
        history_forget_content(catalog->history, &contents.items[i]);
    }
    for (size_t i = 0; ok && i < blobs.count; i++)
        remove_file(catalog->contents.store, STORE_BLOBS, &blobs.items[i], removed);
    free(contents.items);
    free(blobs.items);
    return ok;
}

static int by_bytes(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct digest));
}

static bool sweep(struct catalog *catalog, const char *area,
                  void (*list_needed)(struct database *, struct digest_list *),
                  struct file_count *removed, struct error *err)
{
    struct digest_list needed = {0};
    database_begin_read(catalog->db);
    list_needed(catalog->db, &needed);
    bool ok = database_finish(catalog->db, err);

    struct digest_list found = store_list(catalog->contents.store, area);
    for (size_t i = 0; ok && i < found.count; i++)
        if (!content_table_holds(&catalog->contents, &found.items[i]) &&
            (!needed.count || !bsearch(&found.items[i], needed.items, needed.count,
                                       sizeof(struct digest), by_bytes)))
            remove_file(catalog->contents.store, area, &found.items[i], removed);
    free(found.items);
    free(needed.items);
    return ok;
}

json_t *upkeep_gc(struct catalog *catalog, struct error *err)
{
    struct file_count removed = {0};
    pthread_mutex_lock(&catalog->keeping_files);
    pthread_mutex_lock(&catalog->changing);
    bool ok = drop_unnamed(catalog, &removed, err) &&
              sweep(catalog, STORE_BLOBS, db_blobs, &removed, err) &&
              sweep(catalog, STORE_PACKED, db_contents, &removed, err);
    pthread_mutex_unlock(&catalog->changing);
    pthread_mutex_unlock(&catalog->keeping_files);
    if (!ok)
        return NULL;
    return json_pack("{s:I, s:I}", "removed_files", (json_int_t)removed.files, "freed_bytes",
                     (json_int_t)removed.size_bytes);
}

void catalog_collect(struct catalog *catalog)
{
    if (pthread_mutex_trylock(&catalog->keeping_files) != 0)
        return;
    struct error err;
    catalog->contents.released = false;
    if (!drop_unnamed(catalog, &(struct file_count){0}, &err))
        log_warning("could not free the files of removed versions: %s", err.message);
    pthread_mutex_unlock(&catalog->keeping_files);
}

void upkeep_collect(struct catalog *catalog)
{
    pthread_mutex_lock(&catalog->changing);
    if (catalog->contents.released)
        catalog_collect(catalog);
    pthread_mutex_unlock(&catalog->changing);
}

/* Blobs that the catalog does not know are left for gc, since an older catalog may have been put
 * beside them. */
void upkeep_sweep(struct catalog *catalog)
{
    if (pthread_mutex_trylock(&catalog->keeping_files) != 0)
        return;
    struct file_count removed = {0};
    struct error err;
    pthread_mutex_lock(&catalog->changing);
    if (!drop_unnamed(catalog, &removed, &err) ||
        !sweep(catalog, STORE_PACKED, db_contents, &removed, &err))
        log_warning("could not free the files of removed versions: %s", err.message);
    pthread_mutex_unlock(&catalog->changing);
    pthread_mutex_unlock(&catalog->keeping_files);
}

/* ---- Room */

uint64_t upkeep_store_bound(const struct catalog *catalog)
{
    return catalog->limits.store_bytes;
}

bool catalog_has_room(struct catalog *catalog, uint64_t size_bytes)
{
    struct store *store = catalog->contents.store;
    uint64_t bound = catalog->limits.store_bytes;
    if (!bound || !size_bytes)
        return true;

    /* The running total ignores removals, so only a measurement may refuse. */
    if (!catalog->store_bytes || catalog->store_bytes + size_bytes > bound)
        catalog->store_bytes = store_measure(store);
    return catalog->store_bytes + size_bytes <= bound;
}

bool catalog_check_disk(struct catalog *catalog, uint64_t size_bytes, uint64_t unwritten_bytes,
                        bool on_demand, struct error *err)
{
    struct store *store = catalog->contents.store;
    if (!size_bytes)
        return true;
    if (on_demand)
        store_measure_if_due(store);
    struct store_space space = store_space(store);
    if (space.usable_bytes <= unwritten_bytes)
        return fail(err, ERR_DISK_FULL,
                    "this needs %s, and the state folder's disk is too full to spare it; remove "
                    "versions or free some space",
                    size_text(size_bytes).text);
    return !on_demand || catalog->limits.store_bytes ||
           space.stored_bytes + size_bytes <= space.free_bytes - unwritten_bytes ||
           fail(err, ERR_DISK_FULL,
                "the store would take more of its disk than it leaves free, so requests import no "
                "more; the operator can add the adapter, or set --store-size");
}

/* ---- Checking */

static void add_problem(json_t *problems, const struct error *problem, json_t *adapters)
{
    json_array_append_new(problems, json_pack("{s:o, s:o}", "error", json_text(problem->message),
                                              "adapters", adapters));
}

static void check_blob(struct catalog *catalog, const struct digest *blob, json_t *problems)
{
    struct error problem, ignored;
    if (blob_verify(catalog->contents.store, blob, NULL, &problem))
        return;
    database_begin_read(catalog->db);
    add_problem(problems, &problem, db_blob_users(catalog->db, blob));
    database_finish(catalog->db, &ignored);
    history_name_event(catalog->history, EVENT_FAILURE, NULL, "fsck: %s", problem.message);
}

static void check_copy(struct catalog *catalog, const struct digest *content, json_t *problems)
{
    struct error problem;
    if (copy_verify(&catalog->contents, content, &problem))
        return;
    remove_file(catalog->contents.store, STORE_PACKED, content, &(struct file_count){0});
    error_prefix(&problem, "removed a packed copy, which the next load makes again");
    add_problem(problems, &problem, json_array());
}

json_t *upkeep_fsck(struct catalog *catalog, struct error *err)
{
    json_t *problems = json_array();
    struct digest_list blobs = {0}, contents = {0};
    uint64_t size_bytes = 0;
    pthread_mutex_lock(&catalog->keeping_files);
    struct error problem;
    if (!database_check(catalog->db, &problem))
        add_problem(problems, &problem, json_array());

    database_begin_read(catalog->db);
    db_blobs(catalog->db, &blobs);
    db_contents(catalog->db, &contents);
    bool ok = database_finish(catalog->db, err);
    for (size_t i = 0; ok && i < blobs.count; i++) {
        check_blob(catalog, &blobs.items[i], problems);
        size_bytes += store_file_bytes(catalog->contents.store, STORE_BLOBS, &blobs.items[i]);
    }
    for (size_t i = 0; ok && i < contents.count; i++)
        check_copy(catalog, &contents.items[i], problems);
    pthread_mutex_unlock(&catalog->keeping_files);

    json_t *report = ok ? json_pack("{s:b, s:I, s:I, s:O}", "clean", !json_array_size(problems),
                                    "blobs", (json_int_t)blobs.count, "bytes",
                                    (json_int_t)size_bytes, "problems", problems)
                        : NULL;
    json_decref(problems);
    free(blobs.items);
    free(contents.items);
    return report;
}

/* ---- Backing up */

static bool require_empty(const char *path, struct error *err)
{
    DIR *folder = opendir(path);
    if (!folder)
        return fail_errno(err, "%s", path);
    bool empty = true;
    for (struct dirent *entry; empty && (entry = readdir(folder));)
        empty = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0;
    closedir(folder);
    return empty || fail(err, ERR_CONFLICT, "%s is not empty; back up to a new folder", path);
}

/* Takes the list from the copy, because the catalog itself may have changed since. */
static bool copy_catalog(struct catalog *catalog, const char *path, struct digest_list *blobs,
                         struct error *err)
{
    struct database *copy = NULL;
    if (!database_copy(catalog->db, path, err) ||
        !database_open(path, DURABLE_AT_COMMIT, &copy, err))
        return false;
    database_begin_read(copy);
    db_blobs(copy, blobs);
    bool ok = database_finish(copy, err);
    database_close(copy);

    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ok = ok && ((fd >= 0 && fsync(fd) == 0) || fail_errno(err, "write %s", path));
    if (fd >= 0)
        close(fd);
    return ok;
}

static bool write_backup(struct catalog *catalog, const char *folder, struct file_count *copied,
                         struct error *err)
{
    struct store *store = catalog->contents.store;
    char *partial = path_join(folder, STORE_CATALOG ".partial");
    char *catalog_path = path_join(folder, STORE_CATALOG);
    char *blob_folder = path_join(folder, STORE_BLOBS);
    struct digest_list blobs = {0};
    bool ok = folder_create(blob_folder, err) && copy_catalog(catalog, partial, &blobs, err);
    for (size_t i = 0; ok && i < blobs.count; i++) {
        char *path = path_join(blob_folder, digest_text(&blobs.items[i]).text);
        ok = blob_verify(store, &blobs.items[i], path, err);
        copied->files++;
        copied->size_bytes += file_size(path);
        free(path);
    }
    ok = ok && folder_sync(blob_folder, err) &&
         (rename(partial, catalog_path) == 0 || fail_errno(err, "create %s", catalog_path)) &&
         folder_sync(folder, err);
    if (!ok) {
        struct error ignored;
        unlink(partial);
        folder_remove(blob_folder, &ignored);
    }
    free(blobs.items);
    free(blob_folder);
    free(catalog_path);
    free(partial);
    return ok;
}

json_t *upkeep_backup(struct catalog *catalog, const char *folder, struct error *err)
{
    struct file_count copied = {0};
    pthread_mutex_lock(&catalog->keeping_files);
    bool is_new = !path_is_folder(folder);
    bool ok = folder_create(folder, err) && require_empty(folder, err);
    if (ok && is_new)
        chmod(folder, 0700); /* as the state folder is, which it may become */
    ok = ok && write_backup(catalog, folder, &copied, err);
    pthread_mutex_unlock(&catalog->keeping_files);
    if (!ok)
        return NULL;
    return json_pack("{s:I, s:I}", "blobs", (json_int_t)copied.files, "bytes",
                     (json_int_t)copied.size_bytes);
}
