/* engine.c - the engine's front: what other threads call, and how the scheduler's news gets out. */
#include "engine/engine.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "adapters/content.h"
#include "adapters/host_cache/host_cache.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "engine/scheduler/orders.h"
#include "engine/supervisor.h"
#include "history/history.h"
#include "protocol/step_memory.h"

/* About where a step's time turns from reading the weights to computing its rows. */
#define GPU_DRAFT_ROWS 64
#define CPU_DRAFT_ROWS 20

/* ---- The scheduler's hooks, called with the lock held */

static void on_retain(struct content *content)
{
    content_hold(content);
}

static unsigned role_of(const struct content *content)
{
    return content_role(content);
}

static void on_load(void *context, struct resident *resident)
{
    struct engine *engine = context;
    loader_add(&engine->loader, resident);
}

static bool on_prefetch(void *context, const struct resident *resident)
{
    const struct engine *engine = context;
    return host_cache_prefetch(engine->config.host_cache, resident->facts.content);
}

static void on_evicted(void *context, const struct resident *resident, enum eviction_reason reason)
{
    static const char *const reasons[] = {
        [EVICTED_FOR_ADAPTER] = "to make room for another adapter",
        [EVICTED_FOR_KV] = "to make room for KV pages",
        [EVICTED_BY_COMMAND] = "on command",
        [EVICTED_BY_FRACTION] = "to fit the adapter memory fraction",
        [EVICTED_WITH_WORKER] = "when its worker died",
    };
    const struct engine_config *config = &((struct engine *)context)->config;
    history_event(config->history, EVENT_EVICT, resident->facts.content, config->device_name,
                  "Evicted from %s %s, after %.1f s idle", config->device_name, reasons[reason],
                  (double)(clock_now_us() - resident->used_us) / 1e6);
}

static void on_report(void *context, const struct sequence *sequence,
                      const struct request_event *event)
{
    struct engine *engine = context;
    struct request_event signed_event = *event;
    struct request_end end;
    if (event->kind == REQUEST_END) {
        end = *event->end;
        end.replica = engine->config.device_name;
        signed_event.end = &end;
    }
    mailbox_post_event(engine->config.mailbox, sequence->listener, sequence->context,
                       &signed_event);
}

static void on_order_done(void *context, const struct order *order, const struct error *err)
{
    struct engine *engine = context;
    if (order->listener)
        mailbox_post_outcome(engine->config.mailbox, order->listener, order->context, err);
}

/* Attention takes two multiplications for each query element and token of context, and does them at
 * less than half the speed of the projections. */
static uint32_t row_context(const struct model_shape *shape)
{
    uint64_t queries = (uint64_t)shape->heads * shape->head_dim;
    uint64_t keys = (uint64_t)shape->kv_heads * shape->head_dim;
    uint64_t weights = shape->hidden * (2 * queries + 2 * keys + 3ULL * shape->intermediate);
    return weights / (5 * queries);
}

/* ---- Life */

static void init_scheduler(struct engine *engine)
{
    const struct engine_config *config = &engine->config;
    struct scheduler_config settings = {
        .limits = config->setup.device.limits,
        .page = config->setup.device.page,
        .cache = config->setup.device.cache.shape,
        .adapter_fraction = config->adapter_fraction,
        .max_waiting = config->max_waiting,
        .max_queue_us = config->max_queue_us,
        .prompt_rows = config->prompt_tokens,
        .row_context = row_context(&config->setup.model.shape),
    };
    if (config->draft_tokens > 0)
        settings.draft_rows =
            config->setup.device.kind == DEVICE_CUDA ? GPU_DRAFT_ROWS : CPU_DRAFT_ROWS;
    struct scheduler_hooks hooks = {
        .residency = {engine, on_retain, content_release, on_load, on_prefetch, on_evicted,
                      role_of},
        .report = on_report,
        .order_done = on_order_done,
    };
    scheduler_init(&engine->scheduler, &settings, hooks);
}

static bool map_step_memory(struct engine *engine, struct error *err)
{
    const struct step_limits *limits = &engine->config.setup.device.limits;
    uint64_t size_bytes = step_memory_bytes(limits);
    engine->step_descriptor = memfd_create("lorad-step", MFD_CLOEXEC);
    if (engine->step_descriptor < 0 || ftruncate(engine->step_descriptor, (off_t)size_bytes) < 0)
        return fail_errno(err, "create the memory shared with the worker");
    void *memory =
        mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, engine->step_descriptor, 0);
    if (memory == MAP_FAILED)
        return fail_errno(err, "map the memory shared with the worker");
    engine->step_memory = memory;
    engine->step = step_in_memory(memory, limits);
    return true;
}

