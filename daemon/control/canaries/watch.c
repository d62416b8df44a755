#include "control/canaries/watch.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/os/actor.h"
#include "base/os/clock.h"
#include "control/state.h"
#include "control/waiting.h"

#define SAVE_EVERY_US 10000000

/* Only watch_patrol frees one, so that may use it without the lock, to read its name. */
struct watched {
    int64_t since_ms;
    struct evidence evidence;
    bool unsaved;
    bool warned; /* that the guard could not end it */
    char name[];
};

struct watch {
    struct catalog *catalog;
    int64_t saved_us;
    pthread_mutex_t lock;
    struct table trials; /* by name */
};

/* Call it holding the lock. NULL if the name has had a later trial. */
static struct watched *find_trial(struct watch *watch, const char *name, int64_t since_ms)
{
    size_t length = strlen(name);
    struct watched *watched = table_get(&watch->trials, name, length);
    if (!watched) {
        watched = xcalloc(1, sizeof *watched + length + 1);
        watched->since_ms = INT64_MIN;
        memcpy(watched->name, name, length + 1);
        table_put(&watch->trials, watched->name, length, watched);
    }
    if (watched->since_ms < since_ms) {
        memset(watched, 0, offsetof(struct watched, name));
        watched->since_ms = since_ms;
        watched->evidence.format = EVIDENCE_FORMAT;
    }
    return watched->since_ms == since_ms ? watched : NULL;
}

/* The caller frees the array, which ends with NULL. */
static struct watched **list_trials(struct watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    struct watched **all = xcalloc(watch->trials.count + 1, sizeof(struct watched *));
    for (size_t i = 0, cursor = 0; i < watch->trials.count; i++)
        all[i] = table_next(&watch->trials, &cursor);
    pthread_mutex_unlock(&watch->lock);
    return all;
}

/* ---- Across restarts */

static void take_up(void *watch, const char *name, int64_t since_ms, const void *bytes,
                    size_t size_bytes)
{
    uint32_t format = EVIDENCE_FORMAT;
    if (size_bytes == sizeof(struct evidence) && memcmp(bytes, &format, sizeof format) == 0)
        memcpy(&find_trial(watch, name, since_ms)->evidence, bytes, size_bytes);
}

struct watch *watch_open(struct catalog *catalog)
{
    struct watch *watch = xcalloc(1, sizeof *watch);
    watch->catalog = catalog;
    watch->saved_us = clock_now_us();
    pthread_mutex_init(&watch->lock, NULL);
    struct error err;
    if (!catalog_each_evidence(catalog, take_up, watch, &err))
        log_warning("the canaries' comparisons start afresh: %s", err.message);
    return watch;
}

static void save(struct watch *watch, struct watched *watched)
{
    pthread_mutex_lock(&watch->lock);
    struct watched copy = *watched;
    watched->unsaved = false;
    pthread_mutex_unlock(&watch->lock);
    struct error err;
    if (copy.unsaved && !catalog_save_evidence(watch->catalog, watched->name, copy.since_ms,
                                               &copy.evidence, sizeof copy.evidence, &err))
        log_warning("could not save the comparison of '%s': %s", watched->name, err.message);
}

void watch_close(struct watch *watch)
{
    size_t cursor = 0;
    for (struct watched *watched; (watched = table_next(&watch->trials, &cursor));) {
        save(watch, watched);
        free(watched);
    }
    table_free(&watch->trials);
    pthread_mutex_destroy(&watch->lock);
    free(watch);
}

/* ---- Requests, and the comparison */

void watch_note(struct watch *watch, const struct draw *draw, const struct observation *observation)
{
    pthread_mutex_lock(&watch->lock);
    struct watched *watched = find_trial(watch, draw->name, draw->since_ms);
    if (watched) {
        evidence_add(&watched->evidence, draw, observation);
        watched->unsaved = true;
    }
    pthread_mutex_unlock(&watch->lock);
}

json_t *watch_comparison(struct watch *watch, const char *name)
{
    struct trial trial;
    if (!catalog_trial(watch->catalog, name, &trial))
        return json_null();
    struct arm live = {0}, canary = {0};
    pthread_mutex_lock(&watch->lock);
    const struct watched *watched = table_get(&watch->trials, name, strlen(name));
    if (watched && watched->since_ms == trial.since_ms) {
        live = watched->evidence.live;
        canary = watched->evidence.canary;
    }
    pthread_mutex_unlock(&watch->lock);
    return json_pack("{s:o, s:o, s:o}", "since_ms",
                     trial.since_ms ? json_integer(trial.since_ms) : json_null(), "live",
                     arm_json(&live, trial.live), "canary", arm_json(&canary, trial.canary));
}

/* ---- The guard */

static bool is_running(struct watch *watch, const char *name, int64_t since_ms, struct trial *trial)
{
    return catalog_trial(watch->catalog, name, trial) && trial->since_ms == since_ms;
}

/* The claim keeps the canary from ending in the middle of a command: a rollback that was meant for
 * it would move the live version. While a command has the claim, this waits for the next patrol. */
static bool end_canary(struct control *control, const char *name, int64_t since_ms,
                       const char *reason, struct error *err)
{
    if (!name_claim(control, name, 0, err))
        return true;
    struct trial trial;
    struct actor before = actor_set(actor_named("guard"));
    bool ok = !is_running(control->watch, name, since_ms, &trial) || !trial.guarded ||
              catalog_end_by_guard(control->catalog, name, reason, err);
    actor_set(before);
    name_give_up(control, name);
    return ok;
}

/* False if the trial is over, and then `watched` has been freed. */
static bool judge(struct control *control, struct watched *watched)
{
    struct watch *watch = control->watch;
    struct trial trial;
    pthread_mutex_lock(&watch->lock);
    int64_t since_ms = watched->since_ms;
    if (!is_running(watch, watched->name, since_ms, &trial)) {
        free(table_remove(&watch->trials, watched->name, strlen(watched->name)));
        pthread_mutex_unlock(&watch->lock);
        return false;
    }
    char *reason = trial.guarded ? evidence_verdict(&watched->evidence, clock_wall_ms()) : NULL;
    pthread_mutex_unlock(&watch->lock);

    struct error err;
    if (reason && !end_canary(control, watched->name, since_ms, reason, &err)) {
        pthread_mutex_lock(&watch->lock);
        bool warned = watched->warned;
        watched->warned = true;
        pthread_mutex_unlock(&watch->lock);
        if (!warned)
            log_warning("the guard could not end the canary of '%s', and keeps trying: %s",
                        watched->name, err.message);
    }
    free(reason);
    return true;
}

void watch_patrol(struct control *control)
{
    struct watch *watch = control->watch;
    bool saves = clock_now_us() - watch->saved_us >= SAVE_EVERY_US;
    if (saves)
        watch->saved_us = clock_now_us();
    struct watched **all = list_trials(watch);
    for (struct watched **watched = all; *watched; watched++)
        if (judge(control, *watched) && saves)
            save(watch, *watched);
    free(all);
}
