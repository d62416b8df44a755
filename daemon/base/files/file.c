#include "base/files/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/size.h"

char *path_join(const char *folder, const char *name)
{
    size_t length = strlen(folder);
    return xasprintf("%s%s%s", folder, length && folder[length - 1] != '/' ? "/" : "", name);
}

bool path_is_file(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

bool path_is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool path_exists(const char *path)
{
    struct stat status;
    if (lstat(path, &status) == 0)
        return true;
    bool is_hidden = errno == EACCES;
    char *copy = xstrdup(path);
    const char *parent = dirname(copy);
    bool unknown = strchr(path, '/') && lstat(parent, &status) == 0 &&
                   (is_hidden || stat(parent, &status) < 0);
    free(copy);
    return unknown;
}

bool file_open(const char *path, int *fd, uint64_t *size_bytes, struct error *err)
{
    int opened = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (opened < 0 && (errno == ENOENT || errno == ELOOP) && path_exists(path))
        return fail(
            err, ERR_NOT_FOUND,
            "%s is a link to a file that is missing, or lies in a folder that is such a link",
            path);
    if (opened < 0)
        return fail_errno(err, "%s", path);
    struct stat status;
    if (fstat(opened, &status) < 0 || !S_ISREG(status.st_mode)) {
        close(opened);
        return fail(err, ERR_INVALID, "%s is not a regular file", path);
    }
    *fd = opened;
    *size_bytes = (uint64_t)status.st_size;
    return true;
}

bool file_check_unchanged(int fd, const char *path, const struct stat *before, struct error *err)
{
    struct stat after;
    if (fstat(fd, &after) == 0 && after.st_size == before->st_size &&
        after.st_mtim.tv_sec == before->st_mtim.tv_sec &&
        after.st_mtim.tv_nsec == before->st_mtim.tv_nsec)
        return true;
    return fail(err, ERR_CONFLICT, "%s changed while it was read; try again once it is saved",
                path);
}

bool file_read(const char *path, uint64_t limit_bytes, struct buffer *out, struct error *err)
{
    int fd = -1;
    uint64_t size_bytes = 0;
    if (!file_open(path, &fd, &size_bytes, err))
        return false;

    /* Reads to the end and not to the stated size, which is 0 for the kernel's own files. */
    bool ok = true;
    char piece[1 << 16];
    for (uint64_t total = 0; ok;) {
        ssize_t got = read(fd, piece, sizeof piece);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0) {
            ok = fail_errno(err, "read %s", path);
            break;
        }
        total += (uint64_t)got;
        if (MAX(total, size_bytes) > limit_bytes)
            ok = fail(err, ERR_TOO_LARGE, "%s is larger than the limit of %s", path,
                      size_text(limit_bytes).text);
        else
            buffer_append(out, piece, (size_t)got);
        if (got == 0)
            break;
    }
    close(fd);
    return ok;
}

bool file_read_at(int fd, const char *path, void *bytes, size_t size_bytes, uint64_t offset,
                  struct error *err)
{
    for (size_t done = 0; done < size_bytes;) {
        ssize_t got = pread(fd, (char *)bytes + done, size_bytes - done, (off_t)(offset + done));
        if (got == 0)
            return fail(err, ERR_CORRUPT, "%s ends early; the file is cut off", path);
        if (got < 0 && errno != EINTR)
            return fail_errno(err, "read %s", path);
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

bool file_write_all(int fd, const char *path, const void *bytes, size_t size_bytes,
                    struct error *err)
{
    for (size_t done = 0; done < size_bytes;) {
        ssize_t put = write(fd, (const char *)bytes + done, size_bytes - done);
        if (put < 0 && errno != EINTR)
            return fail_errno(err, "write %s", path);
        done += put > 0 ? (size_t)put : 0;
    }
    return true;
}

char *path_unique(const char *path, const char *ending)
{
    return xasprintf("%s.%08x%08x.%s", path, arc4random(), arc4random(), ending);
}

bool file_replace(const char *path, const void *bytes, size_t size_bytes, struct error *err)
{
    char *temporary = path_unique(path, "tmp");
    int fd = open(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666);
    bool ok =
        (fd >= 0 || fail_errno(err, "create %s", path)) &&
        file_write_all(fd, path, bytes, size_bytes, err) &&
        ((fsync(fd) == 0 && rename(temporary, path) == 0) || fail_errno(err, "write %s", path));
    if (fd >= 0)
        close(fd);
    if (!ok)
        unlink(temporary);
    ok = ok && folder_sync(dirname(temporary), err);
    free(temporary);
    return ok;
}

bool folder_create(const char *path, struct error *err)
{
    char *partial = path_join(path, "");
    bool ok = true;
    for (char *slash = *partial ? strchr(partial + 1, '/') : NULL; ok && slash;
         slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(partial, 0777) < 0 && errno != EEXIST)
            ok = fail_errno(err, "create folder %s", partial);
        *slash = '/';
    }
    free(partial);
    return ok && (path_is_folder(path) || fail(err, ERR_INVALID, "'%s' is not a folder", path));
}

bool folder_sync(const char *path, struct error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool ok = (fd >= 0 && fsync(fd) == 0) || fail_errno(err, "sync %s", path);
    if (fd >= 0)
        close(fd);
    return ok;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

bool folder_remove(const char *path, struct error *err)
{
    if (nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) < 0 && errno != ENOENT)
        return fail_errno(err, "remove %s", path);
    return true;
}
