#include "engine/supervisor.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "base/log.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "engine/scheduler/memory/footprint.h"
#include "engine/scheduler/orders.h"
#include "history/history.h"

#define REAP_INTERVAL_US 2000
#define FIRST_BACKOFF_US 50000
#define MOST_BACKOFF_DOUBLINGS 7
#define MEMORY_SAMPLE_US 1000000
#define HELD_BACK_US 1000

/* A worker that finished a step, or lived this long, is replaced without a pause. */
#define SETTLED_US 10000000

/* After this many failed starts in a row, requests stop waiting for the next. */
#define STARTS_BEFORE_FAILED 3

/* A replacement that is this much slower to load than the first has hung. */
#define LOAD_TIME_FACTOR 10
#define LEAST_LOAD_TIME_US 60000000

/* Where the setup allows, the thread stays awake around the time a step is expected to end. */
#define POLL_BEFORE_US 500
#define POLL_AFTER_US 1000

/* A core that has slept is slower to plan the next step, which counts from this many
 * sequences on. Then the thread stays awake for all of a step that is not unusually long. */
#define SEQUENCES_TO_STAY_AWAKE 32
#define MOST_AWAKE_US 100000

static void enter(struct engine *engine, enum worker_phase phase, int64_t due_us)
{
    engine->phase = phase;
    engine->phase_due_us = due_us;
}

static void set_state(struct engine *engine, enum engine_state state, const struct error *reason)
{
    engine->state = state;
    if (reason)
        engine->reason = *reason;
    pthread_cond_broadcast(&engine->changed);
    const struct engine_config *config = &engine->config;
    if (config->on_state_change)
        mailbox_post_outcome(config->mailbox, config->on_state_change, config->state_context, NULL);
}

/* ---- Losing a worker */

static void explain_restart(struct engine *engine, const struct error *why)
{
    error_set(&engine->reason, ERR_UNAVAILABLE, "", "the worker on %s is restarting: %s",
              engine->config.device_name, why->message);
}

static void lose_worker(struct engine *engine, const struct error *why, int64_t now_us)
{
    engine->worker_error = *why;
    engine->worker_was_ready = engine->phase == WORKER_IDLE || engine->phase == WORKER_STEPPING;
    engine->fatal_steps += engine->phase == WORKER_STEPPING;
    worker_group_kill(&engine->workers);
    enter(engine, WORKER_DYING, now_us);
    if (!engine->worker_was_ready)
        return;
    if (now_us - engine->ready_since_us > SETTLED_US)
        engine->deaths_since_step = 0;
    explain_restart(engine, why);
    set_state(engine, ENGINE_RESTARTING, NULL);
    scheduler_lose_worker(&engine->scheduler, now_us);
    loader_lose_worker(&engine->loader, why, now_us);
}

static void give_up_waiting(struct engine *engine, const struct error *why, int64_t now_us)
{
    struct error reason = *why;
    if (engine_has_opened(engine))
        error_set(&reason, ERR_UNAVAILABLE, "", "the worker on %s does not start: %s",
                  engine->config.device_name, why->message);
    else
        orders_fail(&engine->scheduler, NULL, &reason);
    if (!engine->config.on_state_change)
        scheduler_fail_waiting(&engine->scheduler, &reason, now_us);
    set_state(engine, ENGINE_FAILED, &reason);
}

