/* wild_page.c - preloaded into a worker, it points a step's KV far outside the pool, so that the
 * kernels make a real illegal access.
 *
 * That happens once each time the file that WILD_PAGE_FILE names is created, and in every step that
 * has the tokens of POISON in a row. If a folder of that name is created instead, it happens in
 * every step of each worker whose pid is not a file in it.
 */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "protocol/protocol.h"
#include "protocol/step_memory.h"

/* Terabytes away, with the tests' pages. */
#define WILD_PAGE (1U << 28)

static const uint32_t POISON[] = {201, 13, 202, 17, 203};

static struct step step;

static void map_step(const struct step_limits *limits)
{
    void *memory = mmap(NULL, step_memory_bytes(limits), PROT_READ | PROT_WRITE, MAP_SHARED,
                        WORKER_STEP_MEMORY, 0);
    if (memory == MAP_FAILED)
        abort();
    step = step_in_memory(memory, limits);
}

static bool is_left_out_of(const char *folder)
{
    char own[PATH_MAX];
    snprintf(own, sizeof own, "%s/%d", folder, getpid());
    return access(own, F_OK) != 0;
}

static bool is_doomed(void)
{
    const char *path = getenv("WILD_PAGE_FILE");
    return (path && (unlink(path) == 0 || (errno == EISDIR && is_left_out_of(path)))) ||
           memmem(step.tokens, step.counts->rows * sizeof *step.tokens, POISON, sizeof POISON);
}

ssize_t recv(int socket, void *message, size_t size_bytes, int flags)
{
    ssize_t got =
        ((__typeof__(recv) *)dlsym(RTLD_NEXT, "recv"))(socket, message, size_bytes, flags);
    if (socket != WORKER_STEP_SOCKET)
        return got;
    if (got == sizeof(struct worker_setup))
        map_step(&((const struct worker_setup *)message)->device.limits);
    else if (step.counts && got == sizeof(enum worker_command) &&
             *(const enum worker_command *)message == COMMAND_FORWARD && is_doomed())
        step.page_ids[step.sequences[0].first_page_id] = WILD_PAGE;
    return got;
}
