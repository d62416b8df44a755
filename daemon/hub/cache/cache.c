#include "hub/cache/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"
#include "hub/cache/etag.h"

/* What this fetch has found to match, which a read-only cache can't record. */
struct hub_checks {
    pthread_mutex_t lock;
    struct buffer stamps;
    const atomic_bool *cancel;
};

struct hub_cache hub_cache_open(const char *root, const char *repository, const atomic_bool *cancel)
{
    int owner_length = (int)strcspn(repository, "/");
    char *name = repository[owner_length] ? xasprintf("models--%.*s--%s", owner_length, repository,
                                                      repository + owner_length + 1)
                                          : xasprintf("models--%s", repository);
    struct hub_cache cache = {path_join(root, name), xasprintf("%s/.locks/%s", root, name),
                              xmalloc(sizeof *cache.checks)};
    *cache.checks = (struct hub_checks){PTHREAD_MUTEX_INITIALIZER, .cancel = cancel};
    free(name);
    return cache;
}

void hub_cache_close(struct hub_cache *cache)
{
    free(cache->folder);
    free(cache->lock_folder);
    buffer_free(&cache->checks->stamps);
    free(cache->checks);
}

char *hub_cache_blob_path(const struct hub_cache *cache, const struct hub_entry *entry)
{
    return xasprintf("%s/blobs/%s", cache->folder, hub_entry_etag(entry));
}

char *hub_cache_snapshot_path(const struct hub_cache *cache, const char *commit)
{
    return xasprintf("%s/snapshots/%s", cache->folder, commit);
}

char *hub_cache_file_path(const struct hub_cache *cache, const char *commit,
                          const struct hub_entry *entry)
{
    return xasprintf("%s/snapshots/%s/%s", cache->folder, commit, entry->path);
}

static char *ref_path(const struct hub_cache *cache, const char *revision)
{
    return xasprintf("%s/refs/%s", cache->folder, revision);
}

static char *listing_path(const struct hub_cache *cache, const char *commit)
{
    return xasprintf("%s/trees/%s.json", cache->folder, commit);
}

static bool is_stamped(const struct hub_cache *cache, const char *path, const char *stamp)
{
    pthread_mutex_lock(&cache->checks->lock);
    bool known = strstr(buffer_text(&cache->checks->stamps), stamp);
    pthread_mutex_unlock(&cache->checks->lock);

    struct buffer text = {0};
    struct error ignored;
    known =
        known || (file_read(path, KIB, &text, &ignored) && strcmp(buffer_text(&text), stamp) == 0);
    buffer_free(&text);
    return known;
}

static void add_stamp(const struct hub_cache *cache, const char *path, const char *stamp)
{
    pthread_mutex_lock(&cache->checks->lock);
    buffer_append_text(&cache->checks->stamps, stamp);
    pthread_mutex_unlock(&cache->checks->lock);

    struct error ignored;
    if (folder_create(cache->lock_folder, &ignored))
        file_replace(path, stamp, strlen(stamp), &ignored);
}

/* With `trusts_stamp`, a file whose size and time are as recorded at its last check is not read
 * again. That is only for files that are already in the cache. */
