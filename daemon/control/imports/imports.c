#include "control/imports/imports.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "control/imports/import_job.h"
#include "control/waiting.h"
#include "hub/s3/s3.h"

#define KEPT_ENDED 256
#define MOST_UNDER_WAY 1024 /* for the operator, and for each owner of requests */
#define LONGEST_WAIT_S 60

/* Requests that come this soon after a failed import on demand get its error, not a new try. */
#define FAILURE_KEPT_US 5000000

/* How often a request that waits for an import looks whether its client is still there. */
#define HANG_UP_CHECK_US 100000

/* ---- The list. All of this is with the lock held. */

static void drop_old_jobs(struct admin *admin)
{
    size_t ended = 0, kept = 0, total = admin->import_count;
    for (size_t i = 0; i < total; i++)
        ended += admin->imports[i]->ended_us != 0;
    for (size_t i = 0; i < total; i++) {
        struct import_job *job = admin->imports[i];
        if (ended > KEPT_ENDED && job->ended_us && !job->watchers) {
            import_job_free(job);
            ended--;
        } else {
            admin->imports[kept++] = job;
        }
    }
    admin->import_count = kept;
}

static size_t count_under_way(const struct admin *admin, const char *owner)
{
    size_t count = 0;
    for (size_t i = 0; i < admin->import_count; i++)
        count += !admin->imports[i]->ended_us && strcmp(admin->imports[i]->owner, owner) == 0;
    return count;
}

/* A source that is silent holds up only its own kind. */
static void queue_job(struct admin *admin, struct import_job *job)
{
    if (!import_is_remote(&job->request))
        jobs_add(admin->lanes[LANE_IMPORT], import_job_run, job);
    else if (*job->owner)
        jobs_add_for(admin->lanes[LANE_DEMAND], job->owner, import_job_run, job);
    else
        jobs_add_for(admin->lanes[LANE_DOWNLOAD], s3_is_source(job->source) ? "s3" : "hub",
                     import_job_run, job);
}

static bool start_job(struct admin *admin, struct import_job *job, struct error *err)
{
    drop_old_jobs(admin);
    if (count_under_way(admin, job->owner) >= MOST_UNDER_WAY)
        return fail(err, ERR_OVERLOADED, "%d imports are under way; wait for some", MOST_UNDER_WAY);
    snprintf(job->id, sizeof job->id, "import-%" PRIu64, ++admin->last_import);
    job->cancel = admin->stopping;
    admin->imports = array_reserve(admin->imports, &admin->import_capacity, admin->import_count + 1,
                                   sizeof *admin->imports);
    admin->imports[admin->import_count++] = job;
    queue_job(admin, job);
    return true;
}

static struct import_job *find_job(const struct admin *admin, const char *id)
{
    for (size_t i = admin->import_count; i-- > 0;)
        if (strcmp(admin->imports[i]->id, id) == 0)
            return admin->imports[i];
    return NULL;
}

static void wait_for_job(struct import_job *job, int64_t deadline_us)
{
    job->watchers++;
    while (!job->ended_us && wait_for_change(job->admin, deadline_us))
        continue;
    job->watchers--;
}

void imports_cancel_all(struct admin *admin)
{
    for (size_t i = 0; i < admin->import_count; i++)
        admin->imports[i]->cancel = true;
}

void imports_free(struct admin *admin)
{
    for (size_t i = 0; i < admin->import_count; i++)
        import_job_free(admin->imports[i]);
    free(admin->imports);
}

/* ---- Routes */

json_t *answer_start_import(const struct call *call, struct error *err)
{
    struct import_job *job = import_job_new(call, err);
    if (!job)
        return NULL;
    pthread_mutex_lock(&call->admin->lock);
    json_t *reply = start_job(call->admin, job, err) ? import_job_json(job) : NULL;
    pthread_mutex_unlock(&call->admin->lock);
    if (!reply)
        import_job_free(job);
    return reply;
}

json_t *answer_import(const struct call *call, struct error *err)
{
    const char *id = required_text(call, "id", err);
    double wait_s = 0;
    if (!id || !json_read_number(call->arguments, "wait_s", 0, LONGEST_WAIT_S, &wait_s, err))
        return NULL;
    json_t *reply = NULL;
    pthread_mutex_lock(&call->admin->lock);
    struct import_job *job = find_job(call->admin, id);
    if (job) {
        wait_for_job(job, clock_now_us() + (int64_t)(wait_s * 1e6));
        reply = import_job_json(job);
    }
    pthread_mutex_unlock(&call->admin->lock);
    if (!reply)
        error_set(err, ERR_NOT_FOUND, "id",
                  "there is no import '%.40s'; `loractl events` says what became of earlier ones",
                  id);
    return reply;
}

