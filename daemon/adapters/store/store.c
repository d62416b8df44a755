#include "adapters/store/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "adapters/store/state.h"
#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "db/catalog_tables.h"

/* What lorad makes for a while has one of these prefixes, and a start deletes nothing else. */
#define STAGING_PREFIX "lorad-"
#define STAGING_PATTERN STAGING_PREFIX "XXXXXX"
#define MERGE_PREFIX "merged-"

/* Holds "DIGEST NAME" and a newline. */
#define LAST_IMPORT_FILE STORE_CATALOG ".last-import"

/* Older kernels' headers lack these. */
#define CEPH_MAGIC 0x00c36400
#define CIFS_MAGIC 0xff534d42
#define SMB2_MAGIC 0xfe534d42

static const char *const areas[] = {STORE_BLOBS, STORE_PACKED, STORE_STAGING};

/* There the lock on a folder keeps out no other machine, and neither do those of SQLite's log. */
static bool check_local(const struct store *store, struct error *err)
{
    static const uint32_t networked[] = {NFS_SUPER_MAGIC, SMB_SUPER_MAGIC, CIFS_MAGIC,
                                         SMB2_MAGIC,      CEPH_MAGIC,      AFS_FS_MAGIC};
    struct statfs disk;
    if (fstatfs(store->lock_fd, &disk) < 0)
        return fail_errno(err, "the state folder (--state) %s", store->folder);
    for (size_t i = 0; i < COUNT_OF(networked); i++)
        if ((uint32_t)disk.f_type == networked[i])
            return fail(err, ERR_UNSUPPORTED,
                        "the state folder %s is on a network file system, where the catalog can "
                        "be damaged; give --state a folder on a local disk, and copy this one "
                        "there if it has a catalog",
                        store->folder);
    return true;
}

