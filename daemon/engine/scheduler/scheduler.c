#include "engine/scheduler/scheduler.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "engine/scheduler/admission.h"
#include "engine/scheduler/orders.h"

/* ---- A request's life */

static void report(const struct scheduler *scheduler, const struct sequence *sequence,
                   struct request_event event)
{
    scheduler->hooks.report(scheduler->hooks.residency.context, sequence, &event);
}

static void count_user(const struct mix *mix, int sign)
{
    for (uint32_t i = 0; i < mix->count; i++)
        mix->residents[i]->users += (uint32_t)sign;
}

static void report_end(const struct scheduler *scheduler, const struct sequence *sequence,
                       enum end_reason reason, const struct error *err, int64_t now_us)
{
    int64_t started_us = sequence->started ? sequence->started_us : now_us;
    int64_t first_token_us = sequence_generated(sequence) ? sequence->first_token_us : now_us;
    struct request_end end = {
        .reason = reason,
        .load_failed = sequence->load_failed,
        .generated_tokens = sequence_generated(sequence),
        .cached_tokens = sequence->started ? sequence->cached_tokens : 0,
        .preemptions = sequence->preemptions,
        .queue_us = started_us - sequence->arrived_us - sequence->load_us,
        .load_us = sequence->load_us,
        .prefill_us = first_token_us - started_us,
        .decode_us = now_us - first_token_us,
        .values = sequence->values,
        .value_count = reason == END_LENGTH ? sequence->request.pooling.values : 0,
    };
    if (err)
        end.error = *err;
    report(scheduler, sequence, (struct request_event){.kind = REQUEST_END, .end = &end});
}

/* For one that is neither running nor in the queue. Its mix is still to be released. */
static void forget(struct scheduler *scheduler, struct sequence *sequence)
{
    if (!sequence->started)
        TAILQ_REMOVE(&scheduler->unstarted, sequence, unstarted_link);
    if (scheduler->starved == sequence)
        scheduler->starved = NULL;
    queue_withdraw(&scheduler->queue, sequence);
    table_remove(&scheduler->by_ticket, &sequence->ticket, sizeof sequence->ticket);
    count_user(sequence->mix, -1);
}

/* The one way out, so that each page, lease and reference is given back exactly once. */
static void end(struct scheduler *scheduler, struct sequence *sequence, enum end_reason reason,
                const struct error *err, int64_t now_us)
{
    assert(sequence->rows == 0);
    report_end(scheduler, sequence, reason, err, now_us);
    if (sequence->running)
        admission_release(scheduler, sequence, now_us);
    else
        queue_remove(&scheduler->queue, sequence);
    forget(scheduler, sequence);
    residency_release_mix(&scheduler->residency, sequence->mix);
    sequence_free(sequence);
}

enum wait_cause scheduler_wait_cause(const struct scheduler *scheduler,
                                     const struct sequence *sequence)
{
    if (!scheduler->online)
        return WAIT_WORKER_RESTART;
    if (sequence->running)
        return sequence->rows ? WAIT_NONE : WAIT_STEP_ROOM;
    if (tenant_running(sequence->tenant) >= sequence->tenant->seats)
        return WAIT_KEY_LIMIT;
    enum wait_cause loading = mix_wait_cause(sequence->mix);
    if (loading == WAIT_DISK_TO_HOST || loading == WAIT_HOST_TO_DEVICE)
        return loading;
    bool reached = sequence->walk == scheduler->walks && sequence->cause;
    return reached ? sequence->cause : scheduler->rest_cause;
}

static bool make_room_in_queue(struct scheduler *scheduler, const char *tenant, int64_t now_us,
                               struct error *err)
{
    /* A burst is not refused for the seats that it has had no chance to take. */
    const struct queue *queue = &scheduler->queue;
    uint32_t passing = MIN(scheduler->arrivals_since_walk, admission_free_seats(scheduler));
    if (queue->count < (uint64_t)MAX(scheduler->config.max_waiting, 1) + passing)
        return true;
    error_set(err, ERR_OVERLOADED, "",
              "the queue is full (--max-waiting %u), and its first request is waiting for: %s; "
              "retry later",
              scheduler->config.max_waiting,
              wait_cause_name(scheduler_wait_cause(scheduler, TAILQ_FIRST(&queue->waiting))));
    struct sequence *displaced = queue_displaced_by(queue, tenant);
    if (displaced)
        end(scheduler, displaced, END_FAILED, err, now_us);
    return displaced != NULL;
}

