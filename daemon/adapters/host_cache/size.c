/* size.c - how much RAM the host cache takes when nobody says. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters/host_cache/host_cache.h"
#include "base/files/file.h"
#include "base/os/cgroup.h"
#include "base/size.h"

#define SMALLEST_DEFAULT (64 * MIB)

static uint64_t available_bytes(void)
{
    static const char label[] = "MemAvailable:";
    struct buffer text = {0};
    struct error ignored;
    file_read("/proc/meminfo", MIB, &text, &ignored);
    const char *at = strstr(buffer_text(&text), label);
    uint64_t size_bytes = at ? strtoull(at + strlen(label), NULL, 10) * KIB
                             : (uint64_t)sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    buffer_free(&text);
    return size_bytes;
}

uint64_t host_cache_default_bytes(uint64_t reserved_bytes)
{
    uint64_t available = available_bytes(), room = cgroup_free_memory_bytes();
    room = MIN(room, available);
    return MAX((room - MIN(room, reserved_bytes)) / 2, SMALLEST_DEFAULT);
}
