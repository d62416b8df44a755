#include "engine/replicas/replicas.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "adapters/content.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "engine/replicas/handover.h"

struct replicas {
    uint32_t count;
    struct mailbox *mailbox;
    pthread_mutex_t moving; /* so that a cancellation doesn't miss a request between two engines */
    bool stopped;
    uint32_t started;
    struct engine *engines[];
};

/* ---- Routing */

static void survey(const struct replicas *set, const struct digest *digests, uint32_t digest_count,
                   struct prospect *prospects)
{
    for (uint32_t i = 0; i < set->count; i++)
        prospects[i] = engine_prospect(set->engines[i], digests, digest_count);
}

/* Each call gives the next best, and at last set->count. */
static uint32_t take_best(const struct replicas *set, struct prospect *prospects)
{
    uint32_t best = routing_choose(prospects, set->count);
    if (best < set->count)
        prospects[best].standing = STANDING_OUT;
    return best;
}

/* A key's limit is for all replicas together, so each may give it what the others don't hold. One
 * that could give it nothing is out. */
static void divide_seat_limit(const struct replicas *set, const struct request *request,
                              struct prospect *prospects, uint32_t *limits)
{
    uint32_t held = 0;
    for (uint32_t i = 0; i < set->count; i++) {
        limits[i] = engine_tenant_seats(set->engines[i], request->tenant);
        held += limits[i];
    }
    for (uint32_t i = 0; i < set->count; i++) {
        limits[i] += request->seat_limit - MIN(held, request->seat_limit);
        if (limits[i] == 0)
            prospects[i].standing = STANDING_OUT;
    }
}

uint64_t replicas_submit(struct replicas *set, const struct request *request,
                         request_listener *listener, void *context, struct error *err)
{
    struct digest digests[MAX_REQUEST_TERMS];
    uint32_t digest_count = MIN(request->term_count, MAX_REQUEST_TERMS);
    for (uint32_t i = 0; i < digest_count; i++)
        digests[i] = request->terms[i].content->digest;
    struct prospect prospects[MAX_DEVICES];
    uint32_t limits[MAX_DEVICES] = {0}, next = set->count;
    if (set->count > 1) {
        survey(set, digests, digest_count, prospects);
        if (request->seat_limit)
            divide_seat_limit(set, request, prospects, limits);
        next = take_best(set, prospects);
    }
    if (next == set->count)
        return engine_submit(set->engines[0], request, listener, context, err);

    struct request placed = *request;
    placed.seat_limit = limits[next];
    uint64_t ticket = engine_submit(set->engines[next], &placed, listener, context, err);
    struct error later;
    while (!ticket && err->code != ERR_INVALID && (next = take_best(set, prospects)) < set->count) {
        placed.seat_limit = limits[next];
        ticket = engine_submit(set->engines[next], &placed, listener, context, &later);
    }
    return ticket;
}

void replicas_cancel(struct replicas *set, uint64_t ticket)
{
    pthread_mutex_lock(&set->moving);
    for (uint32_t i = 0; i < set->count; i++)
        engine_cancel(set->engines[i], ticket);
    pthread_mutex_unlock(&set->moving);
}

uint32_t replicas_cancel_id(struct replicas *set, const char *id)
{
    uint32_t count = 0;
    pthread_mutex_lock(&set->moving);
    for (uint32_t i = 0; i < set->count; i++)
        count += engine_cancel_id(set->engines[i], id);
    pthread_mutex_unlock(&set->moving);
    return count;
}

/* ---- Requests of a replica that is down */

static bool move_request(const struct replicas *set, struct engine *from,
                         const struct request_status *request)
{
    struct prospect prospects[MAX_DEVICES];
    survey(set, &request->digest, request->term_count > 0, prospects);
    for (uint32_t next; (next = take_best(set, prospects)) < set->count;)
        if (engine_hand_over(from, set->engines[next], request->ticket))
            return true;
    return false;
}

static void relieve(const struct replicas *set, struct engine *engine)
{
    size_t count, moved = 0;
    struct request_status *requests = engine_list_requests(engine, &count);
    for (size_t i = 0; i < count; i++)
        moved += move_request(set, engine, &requests[i]);
    free(requests);
    if (moved)
        log_info("%s: %zu of its %zu requests go on elsewhere", engine_name(engine), moved, count);
    engine_end_stranded(engine);
}

