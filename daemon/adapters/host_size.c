/* host_size.c - how much RAM the host cache takes when nobody says. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters/host_cache.h"
#include "base/cgroup.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/size.h"

#define SMALLEST_DEFAULT (64 * MIB)

/* The number that follows `label` in one of the kernel's files, or `otherwise`. */
static uint64_t read_number(const char *folder, const char *name, const char *label,
                            uint64_t otherwise)
{
    char *path = path_join(folder, name);
    struct buffer text = {0};
    struct error ignored;
    const char *at =
        file_read(path, MIB, &text, &ignored) ? strstr(buffer_text(&text), label) : NULL;
    char *end = NULL;
    uint64_t number = at ? strtoull(at + strlen(label), &end, 10) : 0;
    bool found = at && end != at + strlen(label);
    buffer_free(&text);
    free(path);
    return found ? number : otherwise;
}

/* Cached files count against a cgroup's limit too, but they give way. */
static uint64_t cgroup_room(const char *folder, const char *limit_file, const char *used_label)
{
    uint64_t limit = read_number(folder, limit_file, "", UINT64_MAX);
    return limit - MIN(limit, read_number(folder, "memory.stat", used_label, 0));
}

static uint64_t room_in(const char *folder)
{
    return cgroup_room(folder, "memory.max", "anon ");
}

static uint64_t room_in_cgroups(void)
{
    uint64_t old = cgroup_room(CGROUP_ROOT "/memory", "memory.limit_in_bytes", "total_rss ");
    uint64_t room = cgroup_least(room_in);
    return MIN(old, room);
}

uint64_t host_cache_default_bytes(uint64_t reserved_bytes)
{
    uint64_t unused_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE) / KIB;
    uint64_t available = read_number("/proc", "meminfo", "MemAvailable:", unused_kib) * KIB;
    uint64_t room = room_in_cgroups();
    room = MIN(room, available);
    return MAX((room - MIN(room, reserved_bytes)) / 2, SMALLEST_DEFAULT);
}