static void reap_worker(struct engine *engine, int64_t now_us)
{
    const struct engine_config *config = &engine->config;
    struct worker_exit ending;
    if (!worker_group_reap(&engine->workers, &ending)) {
        enter(engine, WORKER_DYING, now_us + REAP_INTERVAL_US);
        return;
    }
    struct error why = engine->worker_error;
    if (why.code == ERR_UNAVAILABLE) { /* All that was seen was a closed socket. */
        error_set(&why, ERR_DEVICE, "", "%s %s", config->worker_path, ending.how);
        worker_group_name_culprit(&engine->workers, &why);
    }
    if (!engine_has_opened(engine)) {
        give_up_waiting(engine, &why, now_us);
        enter(engine, WORKER_ABSENT, NEVER);
        return;
    }

    if (engine->worker_was_ready)
        explain_restart(engine, &why);
    const char *what = engine->worker_was_ready ? "died" : "did not start";
    log_error("%s: the worker %s: %s; starting another", config->device_name, what, why.message);
    history_event(config->history, EVENT_WORKER, NULL, config->device_name,
                  "The worker on %s %s: %s", config->device_name, what, why.message);
    if (!engine->worker_was_ready && ++engine->failed_starts >= STARTS_BEFORE_FAILED)
        give_up_waiting(engine, &why, now_us);
    uint32_t earlier = engine->deaths_since_step++;
    int64_t backoff_us = (int64_t)FIRST_BACKOFF_US << MIN(earlier, MOST_BACKOFF_DOUBLINGS);
    enter(engine, WORKER_ABSENT, now_us + (earlier ? backoff_us : 0));
}

/* ---- Starting one */

static bool start_worker(struct engine *engine, int64_t now_us, struct error *err)
{
    const struct engine_config *config = &engine->config;
    struct worker_setup setup = config->setup;
    if (engine_has_opened(engine)) {
        /* Loads under way have their pages already, so the pool keeps its size. */
        setup.pool_pages = engine->scheduler.pool.pages;
        setup.budget_bytes = 0;
        setup.replaces_worker = true;
    }
    enter(engine, WORKER_LOADING,
          engine_has_opened(engine) ? now_us + engine->load_limit_us : NEVER);
    return worker_group_start(&engine->workers, config, setup, engine->step_descriptor, err);
}

static bool open_pool(struct engine *engine, uint32_t pages, struct error *err)
{
    const struct engine_config *config = &engine->config;
    struct page_layout page = config->setup.device.page;
    const struct cache_shape *cache = &config->setup.device.cache.shape;
    uint32_t context = config->setup.device.limits.context, rows = config->setup.device.limits.rows;
    uint64_t needed = footprint_pages(cache, rows, context);
    /* A context of the whole pool would leave no room for a pin. */
    uint32_t for_adapters = MIN(ceiling_pages(config->adapter_fraction, pages), pages / 2);
    uint32_t lowered = footprint_longest(cache, rows, pages - for_adapters, context);
    struct size_text pool = size_text((uint64_t)pages * page.bytes);
    if (needed > pages && (!config->context_adjustable || lowered == 0))
        return fail(err, ERR_MEMORY,
                    "a request of %u tokens needs %s, but the pool on %s is %s; lower "
                    "--max-model-len, or raise --pool-size or --gpu-memory-utilization",
                    context, size_text(needed * page.bytes).text, config->device_name, pool.text);
    if (needed > pages) {
        log_info("%s: the context is %u tokens, not %u: that is what the %s pool holds beside "
                 "adapters; --max-model-len sets it",
                 config->device_name, lowered, context, pool.text);
        context = lowered;
    }
    scheduler_open(&engine->scheduler, pages, context);
    return true;
}

static bool accept_worker(struct engine *engine, const struct worker_reply *reply,
                          struct error *err)
{
    const struct engine_config *config = &engine->config;
    if (!engine_has_opened(engine)) {
        if (!open_pool(engine, reply->pool_pages, err))
            return false;
        engine->load_limit_us = MAX(reply->duration_us * LOAD_TIME_FACTOR, LEAST_LOAD_TIME_US);
    } else if (reply->pool_pages < engine->scheduler.pool.pages) {
        return fail(err, ERR_MEMORY, "the new worker's pool has %u pages of the %u needed",
                    reply->pool_pages, engine->scheduler.pool.pages);
    } else {
        engine->restarts++;
        engine->scheduler.online = true;
        log_info("%s: a new worker is ready, with pid %d", config->device_name,
                 engine->workers.shards[0].pid);
    }
    history_event(config->history, EVENT_WORKER, NULL, config->device_name,
                  "A worker started on %s in %.1f s", config->device_name,
                  (double)reply->duration_us / 1e6);
    engine->failed_starts = 0;
    engine->ready_since_us = clock_now_us();
    enter(engine, WORKER_IDLE, NEVER);
    set_state(engine, ENGINE_READY, NULL);
    return true;
}