static bool matches(const struct hub_cache *cache, const struct hub_entry *entry, int fd,
                    bool trusts_stamp)
{
    const char *etag = hub_entry_etag(entry);
    struct stat status;
    if (fstat(fd, &status) < 0 || (uint64_t)status.st_size != entry->size_bytes)
        return false;
    if (!*etag)
        return true;
    char *path = xasprintf("%s/%s.checked", cache->lock_folder, etag);
    char *stamp = xasprintf("%s %lld %lld.%09ld\n", etag, (long long)status.st_size,
                            (long long)status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    bool known = trusts_stamp && is_stamped(cache, path, stamp);
    bool ok = known || etag_matches(etag, fd, entry->size_bytes, cache->checks->cancel);
    if (ok && !known)
        add_stamp(cache, path, stamp);
    free(stamp);
    free(path);
    return ok;
}

bool hub_cache_check(const struct hub_cache *cache, const struct hub_entry *entry, int fd)
{
    return matches(cache, entry, fd, false);
}

/* Frees the path. */
static bool holds(const struct hub_cache *cache, const struct hub_entry *entry, char *path)
{
    int fd;
    uint64_t size_bytes;
    struct error ignored;
    bool found = file_open(path, &fd, &size_bytes, &ignored);
    free(path);
    if (!found)
        return false;
    bool ok = matches(cache, entry, fd, true);
    close(fd);
    return ok;
}

bool hub_cache_has_blob(const struct hub_cache *cache, const struct hub_entry *entry)
{
    return holds(cache, entry, hub_cache_blob_path(cache, entry));
}

bool hub_cache_has_file(const struct hub_cache *cache, const char *commit,
                        const struct hub_entry *entry)
{
    return holds(cache, entry, hub_cache_file_path(cache, commit, entry));
}

static bool create_parent(const char *path, struct error *err)
{
    char *copy = xstrdup(path);
    bool ok = folder_create(dirname(copy), err);
    free(copy);
    return ok;
}

bool hub_cache_prepare(const struct hub_cache *cache, uint64_t size_bytes, struct error *err)
{
    char *blobs = path_join(cache->folder, "blobs");
    bool ok = folder_create(blobs, err) && folder_create(cache->lock_folder, err);
    free(blobs);
    if (!ok)
        return fail(err, err->code, "%s; set HF_HUB_CACHE to a folder that lorad can write",
                    err->message);

    /* Some network file systems report no size at all. */
    struct statvfs disk;
    if (statvfs(cache->folder, &disk) < 0 || disk.f_blocks == 0)
        return true;
    uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    return size_bytes <= free_bytes ||
           fail(err, ERR_DISK_FULL, "the download needs %s, but the disk of %s has %s free",
                size_text(size_bytes).text, cache->folder, size_text(free_bytes).text);
}

/* Some Python lockers delete the file as they unlock, and a lock on that one excludes nobody. */
static bool is_deleted(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && status.st_nlink == 0;
}

bool hub_cache_try_lock(const struct hub_cache *cache, const struct hub_entry *entry, int *fd,
                        struct error *err)
{
    char *path = xasprintf("%s/%s.lock", cache->lock_folder, hub_entry_etag(entry));
    *fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0664);
    bool locked = *fd >= 0 && (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK);
    bool ok = *fd >= 0 || fail_errno(err, "lock %s", path);
    if (*fd >= 0 && (!locked || is_deleted(*fd))) {
        close(*fd);
        *fd = -1;
    }
    free(path);
    return ok;
}

bool hub_cache_link(const struct hub_cache *cache, const char *commit,
                    const struct hub_entry *entry, struct error *err)
{
    struct buffer target = {0};
    for (const char *slash = entry->path; slash; slash = strchr(slash + 1, '/'))
        buffer_append_text(&target, "../");
    buffer_printf(&target, "../blobs/%s", hub_entry_etag(entry));

    /* The rename replaces a dangling link, and never takes a good one from a reader. */
    char *path = hub_cache_file_path(cache, commit, entry);
    char *temporary = path_unique(path, "tmp");
    bool ok = create_parent(path, err) &&
              ((symlink(target.data, temporary) == 0 && rename(temporary, path) == 0) ||
               fail_errno(err, "link %s", path));
    if (!ok)
        unlink(temporary);
    free(temporary);
    free(path);
    buffer_free(&target);
    return ok;
}

bool hub_cache_read_ref(const struct hub_cache *cache, const char *revision,
                        char commit[HUB_COMMIT_BYTES])
{
    char *path = ref_path(cache, revision);
    struct buffer text = {0};
    struct error ignored;
    bool ok = file_read(path, KIB, &text, &ignored);
    snprintf(commit, HUB_COMMIT_BYTES, "%.*s", (int)strcspn(buffer_text(&text), "\r\n"),
             buffer_text(&text));
    buffer_free(&text);
    free(path);
    return ok && hub_is_commit(commit);
}

bool hub_cache_read_listing(const struct hub_cache *cache, const char *commit,
                            struct hub_listing *listing)
{
    char *path = listing_path(cache, commit);
    bool ok = hub_listing_load(listing, path);
    free(path);
    return ok;
}

void hub_cache_write_ref(const struct hub_cache *cache, const char *revision, const char *commit)
{
    char known[HUB_COMMIT_BYTES];
    if (hub_cache_read_ref(cache, revision, known) && strcmp(known, commit) == 0)
        return;
    char *path = ref_path(cache, revision);
    struct error err;
    if (!create_parent(path, &err) || !file_replace(path, commit, strlen(commit), &err))
        log_warning("cannot record the revision for use offline: %s", err.message);
    free(path);
}

void hub_cache_write_listing(const struct hub_cache *cache, const char *commit,
                             const struct hub_listing *listing)
{
    char *path = listing_path(cache, commit);
    struct error err;
    /* huggingface_hub's cache scan takes a repository without this folder for damaged. */
    char *snapshots = path_join(cache->folder, "snapshots");
    if (!folder_create(snapshots, &err) || !create_parent(path, &err) ||
        !hub_listing_save(listing, path, &err))
        log_warning("cannot record the file list for use offline: %s", err.message);
    free(snapshots);
    free(path);
}
