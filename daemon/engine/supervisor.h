/* supervisor.h - the engine's thread, which keeps a worker alive and fed, and its state.
 *
 * One lock covers the whole engine. The thread holds it except while it waits, and it waits
 * through every step, so callers never wait for one. They only queue work, end requests that are in
 * no step, and read; the thread alone talks to the worker. With several shards, "the worker" is
 * their whole group.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "engine/engine.h"
#include "engine/loader.h"
#include "engine/scheduler/scheduler.h"
#include "engine/workers/group.h"

/*   ABSENT -> LOADING -> IDLE <-> STEPPING, and from the last three -> DYING -> ABSENT */
enum worker_phase {
    WORKER_ABSENT,
    WORKER_LOADING,
    WORKER_IDLE,
    WORKER_STEPPING,
    WORKER_DYING, /* killed, but it may still hold the device's memory */
};

struct engine {
    struct engine_config config;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed; /* the state */
    int wake_descriptor;
    bool draining;
    bool stopping;

    enum engine_state state; /* never ENGINE_DRAINING */
    struct error reason;
    struct scheduler scheduler;
    struct loader loader;

    int step_descriptor;
    void *step_memory;
    struct step step;

    struct worker_group workers;
    enum worker_phase phase;
    int64_t phase_due_us;
    int64_t step_started_us;
    int64_t last_step_us; /* how long the worker took over the step before */
    int64_t all_steps_us;
    int64_t all_exchanges_us;
    struct error worker_error; /* why it is dying */
    bool worker_was_ready;
    uint32_t restarts;
    uint32_t failed_starts;     /* in a row */
    uint32_t deaths_since_step; /* sets the back-off */
    uint32_t fatal_steps;       /* in a row */
    int64_t ready_since_us;
    int64_t load_limit_us;
    int64_t sample_due_us;
    bool held_back; /* from a step, until the event loop catches up */
};

/* The thread's body. It returns once `stopping` is set and the worker is gone. */
void *supervisor_run(void *context);

/* Whether a worker has ever been ready. */
static inline bool engine_has_opened(const struct engine *engine)
{
    return engine->scheduler.pool.pages > 0;
}
