/* bad_disk.c - preloaded into lorad, it makes the disk under BAD_DISK_FOLDER fail or stall.
 *
 * While that folder has a file named "full" or "read-only", every write and every new folder in it
 * fails. While it has one named "stalled", reads of packed adapters wait. With one named
 * "networked", it passes for NFS.
 */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define NEXT(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))
#define STALL_POLL_US 5000

struct path {
    char text[PATH_MAX];
};

static struct path path_of(int fd)
{
    char link[32];
    struct path path = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path.text, sizeof path.text - 1) < 0 ? (struct path){0} : path;
}

static bool disk_is(const char *condition, const char *path)
{
    const char *folder = getenv("BAD_DISK_FOLDER");
    if (!folder || strncmp(path, folder, strlen(folder)) != 0)
        return false;
    struct path marker;
    snprintf(marker.text, sizeof marker.text, "%s/%s", folder, condition);
    return access(marker.text, F_OK) == 0;
}

/* Sets errno when it does. */
static bool refuses(const char *path)
{
    int code = disk_is("full", path) ? ENOSPC : disk_is("read-only", path) ? EROFS : 0;
    errno = code;
    return code != 0;
}

ssize_t write(int fd, const void *bytes, size_t size_bytes)
{
    return refuses(path_of(fd).text) ? -1 : NEXT(write)(fd, bytes, size_bytes);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size_bytes, off64_t offset)
{
    return refuses(path_of(fd).text) ? -1 : NEXT(pwrite64)(fd, bytes, size_bytes, offset);
}

int mkdir(const char *path, mode_t mode)
{
    return access(path, F_OK) != 0 && refuses(path) ? -1 : NEXT(mkdir)(path, mode);
}

char *mkdtemp(char *pattern)
{
    return refuses(pattern) ? NULL : NEXT(mkdtemp)(pattern);
}

ssize_t pread(int fd, void *bytes, size_t size_bytes, off_t offset)
{
    struct path path = path_of(fd);
    while (strstr(path.text, "/packed/") && disk_is("stalled", path.text))
        usleep(STALL_POLL_US);
    return NEXT(pread)(fd, bytes, size_bytes, offset);
}

int fstatfs(int fd, struct statfs *disk)
{
    int result = NEXT(fstatfs)(fd, disk);
    if (disk_is("networked", path_of(fd).text))
        disk->f_type = NFS_SUPER_MAGIC;
    return result;
}
