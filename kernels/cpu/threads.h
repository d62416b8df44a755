/* threads.h - runs numbered tasks on a fixed team of threads. */
#pragma once

#include <stdint.h>

struct threads;

/* `thread` is below the team's size, and no two tasks run with the same one at once. */
typedef void task_function(const void *context, uint32_t task, uint32_t thread);

/* The caller counts as one of them. Returns NULL and sets errno on failure. */
struct threads *threads_start(uint32_t count);
void threads_stop(struct threads *team);

/* Returns when tasks 0 to count - 1 have all run. */
void threads_run(struct threads *team, uint32_t count, task_function *function,
                 const void *context);

/* A monotonic clock. */
int64_t cpu_now_ns(void);
