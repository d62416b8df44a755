#include "adapters/registry/upkeep.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "adapters/pack/copy.h"
#include "adapters/registry/state.h"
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
static bool drop_unnamed(struct registry *registry, struct file_count *removed, struct error *err)
{
    struct digest_list contents = {0}, blobs = {0};
    size_t dropped = 0;
    database_begin_write(registry->db);
    db_unnamed_contents(registry->db, &contents);
    for (size_t i = 0; i < contents.count; i++)
        if (!library_holds(&registry->library, &contents.items[i])) {
            db_drop_content(registry->db, &contents.items[i], &blobs);
            contents.items[dropped++] = contents.items[i];
        }
    bool ok = database_finish(registry->db, err);

    for (size_t i = 0; ok && i < dropped; i++) {
        remove_file(registry->library.store, STORE_PACKED, &contents.items[i], removed);
        history_forget_content(registry->history, &contents.items[i]);
    }
    for (size_t i = 0; ok && i < blobs.count; i++)
        remove_file(registry->library.store, STORE_BLOBS, &blobs.items[i], removed);
    free(contents.items);
    free(blobs.items);
    return ok;
}

static int by_bytes(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct digest));
}

static bool sweep(struct registry *registry, const char *area,
                  void (*list_needed)(struct database *, struct digest_list *),
                  struct file_count *removed, struct error *err)
{
    struct digest_list needed = {0};
    database_begin_read(registry->db);
    list_needed(registry->db, &needed);
    bool ok = database_finish(registry->db, err);

    struct digest_list found = store_list(registry->library.store, area);
    for (size_t i = 0; ok && i < found.count; i++)
        if (!library_holds(&registry->library, &found.items[i]) &&
            (!needed.count || !bsearch(&found.items[i], needed.items, needed.count,
                                       sizeof(struct digest), by_bytes)))
            remove_file(registry->library.store, area, &found.items[i], removed);
    free(found.items);
    free(needed.items);
    return ok;
}

json_t *upkeep_gc(struct registry *registry, struct error *err)
{
    struct file_count removed = {0};
    pthread_mutex_lock(&registry->keeping_files);
    pthread_mutex_lock(&registry->changing);
    bool ok = drop_unnamed(registry, &removed, err) &&
              sweep(registry, STORE_BLOBS, db_blobs, &removed, err) &&
              sweep(registry, STORE_PACKED, db_contents, &removed, err);
    pthread_mutex_unlock(&registry->changing);
    pthread_mutex_unlock(&registry->keeping_files);
    if (!ok)
        return NULL;
    return json_pack("{s:I, s:I}", "removed_files", (json_int_t)removed.files, "freed_bytes",
                     (json_int_t)removed.size_bytes);
}

void registry_collect(struct registry *registry)
{
    if (pthread_mutex_trylock(&registry->keeping_files) != 0)
        return;
    struct error err;
    registry->library.released = false;
    if (!drop_unnamed(registry, &(struct file_count){0}, &err))
        log_warning("could not free the files of removed versions: %s", err.message);
    pthread_mutex_unlock(&registry->keeping_files);
}

void upkeep_collect(struct registry *registry)
{
    pthread_mutex_lock(&registry->changing);
    if (registry->library.released)
        registry_collect(registry);
    pthread_mutex_unlock(&registry->changing);
}

/* Blobs that the catalog does not know are left for gc, since an older catalog may have been put
 * beside them. */
void upkeep_sweep(struct registry *registry)
{
    if (pthread_mutex_trylock(&registry->keeping_files) != 0)
        return;
    struct file_count removed = {0};
    struct error err;
    pthread_mutex_lock(&registry->changing);
    if (!drop_unnamed(registry, &removed, &err) ||
        !sweep(registry, STORE_PACKED, db_contents, &removed, &err))
        log_warning("could not free the files of removed versions: %s", err.message);
    pthread_mutex_unlock(&registry->changing);
    pthread_mutex_unlock(&registry->keeping_files);
}

/* ---- Room */

uint64_t upkeep_store_bound(const struct registry *registry)
{
    return registry->limits.store_bytes;
}

bool registry_has_room(struct registry *registry, uint64_t size_bytes)
{
    struct store *store = registry->library.store;
    uint64_t bound = registry->limits.store_bytes;
    if (!bound || !size_bytes)
        return true;

    /* The running total ignores removals, so only a measurement may refuse. */
    if (!registry->store_bytes || registry->store_bytes + size_bytes > bound)
        registry->store_bytes = store_measure(store);
    return registry->store_bytes + size_bytes <= bound;
}

