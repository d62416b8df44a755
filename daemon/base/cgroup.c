#include "base/cgroup.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/size.h"

uint64_t cgroup_least(uint64_t (*limit_in)(const char *folder))
{
    struct buffer text = {0};
    struct error ignored;
    file_read("/proc/self/cgroup", MIB, &text, &ignored);
    const char *line = strstr(buffer_text(&text), "0::/");
    const char *own = line ? line + strlen("0::") : "/";
    char *folder = xasprintf(CGROUP_ROOT "%.*s", (int)strcspn(own, "\n"), own);
    uint64_t least = UINT64_MAX;
    for (; strlen(folder) >= strlen(CGROUP_ROOT); *strrchr(folder, '/') = '\0') {
        uint64_t limit = limit_in(folder);
        least = MIN(least, limit);
    }
    free(folder);
    buffer_free(&text);
    return least;
}

/* A file of "LIMIT" or "QUOTA PERIOD", the latter rounded up. "max" is no limit. */
static uint64_t read_limit(const char *folder, const char *name)
{
    char *path = path_join(folder, name), *end;
    struct buffer text = {0};
    struct error ignored;
    file_read(path, KIB, &text, &ignored);
    uint64_t limit = strtoull(buffer_text(&text), &end, 10);
    uint64_t period = strtoull(end, NULL, 10);
    buffer_free(&text);
    free(path);
    return !limit ? UINT64_MAX : period ? (limit + period - 1) / period : limit;
}

static uint64_t memory_in(const char *folder)
{
    return read_limit(folder, "memory.max");
}

static uint64_t cores_in(const char *folder)
{
    return read_limit(folder, "cpu.max");
}

uint64_t cgroup_memory_bytes(void)
{
    return cgroup_least(memory_in);
}

uint64_t cgroup_cores(void)
{
    return cgroup_least(cores_in);
}