/* ---- Steps */

static bool start_step(struct engine *engine, int64_t now_us, struct error *err)
{
    struct scheduler *scheduler = &engine->scheduler;
    if (!scheduler_next_step(scheduler, now_us))
        return true;
    enter(engine, WORKER_STEPPING, now_us + engine->config.step_timeout_us);
    batch_write_forward(&scheduler->batch, &engine->step);
    if (!worker_group_command(&engine->workers, COMMAND_FORWARD, err))
        return false;
    engine->step_started_us = clock_now_us();
    batch_write_sampling(&scheduler->batch, &engine->step);
    if (!worker_group_command(&engine->workers, COMMAND_SAMPLE, err))
        return false;
    scheduler_work_ahead(scheduler);
    return true;
}

static bool receive_reply(struct engine *engine, uint32_t shard, int64_t now_us, struct error *err)
{
    struct worker_reply reply;
    if (!worker_group_receive_step(&engine->workers, shard, err))
        return false;
    if (!worker_group_take_reply(&engine->workers, &reply))
        return true;
    if (engine->phase == WORKER_LOADING)
        return accept_worker(engine, &reply, err);
    if (engine->phase != WORKER_STEPPING)
        return fail(err, ERR_INTERNAL, "the worker answered a step that it was not given");
    scheduler_finish(&engine->scheduler, engine->step.results, now_us);
    engine->deaths_since_step = engine->fatal_steps = 0;
    engine->last_step_us = reply.duration_us;
    engine->all_steps_us += reply.duration_us;
    engine->all_exchanges_us += reply.exchange_us;
    enter(engine, WORKER_IDLE, NEVER);
    return true;
}

/* ---- The loop */

/* What the thread waits for: its wake-up, then each shard's step socket and copy socket. */
#define SOURCE_WAKE 0
#define SOURCE_STEPS(shard) (1 + 2 * (size_t)(shard))
#define SOURCE_COPIES(shard) (SOURCE_STEPS(shard) + 1)
#define SOURCE_COUNT(shards) SOURCE_STEPS(shards)

static int64_t copy_deadline(const struct engine *engine)
{
    const struct loader *loader = &engine->loader;
    return loader->unanswered ? loader->progress_us + engine->config.step_timeout_us : NEVER;
}

static bool handle_due_phase(struct engine *engine, int64_t now_us, struct error *err)
{
    switch (engine->phase) {
    case WORKER_ABSENT:
        return start_worker(engine, now_us, err);
    case WORKER_DYING:
        reap_worker(engine, now_us);
        return true;
    case WORKER_LOADING:
        return fail(err, ERR_TIMEOUT, "it was not ready after %.0f s",
                    (double)engine->load_limit_us / 1e6);
    default:
        return fail(err, ERR_TIMEOUT, "a step took more than %g s (--step-timeout)",
                    (double)engine->config.step_timeout_us / 1e6);
    }
}

/* False when the worker is lost. The next step starts before anything that can wait. */
static bool take_turn(struct engine *engine, const struct pollfd *sources, int64_t now_us,
                      struct error *err)
{
    struct loader *loader = &engine->loader;
    for (uint32_t shard = 0; shard < engine->workers.count; shard++)
        if ((sources[SOURCE_STEPS(shard)].revents && !receive_reply(engine, shard, now_us, err)) ||
            (sources[SOURCE_COPIES(shard)].revents && !loader_receive(loader, shard, now_us, err)))
            return false;
    if (now_us >= copy_deadline(engine))
        return fail(err, ERR_TIMEOUT, "an adapter's copy took more than %g s (--step-timeout)",
                    (double)engine->config.step_timeout_us / 1e6);
    if (now_us >= engine->phase_due_us && !handle_due_phase(engine, now_us, err))
        return false;

    engine->held_back = engine->phase == WORKER_IDLE && mailbox_is_behind(engine->config.mailbox);
    if (engine->phase != WORKER_IDLE || engine->held_back)
        scheduler_advance(&engine->scheduler, now_us);
    else if (!start_step(engine, now_us, err))
        return false;
    if (loader_read(loader, now_us))
        eventfd_write(engine->wake_descriptor, 1); /* Others can have the failed load's room. */
    return !engine->scheduler.online || loader_send(loader, now_us, err);
}

