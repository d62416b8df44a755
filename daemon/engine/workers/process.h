/* process.h - one worker as a child process, with the descriptors of protocol/protocol.h. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

struct worker_process {
    pid_t pid; /* 0 once reaped */
    int step_socket;
    int copy_socket;
};

#define NO_WORKER_PROCESS ((struct worker_process){.step_socket = -1, .copy_socket = -1})

/* The descriptors of what it maps. */
struct worker_memory {
    int step;
    int host_cache;
    int exchange;
};

/* In its own process group, so that a terminal's Ctrl-C reaches only lorad, which drains. */
bool worker_process_spawn(struct worker_process *process, const char *path,
                          struct worker_memory memory, struct error *err);

/* Both close the sockets, at which a sound worker exits. It must still be reaped. */
void worker_process_hang_up(struct worker_process *process);
void worker_process_kill(struct worker_process *process);

/* True once it is gone, and its device memory with it. `how` then completes "the worker ...". */
struct worker_exit {
    char how[96];
};
bool worker_process_reap(struct worker_process *process, struct worker_exit *out);
