#include "hub/cache/partial.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"

#define MARK ".lorad"
#define ENDING "incomplete"

/* Longer than any wait for a retry, so the writer of a file this old is gone. */
#define ABANDONED_SECONDS 1800

static char *paused_path(const char *blob_path)
{
    return xasprintf("%s" MARK ".paused." ENDING, blob_path);
}

typedef void visitor(void *context, const char *path, const struct stat *status);

static void visit_partials(const char *blob_path, visitor *visit, void *context)
{
    char *copy = xstrdup(blob_path),
         *prefix = xasprintf("%s" MARK ".", strrchr(blob_path, '/') + 1);
    const char *folder = dirname(copy);
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (!text_starts_with(entry->d_name, prefix))
            continue;
        char *path = path_join(folder, entry->d_name);
        struct stat status;
        if (lstat(path, &status) == 0 && S_ISREG(status.st_mode))
            visit(context, path, &status);
        free(path);
    }
    if (listing)
        closedir(listing);
    free(prefix);
    free(copy);
}

struct furthest {
    char *path;
    uint64_t size_bytes;
};

static void keep_furthest(void *context, const char *path, const struct stat *status)
{
    struct furthest *furthest = context;
    if ((uint64_t)status->st_size <= furthest->size_bytes)
        return;
    free(furthest->path);
    *furthest = (struct furthest){xstrdup(path), status->st_size};
}

/* `context` is the path to spare. */
static void remove_abandoned(void *context, const char *path, const struct stat *status)
{
    if (time(NULL) - status->st_mtime > ABANDONED_SECONDS && strcmp(path, context) != 0)
        unlink(path);
}

static void remove_any(void *context, const char *path, const struct stat *status)
{
    (void)context, (void)status;
    unlink(path);
}

uint64_t partial_furthest_bytes(const char *blob_path)
{
    struct furthest furthest = {0};
    visit_partials(blob_path, keep_furthest, &furthest);
    free(furthest.path);
    return furthest.size_bytes;
}

uint64_t partial_paused_bytes(const char *blob_path)
{
    char *path = paused_path(blob_path);
    struct stat status;
    bool found = lstat(path, &status) == 0;
    free(path);
    return found ? status.st_size : 0;
}

/* Appends what the furthest download has beyond ours. Whatever can't be copied is downloaded. */
static void catch_up(const struct partial *partial, uint64_t limit_bytes, const atomic_bool *cancel)
{
    struct furthest furthest = {0};
    visit_partials(partial->blob_path, keep_furthest, &furthest);
    int fd;
    uint64_t size_bytes;
    struct error ignored;
    if (furthest.path && file_open(furthest.path, &fd, &size_bytes, &ignored)) {
        char piece[1 << 16];
        uint64_t end = size_bytes <= limit_bytes ? size_bytes : 0;
        for (uint64_t at = lseek(partial->fd, 0, SEEK_END); at < end; at += sizeof piece) {
            size_t length = MIN(sizeof piece, end - at);
            if ((cancel && *cancel) ||
                !file_read_at(fd, furthest.path, piece, length, at, &ignored) ||
                !file_write_all(partial->fd, partial->path, piece, length, &ignored))
                break;
        }
        close(fd);
    }
    free(furthest.path);
}

bool partial_open(struct partial *partial, const char *blob_path, uint64_t limit_bytes,
                  const atomic_bool *cancel, uint64_t *held_bytes, struct error *err)
{
    char *stem = xasprintf("%s" MARK, blob_path), *paused = paused_path(blob_path);
    *partial = (struct partial){blob_path, .path = path_unique(stem, ENDING)};
    /* Another user's file can be read, and so copied, but not continued. */
    if (access(paused, W_OK) == 0 && partial_paused_bytes(blob_path) <= limit_bytes)
        rename(paused, partial->path);
    free(paused);
    free(stem);

    partial->fd = open(partial->path, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (partial->fd < 0) {
        error_set_errno(err, "create %s", partial->path);
        free(partial->path);
        return false;
    }
    futimens(partial->fd, NULL);
    catch_up(partial, limit_bytes, cancel);
    visit_partials(blob_path, remove_abandoned, partial->path);
    *held_bytes = lseek(partial->fd, 0, SEEK_END);
    return true;
}

bool partial_publish(const struct partial *partial, struct error *err)
{
    if (rename(partial->path, partial->blob_path) < 0)
        return fail_errno(err, "write %s", partial->blob_path);
    visit_partials(partial->blob_path, remove_any, NULL);
    return true;
}

void partial_close(struct partial *partial)
{
    bool empty = lseek(partial->fd, 0, SEEK_END) == 0;
    close(partial->fd);
    char *paused = paused_path(partial->blob_path);
    if (empty)
        unlink(partial->path);
    else
        rename(partial->path, paused);
    free(paused);
    free(partial->path);
}