static void enrol(struct scheduler *scheduler, struct sequence *sequence)
{
    count_user(sequence->mix, +1);
    table_put(&scheduler->by_ticket, &sequence->ticket, sizeof sequence->ticket, sequence);
    if (!sequence->started) {
        struct sequence *before = TAILQ_LAST(&scheduler->unstarted, sequence_list);
        while (before && before->arrived_us > sequence->arrived_us)
            before = TAILQ_PREV(before, sequence_list, unstarted_link);
        if (before)
            TAILQ_INSERT_AFTER(&scheduler->unstarted, before, sequence, unstarted_link);
        else
            TAILQ_INSERT_HEAD(&scheduler->unstarted, sequence, unstarted_link);
    }
    queue_enrol(&scheduler->queue, sequence);
    queue_insert(&scheduler->queue, sequence);
    scheduler->arrivals_since_walk++;
}

bool scheduler_add(struct scheduler *scheduler, struct sequence *sequence,
                   const struct mix_term *terms, int64_t now_us, struct error *err)
{
    sequence->mix = residency_mix(&scheduler->residency, terms, sequence->request.term_count);
    if (!admission_check(scheduler, sequence, err) ||
        !make_room_in_queue(scheduler, sequence->request.tenant, now_us, err)) {
        residency_release_mix(&scheduler->residency, sequence->mix);
        sequence_free(sequence);
        return false;
    }
    sequence->arrived_us = now_us;
    enrol(scheduler, sequence);
    return true;
}

bool scheduler_move(struct scheduler *from, struct scheduler *to, struct sequence *sequence)
{
    assert(!sequence->running && sequence->computed == 0);
    struct request *request = &sequence->request;
    struct mix *old_mix = sequence->mix;
    struct mix_term terms[MAX_REQUEST_TERMS];
    for (uint32_t i = 0; i < old_mix->count; i++)
        terms[i] = (struct mix_term){old_mix->residents[i]->facts, old_mix->weights[i]};
    struct mix *new_mix = residency_mix(&to->residency, terms, old_mix->count);

    struct error refusal;
    request->max_tokens_adjustable &= !sequence->started;
    sequence->mix = new_mix;
    bool fits = request->prompt_count + request->max_tokens <= to->config.limits.context &&
                admission_check(to, sequence, &refusal);
    sequence->mix = old_mix;
    if (!fits) {
        residency_release_mix(&to->residency, new_mix);
        return false;
    }
    queue_remove(&from->queue, sequence);
    forget(from, sequence);
    residency_release_mix(&from->residency, old_mix);
    sequence->mix = new_mix;
    sequence->cause = WAIT_NONE;
    enrol(to, sequence);
    return true;
}

struct sequence *scheduler_find(const struct scheduler *scheduler, uint64_t ticket)
{
    return table_get(&scheduler->by_ticket, &ticket, sizeof ticket);
}

void scheduler_cancel(struct scheduler *scheduler, struct sequence *sequence, const char *message,
                      int64_t now_us)
{
    if (sequence->rows) {
        sequence->cancelled = message;
        return;
    }
    struct error err;
    error_set(&err, ERR_CANCELLED, "", "%s", message);
    end(scheduler, sequence, END_CANCELLED, &err, now_us);
}

void scheduler_fail_waiting(struct scheduler *scheduler, const struct error *err, int64_t now_us)
{
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->queue.waiting), *next; sequence;
         sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        end(scheduler, sequence, END_FAILED, err, now_us);
    }
}

/* ---- Time */

static int64_t queue_deadline(const struct scheduler *scheduler)
{
    const struct sequence *oldest = TAILQ_FIRST(&scheduler->unstarted);
    int64_t limit_us = scheduler->config.max_queue_us;
    return oldest && limit_us ? oldest->arrived_us + limit_us : NEVER;
}

void scheduler_advance(struct scheduler *scheduler, int64_t now_us)
{
    if (scheduler->pool.pages == 0)
        return;
    while (now_us >= queue_deadline(scheduler)) {
        struct sequence *oldest = TAILQ_FIRST(&scheduler->unstarted);
        struct error err;
        error_set(&err, ERR_OVERLOADED, "",
                  "the request did not start within %g s (--max-queue-time), and was waiting for: "
                  "%s; retry later",
                  (double)scheduler->config.max_queue_us / 1e6,
                  wait_cause_name(scheduler_wait_cause(scheduler, oldest)));
        end(scheduler, oldest, END_FAILED, &err, now_us);
    }
    orders_advance(scheduler, now_us);
    if (!scheduler->online)
        return;
    uint64_t evictions = scheduler->residency.evictions;
    admission_walk(scheduler, now_us);
    if (scheduler->residency.evictions != evictions)
        orders_advance(scheduler, now_us);
}