/* The lock is on the folder itself, so the kernel drops it with the process and no file is left. */
static bool lock_folder(struct store *store, const char *folder, struct error *err)
{
    bool is_new = !path_is_folder(folder);
    if (!folder_create(folder, err))
        return fail_context(err, "the state folder (--state)");
    if (is_new)
        chmod(folder, 0700); /* It may come to hold private adapters. */

    store->folder = realpath(folder, NULL);
    store->lock_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (!store->folder || store->lock_fd < 0 || access(folder, W_OK) < 0)
        return fail_errno(err, "the state folder (--state) %s", folder);
    if (flock(store->lock_fd, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        return fail_errno(err, "lock %s", folder);
    return fail(err, ERR_CONFLICT,
                "the state folder %s is in use by another lorad; stop it or use another --state",
                folder);
}

/* ---- Whose folder it is */

/* One entry of the area, or NULL if it has none. The caller frees it. */
static char *any_entry(const char *path)
{
    DIR *folder = opendir(path);
    char *name = NULL;
    for (struct dirent *entry; folder && !name && (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            name = xstrdup(entry->d_name);
    if (folder)
        closedir(folder);
    return name;
}

/* Through a link, gc could delete the files of another state folder. */
static bool check_area(const struct store *store, const char *area, struct error *err)
{
    struct stat status;
    if (fstatat(store->lock_fd, area, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT || fail_errno(err, "%s/%s", store->folder, area);
    if (!S_ISDIR(status.st_mode))
        return fail(err, ERR_INVALID,
                    "%s/%s is a %s, and not a folder that lorad made; nothing was changed. Move it "
                    "away, or use another --state",
                    store->folder, area, S_ISLNK(status.st_mode) ? "link" : "file");
    return faccessat(store->lock_fd, area, R_OK, 0) == 0 ||
           fail_errno(err, "%s/%s", store->folder, area);
}

/* A catalog is made before any file is stored, so a folder that needs one has no such file. */
static bool check_unused(const struct store *store, const char *area, struct error *err)
{
    char *path = path_join(store->folder, area);
    char *entry = any_entry(path);
    struct digest digest;
    if (entry && digest_parse(entry, &digest))
        error_set(
            err, ERR_CORRUPT, "",
            "%s has stored files, but " STORE_CATALOG " beside it is missing or empty; "
            "nothing was changed. Put it back with its -wal file, or restore a backup: copy "
            "it to a new folder and give that as --state. To start empty, use another --state",
            path);
    else if (entry)
        error_set(err, ERR_INVALID, "",
                  "%s/%s is not lorad's, for the folder has no catalog; nothing was changed. Give "
                  "--state a new or empty folder, or restore a backup",
                  path, entry);
    bool unused = !entry;
    free(entry);
    free(path);
    return unused;
}

/* ---- Whether the catalog is up to date */

/* No fsync is needed: if the note is lost or cut short, the next start only skips this check. */
void store_note_import(struct store *store, const char *name, const struct digest *content)
{
    int fd = openat(store->lock_fd, LAST_IMPORT_FILE,
                    O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0)
        return;
    dprintf(fd, "%s %s\n", digest_text(content).text, name);
    close(fd);
}

static bool knows_import(const struct store *store, char *note, struct error *err)
{
    char *rest = note;
    const char *hex = strsep(&rest, " "), *name = strsep(&rest, "\n");
    struct digest content;
    if (!rest || !digest_parse(hex, &content))
        return true;
    database_begin_read(store->db);
    bool known = db_number_ever_of(store->db, name, &content);
    return database_finish(store->db, err) &&
           (known ||
            fail(err, ERR_CORRUPT,
                 "%s/" STORE_CATALOG " is older than the files beside it: it lacks an import of "
                 "'%s'. Put the newer one back with its -wal file, or restore a backup in a new "
                 "folder. To go on with this one and give up what it lacks, delete the "
                 "file " LAST_IMPORT_FILE,
                 store->folder, name));
}

/* An older catalog would serve older versions, and gc would delete the files of the newer. */
static bool check_up_to_date(const struct store *store, struct error *err)
{
    char *path = path_join(store->folder, LAST_IMPORT_FILE);
    struct buffer note = {0};
    struct error absent;
    bool ok = !file_read(path, KIB, &note, &absent) || !note.length ||
              knows_import(store, note.data, err);
    buffer_free(&note);
    free(path);
    return ok;
}

/* ---- Opening */

static bool create_catalog(struct store *store, const char *path, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(areas); i++)
        if (!check_unused(store, areas[i], err))
            return false;
    unlinkat(store->lock_fd, LAST_IMPORT_FILE, 0);
    log_info("starting a new, empty catalog in %s", store->folder);
    return database_open(path, DURABLE_AT_COMMIT, &store->db, err);
}

static bool open_existing(struct store *store, const char *path, struct error *err)
{
    if (database_open_existing(path, DURABLE_AT_COMMIT, &store->db, err))
        return true;
    if (err->code != ERR_DISK_FULL && err->code != ERR_IO)
        return false;
    store_make_catalog_room(store);
    return database_open_existing(path, DURABLE_AT_COMMIT, &store->db, err);
}

static bool open_catalog(struct store *store, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(areas); i++)
        if (!check_area(store, areas[i], err))
            return false;
    char *path = path_join(store->folder, STORE_CATALOG);
    bool ok = open_existing(store, path, err)
                  ? check_up_to_date(store, err)
                  : err->code == ERR_NOT_FOUND && create_catalog(store, path, err);
    free(path);
    if (ok)
        database_before_write(store->db, store_make_catalog_room, store);
    return ok;
}

static bool is_leftover(const char *area, const char *name)
{
    struct digest digest;
    if (strcmp(area, STORE_STAGING) == 0)
        return text_starts_with(name, STAGING_PREFIX) && strlen(name) == strlen(STAGING_PATTERN);
    return text_starts_with(name, MERGE_PREFIX) &&
           digest_parse(name + strlen(MERGE_PREFIX), &digest);
}

static bool remove_leftovers(const struct store *store, const char *area, struct error *err)
{
    char *path = path_join(store->folder, area);
    DIR *folder = opendir(path);
    bool ok = folder || fail_errno(err, "%s", path);
    for (struct dirent *entry; ok && (entry = readdir(folder));) {
        char *found = path_join(path, entry->d_name);
        if (is_leftover(area, entry->d_name))
            ok = folder_remove(found, err);
        else if (*entry->d_name != '.' && strcmp(area, STORE_STAGING) == 0)
            log_warning("leaving %s, which this lorad did not make", found);
        free(found);
    }
    if (folder)
        closedir(folder);
    free(path);
    return ok;
}

static bool prepare_areas(struct store *store, struct error *err)
{
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(areas); i++) {
        char *path = path_join(store->folder, areas[i]);
        ok = folder_create(path, err);
        free(path);
    }
    return ok && remove_leftovers(store, STORE_STAGING, err) &&
           remove_leftovers(store, STORE_PACKED, err) && folder_sync(store->folder, err);
}

bool store_open(const char *folder, struct store **out, struct error *err)
{
    struct store *store = xcalloc(1, sizeof *store);
    store->lock_fd = -1;
    pthread_mutex_init(&store->measuring, NULL);
    if (!lock_folder(store, folder, err) || !check_local(store, err) || !open_catalog(store, err) ||
        !prepare_areas(store, err)) {
        store_close(store);
        return false;
    }
    store_keep_reserve(store);
    *out = store;
    return true;
}

void store_close(struct store *store)
{
    if (!store)
        return;
    database_close(store->db);
    if (store->lock_fd >= 0)
        close(store->lock_fd);
    pthread_mutex_destroy(&store->measuring);
    free(store->folder);
    free(store);
}

bool store_base_commit(struct store *store, const char *source, char commit[HUB_COMMIT_BYTES])
{
    struct error err;
    database_begin_read(store->db);
    char *recorded = db_base_commit(store->db, source);
    bool found = database_finish(store->db, &err) && recorded;
    if (found)
        snprintf(commit, HUB_COMMIT_BYTES, "%s", recorded);
    free(recorded);
    return found;
}

char *store_staging_folder(struct store *store, struct error *err)
{
    char *path = path_join(store->folder, STORE_STAGING "/" STAGING_PATTERN);
    if (mkdtemp(path))
        return path;
    error_set_errno(err, "create a folder in %s/" STORE_STAGING, store->folder);
    free(path);
    return NULL;
}

char *store_memory_folder(struct error *err)
{
    char path[] = "/dev/shm/" STAGING_PATTERN;
    if (mkdtemp(path))
        return xstrdup(path);
    error_set_errno(err, "create a folder in /dev/shm");
    return NULL;
}

void store_discard(char *staging_folder)
{
    struct error err;
    if (staging_folder && !folder_remove(staging_folder, &err))
        log_warning("%s", err.message);
    free(staging_folder);
}

char *store_merge_path(const struct store *store, const struct digest *digest)
{
    return xasprintf("%s/" STORE_PACKED "/" MERGE_PREFIX "%s", store->folder,
                     digest_text(digest).text);
}