json_t *answer_imports(const struct call *call, struct error *err)
{
    uint32_t most_ended = UINT32_MAX, ended = 0;
    if (!json_read_count(call->arguments, "ended", 0, UINT32_MAX, &most_ended, err))
        return NULL;
    json_t *jobs = json_array();
    pthread_mutex_lock(&call->admin->lock);
    for (size_t i = call->admin->import_count; i-- > 0;)
        if (!call->admin->imports[i]->ended_us || ended++ < most_ended)
            json_array_insert_new(jobs, 0, import_job_json(call->admin->imports[i]));
    pthread_mutex_unlock(&call->admin->lock);
    return json_pack("{s:o}", "imports", jobs);
}

bool import_cancel(struct admin *admin, const char *id)
{
    pthread_mutex_lock(&admin->lock);
    struct import_job *job = find_job(admin, id);
    bool under_way = job && !job->ended_us;
    if (under_way)
        job->cancel = true;
    pthread_mutex_unlock(&admin->lock);
    return under_way;
}

/* ---- For callers that wait */

/* With the lock held. */
static struct import_job *find_job_to_join(const struct admin *admin, const struct digest *demand)
{
    for (size_t i = admin->import_count; i-- > 0;) {
        struct import_job *job = admin->imports[i];
        if (digest_equal(&job->demand, demand)) {
            bool fresh_failure = !job->result && clock_now_us() - job->ended_us < FAILURE_KEPT_US;
            return !job->ended_us || fresh_failure ? job : NULL;
        }
    }
    return NULL;
}

bool name_is_in_catalog(struct admin *admin, const char *name)
{
    struct adapter_list versions;
    bool found = catalog_versions(admin->service->catalog, name, &versions, NULL);
    adapter_list_free(&versions);
    return found;
}

static bool await_result(struct import_job *job, struct error *err)
{
    wait_for_job(job, NO_DEADLINE);
    if (!job->ended_us)
        return fail(err, ERR_UNAVAILABLE, "lorad is shutting down");
    *err = job->error;
    return job->result != NULL;
}

/* The guard keeps it from replacing a version that an operator adds meanwhile. */
static struct import_job *job_for(struct admin *admin, const char *name, const char *source,
                                  enum import_origin origin, bool replaces, struct error *err)
{
    struct call call = {admin, admin->service,
                        .arguments = json_pack("{s:s, s:s, s:o}", "name", name, "path", source,
                                               "expected_version",
                                               replaces ? json_null() : json_integer(0))};
    struct import_job *job = import_job_new(&call, err);
    json_decref(call.arguments);
    if (!job)
        return NULL;
    job->request.origin = origin;
    job->request.intent = replaces ? IMPORT_FORCE : IMPORT_ADD;
    return job;
}

json_t *import_and_wait(struct admin *admin, const char *name, const char *source, bool replaces,
                        struct error *err)
{
    struct import_job *job = job_for(admin, name, source, IMPORT_PATH_OR_HUB, replaces, err);
    if (!job)
        return NULL;
    pthread_mutex_lock(&admin->lock);
    bool started = start_job(admin, job, err);
    json_t *result = started && await_result(job, err) ? json_deep_copy(job->result) : NULL;
    pthread_mutex_unlock(&admin->lock);
    if (!started)
        import_job_free(job);
    return result;
}

/* With the token in it, one caller's failure is never given to another who might succeed. */
static struct digest demand_digest(const struct demand *demand)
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
static bool await_demand(struct import_job *job, const struct demand *demand, struct error *err)
{
    while (!job->ended_us && !job->admin->stopping && !*demand->given_up)
        wait_for_job(job, clock_now_us() + HANG_UP_CHECK_US);
    if (job->ended_us || job->admin->stopping)
        return await_result(job, err);
    if (!job->watchers && !job->has_begun) {
        job->cancel = true;
        job->demand = (struct digest){0}; /* so that nobody joins it */
    }
    return fail(err, ERR_CANCELLED, HUNG_UP_MESSAGE);
}

bool admin_import_on_demand(struct admin *admin, const struct demand *demand, struct error *err)
{
    if (name_is_in_catalog(admin, demand->name))
        return true;
    struct import_job *own = job_for(admin, demand->name, demand->source,
                                     demand->is_local ? IMPORT_PATH : IMPORT_HUB, false, err);
    if (!own)
        return false;
    own->demand = demand_digest(demand);
    snprintf(own->owner, sizeof own->owner, "%s", demand->owner);
    own->request.on_demand = true;
    own->request.token = own->token = xstrdup(demand->token);

    pthread_mutex_lock(&admin->lock);
    struct import_job *job = find_job_to_join(admin, &own->demand);
    bool started = !job && start_job(admin, own, err);
    bool ok = (job || started) && await_demand(started ? own : job, demand, err);
    pthread_mutex_unlock(&admin->lock);
    if (!started)
        import_job_free(own);
    return ok || name_is_in_catalog(admin, demand->name);
}