int64_t scheduler_deadline(const struct scheduler *scheduler)
{
    return MIN(queue_deadline(scheduler), orders_deadline(scheduler));
}

/* ---- A step's results */

static void report_token(const struct scheduler *scheduler, const struct sequence *sequence,
                         enum request_event_kind kind, uint32_t index, uint32_t top_count,
                         const struct step_result *result)
{
    struct request_token token = {
        .index = index,
        .stops = kind == REQUEST_TOKEN && sequence_stops_at(sequence, result->chosen.token),
        .chosen = result->chosen,
        .top_count = MIN(top_count, sequence->request.vocab),
        .top = result->top,
    };
    report(scheduler, sequence, (struct request_event){.kind = kind, .token = token});
}

static void take_token(struct scheduler *scheduler, struct sequence *sequence,
                       const struct step_result *result, int64_t now_us)
{
    uint32_t index = sequence_generated(sequence);
    if (index == 0)
        sequence->first_token_us = now_us;
    if (index + 1 >= sequence->generated_at_strike + TOKENS_TO_CLEAR)
        sequence->strikes = 0;
    sequence_append(sequence, result->chosen.token);
    scheduler->totals.generated_tokens++;
    report_token(scheduler, sequence, REQUEST_TOKEN, index, sequence->request.top_logprobs, result);
}

/* These two return whether the sequence lives on. */
static bool accept_token(struct scheduler *scheduler, struct sequence *sequence,
                         const struct step_result *result, int64_t now_us)
{
    take_token(scheduler, sequence, result, now_us);
    bool stops = sequence_stops_at(sequence, result->chosen.token);
    if (!stops && sequence_generated(sequence) < sequence->request.max_tokens)
        return true;
    end(scheduler, sequence, stops ? END_STOP : END_LENGTH, NULL, now_us);
    return false;
}

static bool finish_rows(struct scheduler *scheduler, struct sequence *sequence, uint32_t rows,
                        const struct step_result *results, int64_t now_us)
{
    uint32_t scores = sequence_rows_to_score(sequence, rows);
    bool samples = sequence_choices(sequence, rows) > 0;
    if (sequence->values && !sequence_pool(sequence, scores)) {
        struct error err;
        error_set(&err, ERR_INTERNAL, "", "the model's output was not finite");
        end(scheduler, sequence, END_FAILED, &err, now_us);
        return false;
    }
    scores = sequence->values ? 0 : scores;
    for (uint32_t i = 0; i < scores + samples; i++)
        if (results[i].chosen.token >= sequence->request.vocab) {
            struct error err;
            error_set(&err, ERR_INTERNAL, "",
                      "no token could be chosen: the logits were not finite, or the request "
                      "banned every token");
            end(scheduler, sequence, END_FAILED, &err, now_us);
            return false;
        }

    sequence_advance(sequence, &scheduler->cache, rows);
    if (sequence->cancelled) {
        scheduler_cancel(scheduler, sequence, sequence->cancelled, now_us);
        return false;
    }
    for (uint32_t i = 0; i < scores; i++)
        report_token(scheduler, sequence, REQUEST_PROMPT_LOGPROB, ++sequence->scored,
                     sequence->request.prompt_top_logprobs, &results[i]);
    if (samples)
        return accept_token(scheduler, sequence, &results[scores], now_us);
    if (sequence_pending(sequence) > 0)
        return true;
    end(scheduler, sequence, END_LENGTH, NULL, now_us);
    return false;
}

/* While the draft holds the token just chosen, its next row is the very step that would have come
 * next. The KV of the other rows lies beyond `computed`, and is written again. No token
 * of a draft ends a sequence. */
static void finish_draft(struct scheduler *scheduler, struct sequence *sequence, uint32_t drafted,
                         const struct step_result *results, int64_t now_us)
{
    const uint32_t *draft = sequence->tokens + sequence->token_count;
    uint32_t accepted = 0;
    while (accepted < drafted && results[accepted].chosen.token == draft[accepted])
        accepted++;
    scheduler->totals.drafted_tokens += drafted;
    scheduler->totals.accepted_tokens += accepted;
    uint32_t taken = sequence->cancelled ? 0 : accepted;
    for (uint32_t i = 0; i < taken; i++)
        take_token(scheduler, sequence, &results[i], now_us);
    if (!finish_rows(scheduler, sequence, sequence_pending(sequence), &results[taken], now_us))
        return;
    drafter_learn(&sequence->drafter, accepted, sequence->token_count);
    holding_cut_back(&sequence->holding, &scheduler->cache, sequence_reach(sequence));
}