static bool start_thread(struct engine *engine, struct error *err)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&engine->thread, NULL, supervisor_run, engine);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure)
        return fail(err, ERR_MEMORY, "start the engine's thread: %s", strerror(failure));
    pthread_setname_np(engine->thread, "engine");
    return true;
}

static void free_engine(struct engine *engine)
{
    struct error why;
    error_set(&why, ERR_UNAVAILABLE, "", "lorad is shutting down");
    loader_destroy(&engine->loader);
    scheduler_destroy(&engine->scheduler, &why, clock_now_us());
    mailbox_wake(engine->config.mailbox);
    if (engine->step_memory)
        munmap(engine->step_memory, step_memory_bytes(&engine->config.setup.device.limits));
    if (engine->step_descriptor >= 0)
        close(engine->step_descriptor);
    close(engine->wake_descriptor);
    pthread_cond_destroy(&engine->changed);
    pthread_mutex_destroy(&engine->lock);
    free((void *)engine->config.worker_path);
    free(engine);
}

struct engine *engine_start(const struct engine_config *config, struct error *err)
{
    int wake_descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_descriptor < 0) {
        error_set_errno(err, "create an eventfd");
        return NULL;
    }
    struct engine *engine = xcalloc(1, sizeof *engine);
    engine->config = *config;
    engine->config.worker_path = xstrdup(config->worker_path);
    engine->wake_descriptor = wake_descriptor;
    worker_group_init(&engine->workers, config->setup.device.shards);
    error_set(&engine->reason, ERR_UNAVAILABLE, "", "the model is still loading on %s",
              config->device_name);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->changed, NULL);
    init_scheduler(engine);
    loader_init(&engine->loader, &engine->config, &engine->scheduler, &engine->workers,
                wake_descriptor);
    if (!map_step_memory(engine, err) || !start_thread(engine, err)) {
        free_engine(engine);
        return NULL;
    }
    return engine;
}

static void unlock_and_wake(struct engine *engine)
{
    pthread_mutex_unlock(&engine->lock);
    eventfd_write(engine->wake_descriptor, 1);
}

void engine_stop(struct engine *engine)
{
    if (!engine)
        return;
    pthread_mutex_lock(&engine->lock);
    engine->stopping = true;
    unlock_and_wake(engine);
    pthread_join(engine->thread, NULL);
    free_engine(engine);
}

void engine_drain(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    engine->draining = true;
    pthread_mutex_unlock(&engine->lock);
}

bool engine_wait_ready(struct engine *engine, struct error *err)
{
    pthread_mutex_lock(&engine->lock);
    while (engine->state == ENGINE_STARTING)
        pthread_cond_wait(&engine->changed, &engine->lock);
    bool opened = engine_has_opened(engine);
    if (!opened)
        *err = engine->reason;
    pthread_mutex_unlock(&engine->lock);
    return opened;
}

static enum engine_state read_state(const struct engine *engine, struct error *reason)
{
    if (reason && engine->draining)
        error_set(reason, ERR_UNAVAILABLE, "", "lorad is shutting down");
    else if (reason && engine->state != ENGINE_READY)
        *reason = engine->reason;
    return engine->draining ? ENGINE_DRAINING : engine->state;
}

enum engine_state engine_state(struct engine *engine, struct error *reason)
{
    pthread_mutex_lock(&engine->lock);
    enum engine_state state = read_state(engine, reason);
    pthread_mutex_unlock(&engine->lock);
    return state;
}

uint32_t engine_context_length(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    uint32_t context = engine->scheduler.config.limits.context;
    pthread_mutex_unlock(&engine->lock);
    return context;
}

/* ---- Requests */

static struct content_facts facts_of(const struct engine *engine, struct content *content)
{
    return (struct content_facts){
        .content = content,
        .name = content->label,
        .digest = content->digest,
        .pages = content->pages / engine->workers.count,
        .rank = content->rank,
        .features = content->features,
        .vocab = content->vocab,
    };
}