/* Any change counts, since a replica that comes back can relieve one that is still down. */
static void on_state_change(void *context, const struct error *unused)
{
    (void)unused;
    struct replicas *set = context;
    pthread_mutex_lock(&set->moving);
    for (uint32_t i = 0; !set->stopped && set->started == set->count && i < set->count; i++)
        if (engine_is_down(set->engines[i]))
            relieve(set, set->engines[i]);
    pthread_mutex_unlock(&set->moving);
    if (!set->stopped)
        mailbox_wake(set->mailbox);
}

/* ---- Commands */

struct gathering {
    atomic_uint unanswered;
    struct error error; /* the first; only the mailbox's thread touches it */
    command_listener *listener;
    void *context;
};

static void on_answer(void *context, const struct error *err)
{
    struct gathering *gathering = context;
    if (err && !gathering->error.code)
        gathering->error = *err;
    if (--gathering->unanswered > 0)
        return;
    gathering->listener(gathering->context, gathering->error.code ? &gathering->error : NULL);
    free(gathering);
}

/* Those whose answers count. */
static uint64_t awaited_of(const struct replicas *set, uint64_t which,
                           enum engine_command_kind kind)
{
    uint64_t all = ALL_REPLICAS >> (64 - set->count), up = all & ~replicas_down(set);
    bool needs_no_worker = kind == ENGINE_SET_FRACTION || kind == ENGINE_UNPIN;
    if (needs_no_worker || !up)
        return which & all;
    return which & up ? which & up : up & -up;
}

void replicas_command(struct replicas *set, uint64_t which, const struct engine_command *command,
                      command_listener *listener, void *context)
{
    uint64_t awaited = awaited_of(set, which, command->kind);
    struct gathering *gathering = xcalloc(1, sizeof *gathering);
    gathering->unanswered = __builtin_popcountll(awaited);
    gathering->listener = listener;
    gathering->context = context;
    struct engine_command patient = *command;
    patient.timeout_us = 0;
    for (uint32_t i = 0; i < set->count; i++)
        if (awaited & ONE_REPLICA(i))
            engine_command(set->engines[i], command, on_answer, gathering);
        else if (which & ONE_REPLICA(i) && command->kind != ENGINE_PRELOAD)
            engine_command(set->engines[i], &patient, NULL, NULL);
} /* NOLINT(clang-analyzer-unix.Malloc): one at least is awaited, and its answer frees it. */

/* ---- Life */

struct replicas *replicas_new(uint32_t count, struct mailbox *mailbox)
{
    struct replicas *set = xcalloc(1, sizeof *set + count * sizeof(struct engine *));
    set->count = count;
    set->mailbox = mailbox;
    pthread_mutex_init(&set->moving, NULL);
    return set;
}

bool replicas_start_next(struct replicas *set, struct engine_config config, struct error *err)
{
    config.mailbox = set->mailbox;
    config.on_state_change = set->count > 1 ? on_state_change : NULL;
    config.state_context = set;
    struct engine *engine = engine_start(&config, err);
    pthread_mutex_lock(&set->moving);
    if (engine)
        set->engines[set->started++] = engine;
    pthread_mutex_unlock(&set->moving);
    return engine != NULL;
}

uint32_t replicas_count(const struct replicas *set)
{
    return set->count;
}

struct engine *replicas_engine(const struct replicas *set, uint32_t index)
{
    return set->engines[index];
}

uint64_t replicas_down(const struct replicas *set)
{
    uint64_t down = 0;
    for (uint32_t i = 0; i < set->count; i++)
        if (engine_is_down(set->engines[i]))
            down |= ONE_REPLICA(i);
    return down;
}

bool replicas_can_serve(struct replicas *set, struct error *err)
{
    struct error reason = {0};
    for (uint32_t i = 0; i < set->count; i++)
        if (engine_state(set->engines[i], &reason) != ENGINE_FAILED)
            return true;
    return fail(err, ERR_UNAVAILABLE, "%s", reason.message);
}

void replicas_drain(struct replicas *set)
{
    for (uint32_t i = 0; i < set->count; i++)
        engine_drain(set->engines[i]);
}

static void stop_one(void *set, size_t index)
{
    engine_stop(((struct replicas *)set)->engines[index]);
}

/* All at once, since a worker can take seconds to give its device back. */
void replicas_stop(struct replicas *set)
{
    if (!set)
        return;
    pthread_mutex_lock(&set->moving);
    set->stopped = true;
    pthread_mutex_unlock(&set->moving);
    jobs_for_each(set->started, set->started, stop_one, set);
}

void replicas_free(struct replicas *set)
{
    if (!set)
        return;
    pthread_mutex_destroy(&set->moving);
    free(set);
}