static void sample_memory(struct engine *engine, int64_t now_us)
{
    if (now_us < engine->sample_due_us)
        return;
    engine->sample_due_us = now_us + MEMORY_SAMPLE_US;
    const struct scheduler *scheduler = &engine->scheduler;
    const uint32_t *counts = scheduler->pool.counts;
    if (engine_has_opened(engine))
        history_memory(engine->config.history, engine->config.device_name,
                       (struct memory_sample){
                           .adapters = scheduler_bytes(scheduler, counts[PAGE_ADAPTER]),
                           .kv = scheduler_bytes(scheduler, counts[PAGE_KV]),
                           .cached = scheduler_bytes(scheduler, counts[PAGE_CACHED]),
                           .free = scheduler_bytes(scheduler, counts[PAGE_FREE]),
                       });
}

/* When the thread polls instead of sleeping. */
struct awake {
    int64_t from_us, until_us;
};

static struct awake awake_time(const struct engine *engine)
{
    int64_t started_us = engine->step_started_us, reply_us = started_us + engine->last_step_us;
    if (!engine->config.setup.polls || engine->phase != WORKER_STEPPING)
        return (struct awake){0, 0};
    if (engine->scheduler.batch.used.sequences >= SEQUENCES_TO_STAY_AWAKE)
        return (struct awake){started_us, started_us + MOST_AWAKE_US};
    return (struct awake){reply_us - POLL_BEFORE_US, reply_us + POLL_AFTER_US};
}

static void wait_for(struct pollfd *sources, nfds_t count, int64_t due_us, struct awake awake)
{
    int64_t now_us = clock_now_us();
    if (now_us >= awake.until_us)
        protocol_sleep(sources, count, due_us);
    else if (now_us < awake.from_us)
        protocol_sleep(sources, count, MIN(due_us, awake.from_us));
    else
        protocol_poll(sources, count, MIN(due_us, awake.until_us));
}

/* Waits without the lock until a source is ready or something is due. */
static void await_news(struct engine *engine, struct pollfd *sources)
{
    sources[SOURCE_WAKE] = (struct pollfd){.fd = engine->wake_descriptor, .events = POLLIN};
    for (uint32_t shard = 0; shard < engine->workers.count; shard++) {
        const struct worker_process *worker = &engine->workers.shards[shard];
        /* A starting worker explains its failure on the step socket, so the other's close waits. */
        bool copies = engine->scheduler.online && loader_listens_to(&engine->loader, shard);
        sources[SOURCE_STEPS(shard)] = (struct pollfd){.fd = worker->step_socket, .events = POLLIN};
        sources[SOURCE_COPIES(shard)] =
            (struct pollfd){.fd = copies ? worker->copy_socket : -1, .events = POLLIN};
    }
    nfds_t count = SOURCE_COUNT(engine->workers.count);
    int64_t scheduler_us = scheduler_deadline(&engine->scheduler);
    int64_t due_us = MIN(MIN(engine->phase_due_us, copy_deadline(engine)),
                         MIN(engine->sample_due_us, scheduler_us));
    if (engine->held_back)
        due_us = MIN(due_us, clock_now_us() + HELD_BACK_US);
    struct awake awake = awake_time(engine);
    pthread_mutex_unlock(&engine->lock);

    mailbox_wake(engine->config.mailbox);
    wait_for(sources, count, due_us, awake);
    eventfd_t wakes;
    if (sources[SOURCE_WAKE].revents)
        eventfd_read(engine->wake_descriptor, &wakes);

    pthread_mutex_lock(&engine->lock);
}

void *supervisor_run(void *context)
{
    struct engine *engine = context;
    struct pollfd sources[SOURCE_COUNT(MAX_SHARDS)] = {0};
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopping) {
        int64_t now_us = clock_now_us();
        struct error err;
        if (!take_turn(engine, sources, now_us, &err))
            lose_worker(engine, &err, now_us);
        sample_memory(engine, now_us);
        await_news(engine, sources);
    }
    worker_group_stop(&engine->workers);
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}
