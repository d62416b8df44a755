#include "control/waiting.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "control/state.h"

bool wait_for_change(struct control *control, int64_t deadline_us)
{
    if (control->stopping)
        return false;
    if (deadline_us == NO_DEADLINE)
        return pthread_cond_wait(&control->changed, &control->lock) == 0;
    struct timespec deadline = {deadline_us / 1000000, deadline_us % 1000000 * 1000};
    return pthread_cond_clockwait(&control->changed, &control->lock, CLOCK_MONOTONIC, &deadline) ==
           0;
}

static bool fail_waiting(const struct control *control, const char *what, struct error *err)
{
    if (control->stopping)
        return fail(err, ERR_UNAVAILABLE, "lorad is shutting down");
    return fail(err, ERR_TIMEOUT, "gave up waiting for %s; `loractl why` may say more", what);
}

/* ---- Outcomes */

void *outcome_new(struct control *control, size_t size_bytes)
{
    struct outcome *outcome = xcalloc(1, size_bytes);
    outcome->control = control;
    outcome->holders = 2;
    return outcome;
}

void outcome_release(struct outcome *outcome)
{
    pthread_mutex_lock(&outcome->control->lock);
    bool last = --outcome->holders == 0;
    pthread_mutex_unlock(&outcome->control->lock);
    if (last)
        free(outcome);
}

void outcome_report(void *context, const struct error *err)
{
    struct outcome *outcome = context;
    pthread_mutex_lock(&outcome->control->lock);
    outcome->known = true;
    if (err)
        outcome->error = *err;
    pthread_cond_broadcast(&outcome->control->changed);
    pthread_mutex_unlock(&outcome->control->lock);
    outcome_release(outcome);
}

bool outcome_wait(struct outcome *outcome, int64_t deadline_us, struct error *err)
{
    struct control *control = outcome->control;
    pthread_mutex_lock(&control->lock);
    while (!outcome->known && wait_for_change(control, deadline_us))
        continue;
    bool known = outcome->known;
    pthread_mutex_unlock(&control->lock);
    if (!known)
        return fail_waiting(control, "the work to finish", err);
    if (outcome->error.code)
        *err = outcome->error;
    return !outcome->error.code;
}

bool outcome_finish(struct outcome *outcome, struct error *err)
{
    bool ok = outcome_wait(outcome, NO_DEADLINE, err); /* The engine keeps the deadline. */
    outcome_release(outcome);
    return ok;
}

/* ---- The engines and the host cache */

static struct outcome *start_on(struct control *control, uint64_t which,
                                struct engine_command command)
{
    struct outcome *outcome = outcome_new(control, sizeof *outcome);
    replicas_command(control->tiers.replicas, which, &command, outcome_report, outcome);
    return outcome;
}

struct outcome *command_start(struct control *control, struct engine_command command)
{
    return start_on(control, ALL_REPLICAS, command);
}

bool command_run_on(struct control *control, uint64_t which, struct engine_command command,
                    struct error *err)
{
    return outcome_finish(start_on(control, which, command), err);
}

bool command_run(struct control *control, struct engine_command command, struct error *err)
{
    return outcome_finish(command_start(control, command), err);
}

static void on_host_load(void *context, struct content *content, const uint32_t *pages,
                         const struct error *err)
{
    struct outcome *outcome = context;
    if (pages)
        host_cache_release(outcome->control->tiers.host_cache, content);
    outcome_report(outcome, err);
}

bool load_to_host(struct control *control, struct content *content, int64_t timeout_us,
                  struct error *err)
{
    struct outcome *outcome = outcome_new(control, sizeof *outcome);
    host_cache_acquire(control->tiers.host_cache, content, on_host_load, outcome);
    bool ok = outcome_wait(outcome, clock_now_us() + timeout_us, err);
    outcome_release(outcome);
    return ok;
}

/* ---- Claims */

bool name_claim(struct control *control, const char *name, int64_t timeout_us, struct error *err)
{
    int64_t deadline_us = clock_now_us() + timeout_us;
    size_t length = strlen(name);
    pthread_mutex_lock(&control->lock);
    while (table_get(&control->claims, name, length) && wait_for_change(control, deadline_us))
        continue;
    bool vacant = !table_get(&control->claims, name, length);
    if (vacant)
        table_put(&control->claims, name, length, control);
    pthread_mutex_unlock(&control->lock);
    return vacant || fail_waiting(control, "another command that is changing this name", err);
}

void name_give_up(struct control *control, const char *name)
{
    pthread_mutex_lock(&control->lock);
    table_remove(&control->claims, name, strlen(name));
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->lock);
}
