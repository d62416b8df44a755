/* space.c - what the store takes of its disk, and room for the catalog when that is full.
 *
 * Removing an adapter is itself a write, and so is a start. Both must work on a full disk, so a
 * reserve file holds some room back. Once that is spent, packed copies give way.
 */
#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "adapters/store/state.h"
#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"

#define RESERVE_FILE STORE_CATALOG ".reserve"
#define RESERVE_BYTES MIB
#define COMMIT_BYTES (256 * KIB) /* more than a start or a removal writes */

#define MARGIN_SHARE 32
#define LARGEST_MARGIN_BYTES (256 * MIB)

/* After a measurement, the next waits this many times as long as it took. */
#define MEASURING_PAUSE 200

/* ---- Measuring */

struct store_space store_space(const struct store *store)
{
    struct store_space space = {.stored_bytes = store->stored_bytes};
    struct statvfs disk;
    if (fstatvfs(store->lock_fd, &disk) < 0 || disk.f_blocks == 0) {
        space.disk_bytes = space.free_bytes = space.usable_bytes = INT64_MAX;
        return space;
    }
    space.disk_bytes = (uint64_t)(disk.f_blocks - disk.f_bfree + disk.f_bavail) * disk.f_frsize;
    space.free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    uint64_t margin_bytes = MIN(space.disk_bytes / MARGIN_SHARE, LARGEST_MARGIN_BYTES);
    space.usable_bytes = space.free_bytes - MIN(margin_bytes, space.free_bytes);
    return space;
}

struct digest_list store_list(const struct store *store, const char *area)
{
    struct digest_list list = {0};
    char *path = path_join(store->folder, area);
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        list.items = array_reserve(list.items, &list.capacity, list.count + 1, sizeof *list.items);
        list.count += digest_parse(entry->d_name, &list.items[list.count]);
    }
    if (folder)
        closedir(folder);
    free(path);
    return list;
}

uint64_t store_file_bytes(const struct store *store, const char *area, const struct digest *digest)
{
    char *path = store_path(store, area, digest);
    struct stat status;
    uint64_t size_bytes = stat(path, &status) == 0 ? status.st_size : 0;
    free(path);
    return size_bytes;
}

static uint64_t area_bytes(const struct store *store, const char *area)
{
    struct digest_list found = store_list(store, area);
    uint64_t size_bytes = 0;
    for (size_t i = 0; i < found.count; i++)
        size_bytes += store_file_bytes(store, area, &found.items[i]);
    free(found.items);
    return size_bytes;
}

uint64_t store_measure(struct store *store)
{
    uint64_t size_bytes = area_bytes(store, STORE_BLOBS) + area_bytes(store, STORE_PACKED);
    store->stored_bytes = size_bytes;
    return size_bytes;
}

void store_measure_if_due(struct store *store)
{
    if (pthread_mutex_trylock(&store->measuring) != 0)
        return;
    int64_t started_us = clock_now_us();
    if (started_us >= store->next_measure_us) {
        store_measure(store);
        store->next_measure_us = started_us + (clock_now_us() - started_us) * MEASURING_PAUSE;
    }
    pthread_mutex_unlock(&store->measuring);
}

/* ---- A full disk */

void store_keep_reserve(struct store *store)
{
    if (store_space(store).free_bytes < 2 * RESERVE_BYTES)
        return;
    struct stat status;
    if (fstatat(store->lock_fd, RESERVE_FILE, &status, 0) == 0 && status.st_size > 0)
        return;
    int fd =
        openat(store->lock_fd, RESERVE_FILE, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0)
        return;
    if (posix_fallocate(fd, 0, RESERVE_BYTES) != 0)
        unlinkat(store->lock_fd, RESERVE_FILE, 0);
    close(fd);
}

static bool has_room_to_commit(const struct store *store)
{
    return store_space(store).free_bytes >= COMMIT_BYTES;
}

void store_make_catalog_room(void *context)
{
    struct store *store = context;
    if (has_room_to_commit(store))
        return;
    if (unlinkat(store->lock_fd, RESERVE_FILE, 0) == 0) {
        log_warning("the disk of %s is full; using the catalog's reserve", store->folder);
        return;
    }
    /* Some file systems show freed room only later, so this counts for itself. */
    struct digest_list copies = store_list(store, STORE_PACKED);
    uint64_t freed_bytes = 0;
    for (size_t i = 0; i < copies.count && freed_bytes < RESERVE_BYTES; i++) {
        uint64_t size_bytes = store_file_bytes(store, STORE_PACKED, &copies.items[i]);
        char *path = store_path(store, STORE_PACKED, &copies.items[i]);
        freed_bytes += unlink(path) == 0 ? size_bytes : 0;
        free(path);
    }
    free(copies.items);
    if (freed_bytes)
        log_warning("the disk of %s is full; deleted %s of packed copies, which loads make again",
                    store->folder, size_text(freed_bytes).text);
}
