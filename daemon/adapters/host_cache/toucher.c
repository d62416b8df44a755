#include "adapters/host_cache/toucher.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/os/jobs.h"

struct toucher {
    const volatile char *memory;
    struct jobs *thread;
    atomic_uint_least64_t wanted_bytes;
    uint64_t touched_bytes; /* the thread's own */
};

/* In a memfd, a read of a hole allocates its page too. A load may be writing that page, but the
 * value is not used. MADV_POPULATE_READ would hold the address space's lock nearly all the time,
 * and then each mmap or new thread elsewhere in lorad waits for milliseconds. */
__attribute__((no_sanitize("thread"))) static void touch(void *context)
{
    struct toucher *toucher = context;
    uint64_t stride = sysconf(_SC_PAGESIZE);
    for (; toucher->touched_bytes < toucher->wanted_bytes; toucher->touched_bytes += stride)
        (void)toucher->memory[toucher->touched_bytes];
}

struct toucher *toucher_new(const char *memory)
{
    struct toucher *toucher = xcalloc(1, sizeof *toucher);
    toucher->memory = memory;
    toucher->thread = jobs_start("host-touch", 1);
    return toucher;
}

void toucher_extend(struct toucher *toucher, uint64_t size_bytes)
{
    if (atomic_exchange(&toucher->wanted_bytes, size_bytes) < size_bytes)
        jobs_add(toucher->thread, touch, toucher);
}

void toucher_free(struct toucher *toucher)
{
    if (!toucher)
        return;
    toucher->wanted_bytes = 0;
    jobs_stop(toucher->thread);
    free(toucher);
}