bool registry_check_disk(struct registry *registry, uint64_t size_bytes, uint64_t unwritten_bytes,
                         bool on_demand, struct error *err)
{
    struct store *store = registry->library.store;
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
    return !on_demand || registry->limits.store_bytes ||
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

static void check_blob(struct registry *registry, const struct digest *blob, json_t *problems)
{
    struct error problem, ignored;
    if (blob_verify(registry->library.store, blob, NULL, &problem))
        return;
    database_begin_read(registry->db);
    add_problem(problems, &problem, db_blob_users(registry->db, blob));
    database_finish(registry->db, &ignored);
    history_name_event(registry->history, EVENT_FAILURE, NULL, "fsck: %s", problem.message);
}

static void check_copy(struct registry *registry, const struct digest *content, json_t *problems)
{
    struct error problem;
    if (copy_verify(&registry->library, content, &problem))
        return;
    remove_file(registry->library.store, STORE_PACKED, content, &(struct file_count){0});
    error_prefix(&problem, "removed a packed copy, which the next load makes again");
    add_problem(problems, &problem, json_array());
}

json_t *upkeep_fsck(struct registry *registry, struct error *err)
{
    json_t *problems = json_array();
    struct digest_list blobs = {0}, contents = {0};
    uint64_t size_bytes = 0;
    pthread_mutex_lock(&registry->keeping_files);
    struct error problem;
    if (!database_check(registry->db, &problem))
        add_problem(problems, &problem, json_array());

    database_begin_read(registry->db);
    db_blobs(registry->db, &blobs);
    db_contents(registry->db, &contents);
    bool ok = database_finish(registry->db, err);
    for (size_t i = 0; ok && i < blobs.count; i++) {
        check_blob(registry, &blobs.items[i], problems);
        size_bytes += store_file_bytes(registry->library.store, STORE_BLOBS, &blobs.items[i]);
    }
    for (size_t i = 0; ok && i < contents.count; i++)
        check_copy(registry, &contents.items[i], problems);
    pthread_mutex_unlock(&registry->keeping_files);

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
static bool copy_catalog(struct registry *registry, const char *path, struct digest_list *blobs,
                         struct error *err)
{
    struct database *copy = NULL;
    if (!database_copy(registry->db, path, err) ||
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

static bool write_backup(struct registry *registry, const char *folder, struct file_count *copied,
                         struct error *err)
{
    struct store *store = registry->library.store;
    char *partial = path_join(folder, STORE_CATALOG ".partial");
    char *catalog = path_join(folder, STORE_CATALOG);
    char *blob_folder = path_join(folder, STORE_BLOBS);
    struct digest_list blobs = {0};
    bool ok = folder_create(blob_folder, err) && copy_catalog(registry, partial, &blobs, err);
    for (size_t i = 0; ok && i < blobs.count; i++) {
        char *path = path_join(blob_folder, digest_text(&blobs.items[i]).text);
        ok = blob_verify(store, &blobs.items[i], path, err);
        copied->files++;
        copied->size_bytes += file_size(path);
        free(path);
    }
    ok = ok && folder_sync(blob_folder, err) &&
         (rename(partial, catalog) == 0 || fail_errno(err, "create %s", catalog)) &&
         folder_sync(folder, err);
    if (!ok) {
        struct error ignored;
        unlink(partial);
        folder_remove(blob_folder, &ignored);
    }
    free(blobs.items);
    free(blob_folder);
    free(catalog);
    free(partial);
    return ok;
}

json_t *upkeep_backup(struct registry *registry, const char *folder, struct error *err)
{
    struct file_count copied = {0};
    pthread_mutex_lock(&registry->keeping_files);
    bool is_new = !path_is_folder(folder);
    bool ok = folder_create(folder, err) && require_empty(folder, err);
    if (ok && is_new)
        chmod(folder, 0700); /* as the state folder is, which it may become */
    ok = ok && write_backup(registry, folder, &copied, err);
    pthread_mutex_unlock(&registry->keeping_files);
    if (!ok)
        return NULL;
    return json_pack("{s:I, s:I}", "blobs", (json_int_t)copied.files, "bytes",
                     (json_int_t)copied.size_bytes);
}
