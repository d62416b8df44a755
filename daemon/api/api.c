#include "api/api.h"

#include <event2/event.h>
#include <stdlib.h>

#include "api/access/redaction.h"
#include "base/json/size.h"
#include "base/memory.h"
#include "base/os/actor.h"
#include "base/os/jobs.h"
#include "engine/replicas/replicas.h"

/* Several even on one core, so that a long prompt does not keep the short ones waiting. */
#define FEWEST_THREADS 4
#define MOST_THREADS 16

/* Work waits only behind that of its own class. */
static const struct {
    const char *name;
    uint64_t most_bytes;
} work_classes[WORK_CLASSES] = {
    {"api", QUICK_WORK_BYTES},
    {"api-medium", 256 * KIB},
    {"api-large", UINT64_MAX},
};

struct api *api_new(struct event_base *events, struct access_rules access,
                    int64_t client_timeout_us, http_handler *handler, void *context)
{
    unsigned cores = jobs_core_count(), threads = MIN(MAX(cores, FEWEST_THREADS), MOST_THREADS);
    struct api *api = xmalloc(sizeof *api);
    *api = (struct api){
        .events = events,
        .http = http_new(events, client_timeout_us, handler, context),
        .access = access,
    };
    for (size_t i = 0; i < WORK_CLASSES; i++)
        api->jobs[i] = jobs_start(work_classes[i].name, threads);
    api->adapter_jobs = jobs_start("api-adapters", 2 * threads); /* One owner gets half. */
    return api;
}

void api_free(struct api *api)
{
    http_free(api->http);
    for (size_t i = 0; i < WORK_CLASSES; i++)
        jobs_stop(api->jobs[i]);
    jobs_stop(api->adapter_jobs);
    free(api);
}

static bool check_running(const struct api *api, struct error *err)
{
    return !api->stopping || fail(err, ERR_UNAVAILABLE, "lorad is shutting down");
}

bool api_check_ready(const struct api *api, struct error *err)
{
    if (!check_running(api, err))
        return false;
    if (!api->replicas)
        return fail(err, ERR_UNAVAILABLE, "lorad is starting; /health says 200 once it is ready");
    return replicas_can_serve(api->replicas, err);
}

/* ---- Work off the loop */

struct task {
    struct api *api;
    struct event *finished;
    void (*work)(void *context);
    void (*done)(void *context);
    void *context;
    struct actor actor;
};

static void run_task(void *context)
{
    struct task *task = context;
    task->work(task->context);
    event_active(task->finished, EV_TIMEOUT, 0);
}

static void finish_task(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    struct task *task = context;
    task->api->tasks--;
    struct actor before = actor_set(task->actor);
    task->done(task->context);
    actor_set(before);
    event_free(task->finished);
    free(task);
}

struct jobs *api_jobs_for_size(const struct api *api, uint64_t size_bytes)
{
    size_t index = 0;
    while (size_bytes > work_classes[index].most_bytes)
        index++;
    return api->jobs[index];
}

void api_run_for(struct api *api, struct jobs *jobs, const char *owner, void (*work)(void *context),
                 void (*done)(void *context), void *context)
{
    struct task *task = xmalloc(sizeof *task);
    *task = (struct task){
        api, evtimer_new(api->events, finish_task, task), work, done, context, actor_current()};
    api->tasks++;
    jobs_add_for(jobs, owner, run_task, task);
}

void api_run_on(struct api *api, struct jobs *jobs, void (*work)(void *context),
                void (*done)(void *context), void *context)
{
    api_run_for(api, jobs, "", work, done, context);
}

void api_run_sized(struct api *api, uint64_t size_bytes, void (*work)(void *context),
                   void (*done)(void *context), void *context)
{
    api_run_on(api, api_jobs_for_size(api, size_bytes), work, done, context);
}

bool api_check_wanted(const struct api *api, const struct exchange *exchange, struct error *err)
{
    if (exchange->hung_up)
        return fail(err, ERR_CANCELLED, HUNG_UP_MESSAGE);
    return check_running(api, err);
}

/* ---- Bodies and errors */

json_t *api_parse_body(const struct exchange *exchange, struct error *err)
{
    const char *text = buffer_text(&exchange->body), *what = "the request's body";
    size_t length = exchange->body.length;
    if (!json_check_values(json_count_values(text, length), MAX_REQUEST_VALUES, what, err))
        return NULL;
    json_t *body = json_parse_exact(text, length, what, err);
    if (!body || json_is_object(body))
        return body;
    json_decref(body);
    error_set(err, ERR_INVALID, "", "the request's body must be a JSON object");
    return NULL;
}

void api_redact_error(const struct api *api, const struct exchange *exchange, struct error *err)
{
    error_redact(&exchange->caller, api->replicas && !api->stopping, err);
}
