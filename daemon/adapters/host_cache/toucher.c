#include "adapters/host_cache/toucher.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"

#define PAGES_AT_ONCE 64

struct toucher {
    const char *memory;
    struct jobs *thread;
    atomic_uint_least64_t wanted_bytes;
    uint64_t touched_bytes; /* the thread's own */
};

/* In a memfd, a read of a hole allocates its page too. The kernel is asked to fault the pages in
 * as if read, because a load may be writing them. If it can't, the load faults them in itself. */
static void touch(void *context)
{
    struct toucher *toucher = context;
    uint64_t stride = sysconf(_SC_PAGESIZE);
    for (uint64_t wanted; toucher->touched_bytes < (wanted = toucher->wanted_bytes);) {
        uint64_t pages = MIN((wanted - toucher->touched_bytes - 1) / stride + 1, PAGES_AT_ONCE);
        const char *start = toucher->memory + toucher->touched_bytes;
        madvise((void *)start, pages * stride, MADV_POPULATE_READ);
        toucher->touched_bytes += pages * stride;
    }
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
