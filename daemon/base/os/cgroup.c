#include "base/os/cgroup.h"

#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"

#define CGROUP_ROOT "/sys/fs/cgroup"

/* Looks for the files of both versions. A folder has those of one at most. */
typedef uint64_t limit_reader(const char *folder);

/* A container of version 1 is told its path on the host, but has only its own part of the tree
 * mounted. So leading parts of the path are dropped until it exists. */
static uint64_t least_along(const char *mount, const char *path, limit_reader *limit_in)
{
    char *folder = xasprintf("%s%s", mount, path);
    while (*path && !path_is_folder(folder)) {
        path = strchrnul(path + 1, '/');
        free(folder);
        folder = xasprintf("%s%s", mount, path);
    }
    uint64_t least = UINT64_MAX;
    for (; strlen(folder) >= strlen(mount); *strrchr(folder, '/') = '\0') {
        uint64_t limit = limit_in(folder);
        least = MIN(least, limit);
    }
    free(folder);
    return least;
}

/* /proc/self/cgroup has a line "NUMBER:CONTROLLERS:PATH" for each hierarchy. That of version 2 has
 * no controllers, and one of version 1 is mounted under their names, such as "cpu,cpuacct". */
static uint64_t least_limit(const char *controller, limit_reader *limit_in)
{
    struct buffer text = {0};
    struct error ignored;
    file_read("/proc/self/cgroup", MIB, &text, &ignored);
    uint64_t least = limit_in(CGROUP_ROOT);
    for (char *rest = text.data, *path; (path = strsep(&rest, "\n"));) {
        strsep(&path, ":");
        char *names = strsep(&path, ":");
        if (!path)
            continue;
        char *mount = xasprintf(CGROUP_ROOT "%s%s", *names ? "/" : "", names);
        bool applies = !*names;
        for (const char *name; (name = strsep(&names, ","));)
            applies |= strcmp(name, controller) == 0;
        if (applies && !path_is_folder(mount)) {
            free(mount);
            mount = path_join(CGROUP_ROOT, controller);
        }
        uint64_t limit = applies ? least_along(mount, path, limit_in) : UINT64_MAX;
        least = MIN(least, limit);
        free(mount);
    }
    buffer_free(&text);
    return least;
}

/* The number that follows the first `label` in the file. "max" and -1 give `otherwise`. */
static uint64_t read_number(const char *folder, const char *name, const char *label,
                            uint64_t otherwise)
{
    char *path = path_join(folder, name);
    struct buffer text = {0};
    struct error ignored;
    file_read(path, MIB, &text, &ignored);
    const char *at = strstr(buffer_text(&text), label);
    long long number = at ? strtoll(at + strlen(label), NULL, 10) : 0;
    buffer_free(&text);
    free(path);
    return number > 0 ? (uint64_t)number : otherwise;
}

static uint64_t memory_in(const char *folder)
{
    return read_number(folder, "memory.max", "",
                       read_number(folder, "memory.limit_in_bytes", "", UINT64_MAX));
}

static uint64_t free_memory_in(const char *folder)
{
    uint64_t limit = memory_in(folder);
    uint64_t used = read_number(folder, "memory.stat", "total_rss ", 0);
    if (!used)
        used = read_number(folder, "memory.stat", "anon ", 0);
    return limit - MIN(limit, used);
}

/* Rounded up. cpu.max is "QUOTA PERIOD". */
static uint64_t cores_in(const char *folder)
{
    uint64_t quota =
        read_number(folder, "cpu.max", "", read_number(folder, "cpu.cfs_quota_us", "", 0));
    uint64_t period =
        read_number(folder, "cpu.max", " ", read_number(folder, "cpu.cfs_period_us", "", 0));
    return quota && period ? (quota + period - 1) / period : UINT64_MAX;
}

uint64_t cgroup_memory_bytes(void)
{
    return least_limit("memory", memory_in);
}

uint64_t cgroup_free_memory_bytes(void)
{
    return least_limit("memory", free_memory_in);
}

uint64_t cgroup_cores(void)
{
    return least_limit("cpu", cores_in);
}
