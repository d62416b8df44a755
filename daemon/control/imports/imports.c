#include "control/imports/imports.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "control/imports/import_job.h"
#include "control/names/changes.h"
#include "control/requests.h"
#include "control/state.h"
#include "control/waiting.h"
#include "hub/s3/s3.h"

#define KEPT_ENDED 256
#define MOST_UNDER_WAY 1024 /* for the operator, and for each owner of requests */

/* Requests that come this soon after a failed import on demand get its error, not a new try. */
#define FAILURE_KEPT_US 5000000

/* How often a request that waits for an import looks whether its client is still there. */
#define HANG_UP_CHECK_US 100000

/* ---- The list. All of this is with the lock held. */

static void drop_old_jobs(struct control *control)
{
    size_t ended = 0, kept = 0, total = control->import_count;
    for (size_t i = 0; i < total; i++)
        ended += control->imports[i]->status.ended_us != 0;
    for (size_t i = 0; i < total; i++) {
        struct import_job *job = control->imports[i];
        if (ended > KEPT_ENDED && job->status.ended_us && !job->watchers) {
            import_job_free(job);
            ended--;
        } else {
            control->imports[kept++] = job;
        }
    }
    control->import_count = kept;
}

static size_t count_under_way(const struct control *control, const char *owner)
{
    size_t count = 0;
    for (size_t i = 0; i < control->import_count; i++)
        count +=
            !control->imports[i]->status.ended_us && strcmp(control->imports[i]->owner, owner) == 0;
    return count;
}

/* Each kind of source has its own threads, so that one that does not answer delays no other. */
static void queue_job(struct control *control, struct import_job *job)
{
    if (!import_is_remote(&job->request))
        jobs_add(control->lanes[LANE_IMPORT], import_job_run, job);
    else if (*job->owner)
        jobs_add_for(control->lanes[LANE_DEMAND], job->owner, import_job_run, job);
    else
        jobs_add_for(control->lanes[LANE_DOWNLOAD], s3_is_source(job->status.source) ? "s3" : "hub",
                     import_job_run, job);
}

static bool start_job(struct control *control, struct import_job *job, struct error *err)
{
    drop_old_jobs(control);
    if (count_under_way(control, job->owner) >= MOST_UNDER_WAY)
        return fail(err, ERR_OVERLOADED, "%d imports are under way; wait for some", MOST_UNDER_WAY);
    snprintf(job->status.id, sizeof job->status.id, "import-%" PRIu64, ++control->last_import);
    job->cancel = control->stopping;
    control->imports = array_reserve(control->imports, &control->import_capacity,
                                     control->import_count + 1, sizeof *control->imports);
    control->imports[control->import_count++] = job;
    queue_job(control, job);
    return true;
}

static struct import_job *find_job(const struct control *control, const char *id)
{
    for (size_t i = control->import_count; i-- > 0;)
        if (strcmp(control->imports[i]->status.id, id) == 0)
            return control->imports[i];
    return NULL;
}

static void wait_for_job(struct import_job *job, int64_t deadline_us)
{
    job->watchers++;
    while (!job->status.ended_us && wait_for_change(job->control, deadline_us))
        continue;
    job->watchers--;
}

void imports_cancel_all(struct control *control)
{
    for (size_t i = 0; i < control->import_count; i++)
        control->imports[i]->cancel = true;
}

void imports_free(struct control *control)
{
    for (size_t i = 0; i < control->import_count; i++)
        import_job_free(control->imports[i]);
    free(control->imports);
}

/* ---- For the operator */

bool import_start(struct control *control, const struct import_order *order, import_reader *read,
                  void *context, struct error *err)
{
    struct import_job *job = import_job_new(control, order, err);
    if (!job)
        return false;
    pthread_mutex_lock(&control->lock);
    bool started = start_job(control, job, err);
    if (started)
        read(context, &job->status);
    pthread_mutex_unlock(&control->lock);
    if (!started)
        import_job_free(job);
    return started;
}

bool import_watch(struct control *control, const char *id, int64_t wait_us, import_reader *read,
                  void *context)
{
    pthread_mutex_lock(&control->lock);
    struct import_job *job = find_job(control, id);
    if (job) {
        wait_for_job(job, clock_now_us() + wait_us);
        read(context, &job->status);
    }
    pthread_mutex_unlock(&control->lock);
    return job != NULL;
}

void imports_list(struct control *control, uint32_t most_ended, import_reader *read, void *context)
{
    uint32_t ended = 0;
    pthread_mutex_lock(&control->lock);
    for (size_t i = control->import_count; i-- > 0;)
        if (!control->imports[i]->status.ended_us || ended++ < most_ended)
            read(context, &control->imports[i]->status);
    pthread_mutex_unlock(&control->lock);
}