void scheduler_finish(struct scheduler *scheduler, const struct step_result *results,
                      int64_t now_us)
{
    struct batch *batch = &scheduler->batch;
    for (uint32_t i = 0; i < batch->used.sequences; i++) {
        struct sequence *sequence = batch->sequences[i];
        const struct step_result *own = results + sequence->first_output;
        uint32_t rows = sequence->rows - sequence->mask_late; /* The last row then runs again. */
        uint32_t pending = sequence_pending(sequence);
        sequence->rows = 0;
        if (rows > pending)
            finish_draft(scheduler, sequence, rows - pending, own, now_us);
        else
            finish_rows(scheduler, sequence, rows, own, now_us);
    }
    batch_clear(batch);
}

/* ---- News from the device */

static struct error load_error(const struct error *cause, const char *label,
                               const struct resident *resident)
{
    struct error err = *cause;
    error_prefix(&err, "load %s", label ? label : resident->facts.name);
    return err;
}

void scheduler_load_failed(struct scheduler *scheduler, struct resident *resident,
                           const struct error *err, int64_t now_us)
{
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->queue.waiting), *next; sequence;
         sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (!mix_names(sequence->mix, resident))
            continue;
        struct error own = load_error(err, sequence->request.label, resident);
        sequence->load_failed = true;
        end(scheduler, sequence, END_FAILED, &own, now_us);
    }
    struct error of_orders = load_error(err, NULL, resident);
    orders_fail(scheduler, resident, &of_orders);
    residency_load_failed(&scheduler->residency, resident);
}

static void strike(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us)
{
    sequence->rows = 0;
    sequence->generated_at_strike = sequence_generated(sequence);
    if (sequence->cancelled) {
        scheduler_cancel(scheduler, sequence, sequence->cancelled, now_us);
    } else if (++sequence->strikes > SUSPECT_STRIKES) {
        struct error err;
        error_set(&err, ERR_DEVICE, "",
                  "the worker died %u times while running this request, the last time with no "
                  "other; see the daemon's log",
                  sequence->strikes);
        end(scheduler, sequence, END_FAILED, &err, now_us);
    }
}

void scheduler_lose_worker(struct scheduler *scheduler, int64_t now_us)
{
    scheduler->online = false;
    for (uint32_t i = 0; i < scheduler->batch.used.sequences; i++)
        strike(scheduler, scheduler->batch.sequences[i], now_us);
    batch_clear(&scheduler->batch);
    while (scheduler->running_count > 0)
        admission_requeue(scheduler, TAILQ_FIRST(&scheduler->running), now_us);
    while (prefix_cache_evict(&scheduler->cache))
        continue;
    residency_lose_device(&scheduler->residency);
    orders_restore_pins(scheduler);
}

/* ---- The scheduler's own life */

void scheduler_init(struct scheduler *scheduler, const struct scheduler_config *config,
                    struct scheduler_hooks hooks)
{
    *scheduler = (struct scheduler){
        .config = *config,
        .hooks = hooks,
        .prefills = xcalloc(config->limits.sequences, sizeof *scheduler->prefills),
        .walks = 1, /* Zero is for what no walk has marked. */
        .rest_cause = WAIT_STEP_ROOM,
        .last_passing_turn = INT64_MAX,
    };
    residency_init(&scheduler->residency, &scheduler->pool, hooks.residency);
    batch_init(&scheduler->batch, &config->limits, &scheduler->cache);
    queue_init(&scheduler->queue);
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->unstarted);
    TAILQ_INIT(&scheduler->orders);
}

void scheduler_open(struct scheduler *scheduler, uint32_t pool_pages, uint32_t context)
{
    pool_init(&scheduler->pool, pool_pages);
    prefix_cache_init(&scheduler->cache, &scheduler->pool, &scheduler->config.cache);
    scheduler->residency.ceiling_pages =
        ceiling_pages(scheduler->config.adapter_fraction, pool_pages);
    scheduler->config.limits.context = context;
    scheduler->online = true;
}

void scheduler_destroy(struct scheduler *scheduler, const struct error *why, int64_t now_us)
{
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&scheduler->running));) {
        sequence->rows = 0;
        admission_requeue(scheduler, sequence, now_us);
    }
    scheduler_fail_waiting(scheduler, why, now_us);
    orders_fail(scheduler, NULL, why);
    table_free(&scheduler->by_ticket);
    free(scheduler->prefills);
    queue_destroy(&scheduler->queue);
    batch_destroy(&scheduler->batch);
    residency_destroy(&scheduler->residency);
    prefix_cache_destroy(&scheduler->cache);
    pool_destroy(&scheduler->pool);
}