static bool read_terms(const struct engine *engine, const struct request *request,
                       struct mix_term *terms, struct error *err)
{
    if (request->term_count > MAX_REQUEST_TERMS)
        return fail(err, ERR_INVALID, "a request can mix at most %d adapters", MAX_REQUEST_TERMS);
    for (uint32_t i = 0; i < request->term_count; i++) {
        const struct request_term *term = &request->terms[i];
        if (!isfinite(term->weight))
            return fail(err, ERR_INVALID, "the weight of %s is not finite", term->content->label);
        if (term->content->unmixable && (request->term_count > 1 || term->weight != 1))
            return fail(err, ERR_INVALID, "%s can't be mixed or weighted: %s", term->content->label,
                        term->content->unmixable);
        terms[i] = (struct mix_term){facts_of(engine, term->content), term->weight};
    }
    return true;
}

static struct sequence *prepare_sequence(struct engine *engine, struct request request,
                                         const struct mix_term *terms, struct error *err)
{
    const struct device_config *device = &engine->config.setup.device;
    struct step_limits limits = device->limits;
    limits.context = engine_context_length(engine);
    if (request.vocab == 0)
        request.vocab = device->shape.vocab;
    struct digest key = mix_key(terms, request.term_count);
    return sequence_new(&request, &key, &limits, &device->cache.shape, err);
}

uint64_t engine_submit(struct engine *engine, const struct request *request,
                       request_listener *listener, void *context, struct error *err)
{
    static atomic_uint_least64_t last_ticket;
    struct mix_term terms[MAX_REQUEST_TERMS];
    struct sequence *sequence = read_terms(engine, request, terms, err)
                                    ? prepare_sequence(engine, *request, terms, err)
                                    : NULL;
    if (!sequence)
        return 0;
    uint64_t ticket = sequence->ticket = ++last_ticket;
    sequence->listener = listener;
    sequence->context = context;
    sequence_allow_drafts(sequence, engine->config.draft_tokens);

    pthread_mutex_lock(&engine->lock);
    enum engine_state state = read_state(engine, err);
    bool taken = false;
    if (state == ENGINE_READY || state == ENGINE_RESTARTING) {
        taken = scheduler_add(&engine->scheduler, sequence, terms, clock_now_us(), err);
    } else {
        err->code = ERR_UNAVAILABLE;
        sequence_free(sequence);
    }
    unlock_and_wake(engine);
    return taken ? ticket : 0;
}

void engine_cancel(struct engine *engine, uint64_t ticket)
{
    pthread_mutex_lock(&engine->lock);
    struct sequence *sequence = scheduler_find(&engine->scheduler, ticket);
    if (sequence)
        scheduler_cancel(&engine->scheduler, sequence, "the request was cancelled", clock_now_us());
    unlock_and_wake(engine);
}

static uint32_t cancel_matching(struct scheduler *scheduler, struct sequence_list *list,
                                const char *id)
{
    uint32_t count = 0;
    for (struct sequence *sequence = TAILQ_FIRST(list), *next; sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (strcmp(sequence->id, id) != 0)
            continue;
        scheduler_cancel(scheduler, sequence, "an operator cancelled the request", clock_now_us());
        count++;
    }
    return count;
}

uint32_t engine_cancel_id(struct engine *engine, const char *id)
{
    struct scheduler *scheduler = &engine->scheduler;
    pthread_mutex_lock(&engine->lock);
    uint32_t count = cancel_matching(scheduler, &scheduler->queue.waiting, id) +
                     cancel_matching(scheduler, &scheduler->running, id);
    unlock_and_wake(engine);
    return count;
}

/* ---- Commands */

void engine_command(struct engine *engine, const struct engine_command *command,
                    command_listener *listener, void *context)
{
    struct order order = {
        .kind = command->kind,
        .fraction = command->fraction,
        .timeout_us = command->timeout_us,
        .listener = listener,
        .context = context,
    };
    pthread_mutex_lock(&engine->lock);
    if (engine->state == ENGINE_FAILED && !engine_has_opened(engine)) {
        on_order_done(engine, &order, &engine->reason);
    } else if (command->kind == ENGINE_SET_FRACTION) {
        orders_add(&engine->scheduler, &order, NULL);
    } else {
        struct content_facts facts = facts_of(engine, command->content);
        orders_add(&engine->scheduler, &order, &facts);
    }
    unlock_and_wake(engine);
}