bool import_cancel(struct control *control, const char *id)
{
    pthread_mutex_lock(&control->lock);
    struct import_job *job = find_job(control, id);
    bool under_way = job && !job->status.ended_us;
    if (under_way)
        job->cancel = true;
    pthread_mutex_unlock(&control->lock);
    return under_way;
}

/* ---- For callers that wait */

/* With the lock held. */
static struct import_job *find_job_to_join(const struct control *control,
                                           const struct digest *demand)
{
    for (size_t i = control->import_count; i-- > 0;) {
        struct import_job *job = control->imports[i];
        if (digest_equal(&job->demand, demand)) {
            bool fresh_failure =
                !job->status.succeeded && clock_now_us() - job->status.ended_us < FAILURE_KEPT_US;
            return !job->status.ended_us || fresh_failure ? job : NULL;
        }
    }
    return NULL;
}

bool name_is_in_catalog(struct control *control, const char *name)
{
    struct adapter_list versions;
    bool found = catalog_versions(control->catalog, name, &versions, NULL);
    adapter_list_free(&versions);
    return found;
}

static bool await_result(struct import_job *job, struct error *err)
{
    wait_for_job(job, NO_DEADLINE);
    if (!job->status.ended_us)
        return fail(err, ERR_UNAVAILABLE, "lorad is shutting down");
    *err = job->status.error;
    return job->status.succeeded;
}

/* Expecting no live version keeps it from replacing one that an operator adds meanwhile. */
static struct import_job *job_for(struct control *control, const char *name, const char *source,
                                  enum import_origin origin, bool replaces, struct error *err)
{
    struct import_order order = {
        .name = name,
        .source = source,
        .origin = origin,
        .intent = replaces ? IMPORT_FORCE : IMPORT_ADD,
        .expected_live = replaces ? ANY_VERSION : 0,
    };
    return import_job_new(control, &order, err);
}

static bool promote_version(struct control *control, const char *name, uint32_t number,
                            struct error *err)
{
    char *label = xasprintf("%s@%u", name, number);
    struct name_order order = {label, ANY_VERSION, DEFAULT_TIMEOUT_US, .share = 1};
    bool ok = name_promote(control, &order, NULL, err);
    free(label);
    return ok;
}

bool import_and_promote(struct control *control, const char *name, const char *source,
                        bool replaces, uint32_t *number, struct error *err)
{
    struct import_job *job = job_for(control, name, source, IMPORT_PATH_OR_HUB, replaces, err);
    if (!job)
        return false;
    job->request.number = *number;
    pthread_mutex_lock(&control->lock);
    bool started = start_job(control, job, err);
    bool ok = started && await_result(job, err);
    bool live = job->status.result.live;
    *number = job->status.result.number;
    pthread_mutex_unlock(&control->lock);
    if (!started)
        import_job_free(job);

    /* Content that the name has had before is not a new version, so the import left it as it was.
     */
    return ok && (live || promote_version(control, name, *number, err));
}

/* Requests with equal digests share an import. It covers the token, so that one caller's failure is
 * never given to another who might succeed. */
static struct digest demand_digest(const struct import_demand *demand)
{
    const char *texts[] = {demand->name, demand->source, demand->token};
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, &demand->is_local, sizeof demand->is_local);
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        hasher_add(hasher, texts[i], strlen(texts[i]) + 1);
    return hasher_finish(hasher);
}

/* A download that has begun goes on, so that a client whose time-out is shorter gets there by
 * trying again. */
static bool await_demand(struct import_job *job, const struct import_demand *demand,
                         struct error *err)
{
    while (!job->status.ended_us && !job->control->stopping && !*demand->given_up)
        wait_for_job(job, clock_now_us() + HANG_UP_CHECK_US);
    if (job->status.ended_us || job->control->stopping)
        return await_result(job, err);
    if (!job->watchers && !job->has_begun) {
        job->cancel = true;
        job->demand = (struct digest){0}; /* so that nobody joins it */
    }
    return fail(err, ERR_CANCELLED, "the client hung up");
}

bool control_import_on_demand(struct control *control, const struct import_demand *demand,
                              struct error *err)
{
    if (name_is_in_catalog(control, demand->name))
        return true;
    struct import_job *own = job_for(control, demand->name, demand->source,
                                     demand->is_local ? IMPORT_PATH : IMPORT_HUB, false, err);
    if (!own)
        return false;
    own->demand = demand_digest(demand);
    snprintf(own->owner, sizeof own->owner, "%s", demand->owner);
    own->request.on_demand = true;
    own->request.token = own->token = xstrdup(demand->token);

    pthread_mutex_lock(&control->lock);
    struct import_job *job = find_job_to_join(control, &own->demand);
    bool started = !job && start_job(control, own, err);
    bool ok = (job || started) && await_demand(started ? own : job, demand, err);
    pthread_mutex_unlock(&control->lock);
    if (!started)
        import_job_free(own);
    return ok || name_is_in_catalog(control, demand->name);
}
