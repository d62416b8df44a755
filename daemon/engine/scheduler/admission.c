/* admission.c - who gets pages.
 *
 * A walk visits preloads and then waiting requests, in order. One that lacks room is passed by
 * those behind it until its patience runs out. Then it is starved, and the room that comes free is
 * kept for it: if it lacks KV pages the walk ends there, and if it lacks room under the ceiling,
 * just enough versions are closed to later requests, so that they fall idle.
 *
 * Tenants below their share of the seats are visited before the rest of the queue, and may preempt.
 * Those with nothing running are visited after it, and may pass one that is starved of KV pages.
 */
#include "engine/scheduler/admission.h"

#include "base/size.h"
#include "engine/scheduler/memory/footprint.h"
#include "engine/scheduler/orders.h"
#include "engine/scheduler/shares.h"

/* How many requests that can't run yet have their adapters loaded, or their prefixes looked up. */
#define LOOK_AHEAD 32

/* At most this part of the pool is kept back for running requests to grow into. */
#define HEADROOM_DIVISOR 32

struct walk {
    int64_t now_us;
    uint32_t looked_ahead;
    bool behind_starved; /* for room under the ceiling */
    bool over;
};

/* ---- What can ever fit */

bool admission_check_ceiling(const struct scheduler *scheduler, const struct mix *mix,
                             const char *label, struct error *err)
{
    const struct residency *residency = &scheduler->residency;
    uint32_t pages = mix_unpinned_pages(mix);
    if (residency->pinned_pages + pages <= residency->ceiling_pages)
        return true;
    return fail(err, ERR_TOO_LARGE,
                "%s%s needs %s, but the adapter ceiling is %s (%g of a %s pool) and %s of it is "
                "pinned; raise adapter-memory-fraction%s",
                mix->count > 1 ? "the mix " : "", label ? label : mix->residents[0]->facts.name,
                size_text(scheduler_bytes(scheduler, pages)).text,
                size_text(scheduler_bytes(scheduler, residency->ceiling_pages)).text,
                scheduler->config.adapter_fraction,
                size_text(scheduler_bytes(scheduler, scheduler->pool.pages)).text,
                size_text(scheduler_bytes(scheduler, residency->pinned_pages)).text,
                residency->pinned_pages ? " or unpin an adapter" : " or --pool-size");
}

bool admission_check(const struct scheduler *scheduler, struct sequence *sequence,
                     struct error *err)
{
    if (!admission_check_ceiling(scheduler, sequence->mix, sequence->request.label, err))
        return false;
    struct request *request = &sequence->request;
    uint32_t adapter_pages = scheduler->residency.pinned_pages + mix_unpinned_pages(sequence->mix);
    uint32_t kv_pages = scheduler->pool.pages - adapter_pages;
    const struct scheduler_config *config = &scheduler->config;
    uint32_t kv_tokens =
        footprint_longest(&config->cache, config->limits.rows, kv_pages, config->limits.context);
    if (request->max_tokens_adjustable && kv_tokens > request->prompt_count)
        request->max_tokens = MIN(request->max_tokens, kv_tokens - request->prompt_count);
    if (sequence_most_pages(sequence) > kv_pages)
        return fail(err, ERR_TOO_LARGE,
                    "the prompt has %u tokens and %u more were asked for, but beside %s of "
                    "adapters the pool holds %u; shorten the request or raise --pool-size",
                    request->prompt_count, request->max_tokens,
                    size_text(scheduler_bytes(scheduler, adapter_pages)).text, kv_tokens);
    if (!batch_can_ever_hold(&scheduler->batch, sequence))
        return fail(err, ERR_TOO_LARGE,
                    "the request's adapters or penalized tokens are more than a step holds; mix "
                    "fewer adapters or raise --max-num-seqs");
    return true;
}

/* ---- Room */

uint32_t admission_free_seats(const struct scheduler *scheduler)
{
    const struct step_limits *limits = &scheduler->config.limits;
    return MIN(limits->sequences, limits->rows) - scheduler->running_count;
}

/* For a tenant with a waiting request: whether its key's limit keeps that from running. */
static bool is_at_limit(const struct scheduler *scheduler, const struct tenant *tenant)
{
    return tenant_running(tenant) + (tenant->seat_kept == scheduler->walks) >= tenant->seats;
}

static uint32_t reclaimable_pages(const struct scheduler *scheduler)
{
    return scheduler->pool.counts[PAGE_FREE] + scheduler->pool.counts[PAGE_CACHED] +
           residency_evictable_pages(&scheduler->residency);
}

static bool has_room_for(const struct scheduler *scheduler, uint32_t pages)
{
    uint32_t headroom = MIN(scheduler->running_count, scheduler->pool.pages / HEADROOM_DIVISOR);
    return pages + headroom <= reclaimable_pages(scheduler);
}

/* Cached prefixes go before idle adapters, a page at a time and with nobody kept waiting. */
static void reclaim(struct scheduler *scheduler, uint32_t pages, enum eviction_reason reason)
{
    while (scheduler->pool.counts[PAGE_FREE] < pages)
        if (!prefix_cache_evict(&scheduler->cache))
            residency_evict(&scheduler->residency, reason);
}

static uint32_t pages_lacking(const struct sequence *sequence)
{
    return holding_pages_lacking(&sequence->holding, sequence_reach(sequence));
}

static void give_pages(struct scheduler *scheduler, struct sequence *sequence)
{
    reclaim(scheduler, pages_lacking(sequence), EVICTED_FOR_KV);
    holding_grow(&sequence->holding, &scheduler->cache, sequence_reach(sequence));
}

/* ---- Admitting one request */

static bool is_overdue(const struct walk *walk, int64_t since_us)
{
    return walk->now_us - since_us >= PATIENCE_US;
}

static enum wait_cause lack_pages(struct walk *walk, int64_t since_us)
{
    walk->looked_ahead++;
    walk->over = is_overdue(walk, since_us);
    return WAIT_KV_PAGES;
}

/* Loads what the mix lacks, if there is room for that and for the sequence, which may be NULL. */
static enum wait_cause seek_adapters(struct scheduler *scheduler, struct walk *walk,
                                     const struct mix *mix, const struct sequence *sequence,
                                     int64_t since_us)
{
    struct residency *residency = &scheduler->residency;
    uint32_t missing = mix_missing_pages(mix);
    if (walk->behind_starved && (missing || mix_is_closed(mix)))
        return WAIT_ADAPTER_CEILING;
    residency_claim(residency, mix);
    if (!missing)
        return mix_wait_cause(mix);

    uint32_t excess = residency_excess_pages(residency, mix);
    if (excess > residency_evictable_pages(residency)) {
        if (is_overdue(walk, since_us)) {
            residency_close(residency, excess);
            walk->behind_starved = true;
        }
        return WAIT_ADAPTER_CEILING;
    }
    uint32_t kv_pages = sequence ? sequence_pages_needed(sequence, &scheduler->cache) : 0;
    if (!has_room_for(scheduler, missing + kv_pages))
        return lack_pages(walk, since_us);

    while (residency_excess_pages(residency, mix) > 0)
        residency_evict(residency, EVICTED_FOR_ADAPTER);
    reclaim(scheduler, missing, EVICTED_FOR_ADAPTER);
    residency_load(residency, mix, walk->now_us);
    return mix_wait_cause(mix);
}

/* The part of its wait during which one of its versions was on its way. */
static int64_t time_spent_loading(const struct sequence *sequence)
{
    int64_t longest_us = 0;
    for (uint32_t i = 0; i < sequence->mix->count; i++) {
        const struct resident *resident = sequence->mix->residents[i];
        int64_t from_us = MAX(resident->load_started_us, sequence->arrived_us);
        longest_us = MAX(longest_us, resident->load_ended_us - from_us);
    }
    return longest_us;
}

static void admit(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us)
{
    queue_remove(&scheduler->queue, sequence);
    struct sequence *other;
    TAILQ_FOREACH (other, &scheduler->running, link)
        holding_meet(&sequence->holding, &other->holding, other->computed);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    scheduler->running_count++;
    sequence->running = true;
    sequence->has_preempted = false;
    sequence->passed = 0;
    residency_lease(&scheduler->residency, sequence->mix, now_us);
    sequence_take_cached(sequence, &scheduler->cache);
    give_pages(scheduler, sequence);
    if (!sequence->started) {
        sequence->load_us = time_spent_loading(sequence);
        sequence->cached_tokens = sequence->computed;
    }
}

static enum wait_cause try_to_admit(struct scheduler *scheduler, struct walk *walk,
                                    struct sequence *sequence, int64_t since_us)
{
    if (is_at_limit(scheduler, sequence->tenant))
        return WAIT_KEY_LIMIT;
    enum wait_cause cause = seek_adapters(scheduler, walk, sequence->mix, sequence, since_us);
    if (admission_free_seats(scheduler) == 0) {
        walk->looked_ahead++;
        return cause ? cause : WAIT_STEP_ROOM;
    }
    if (cause)
        return cause;
    if (!has_room_for(scheduler, sequence_pages_needed(sequence, &scheduler->cache)))
        return lack_pages(walk, since_us);
    admit(scheduler, sequence, walk->now_us);
    return WAIT_NONE;
}

/* ---- Tenants below their share */

static void preempt(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us)
{
    sequence->preemptions += sequence->started;
    scheduler->totals.preemptions += sequence->started;
    admission_requeue(scheduler, sequence, now_us);
}

/* These two preempt for a waiting request, and return false if nobody has to give way to it. */
static bool take_seat(struct scheduler *scheduler, const struct sequence *waiting, int64_t now_us)
{
    struct sequence *victim = shares_victim(scheduler, waiting->tenant);
    if (victim)
        preempt(scheduler, victim, now_us);
    return victim != NULL;
}

static bool take_ceiling_room(struct scheduler *scheduler, const struct sequence *waiting,
                              int64_t now_us)
{
    uint32_t excess = residency_excess_pages(&scheduler->residency, waiting->mix);
    uint32_t evictable = residency_evictable_pages(&scheduler->residency);
    if (!mix_missing_pages(waiting->mix) || excess <= evictable)
        return false;
    const struct resident *version =
        shares_victim_content(scheduler, waiting->tenant, excess - evictable);
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running), *next; version && sequence;
         sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (mix_names(sequence->mix, version))
            preempt(scheduler, sequence, now_us);
    }
    return version != NULL;
}

/* Once it has preempted it counts as starved, so that its victims don't get the room back. */
static enum wait_cause admit_to_share(struct scheduler *scheduler, struct walk *walk,
                                      struct sequence *sequence)
{
    const struct walk before = *walk;
    bool between_steps = scheduler->batch.used.rows == 0;
    bool may_preempt = between_steps && before.now_us - sequence->arrived_us >= SHARE_PATIENCE_US;
    for (;; *walk = before, sequence->has_preempted = true) {
        int64_t since_us =
            sequence->has_preempted ? before.now_us - PATIENCE_US : sequence->arrived_us;
        enum wait_cause lack = try_to_admit(scheduler, walk, sequence, since_us);
        scheduler->versions_closed |= walk->behind_starved;
        bool took = false;
        if (may_preempt && (lack == WAIT_STEP_ROOM || lack == WAIT_KV_PAGES))
            took = take_seat(scheduler, sequence, before.now_us);
        else if (may_preempt && lack == WAIT_ADAPTER_CEILING && !before.behind_starved)
            took = take_ceiling_room(scheduler, sequence, before.now_us);
        if (!took)
            return lack;
    }
}

/* None of them holds up another, but one that is starved holds up the walk that follows. Returns
 * how many requests it admitted. */
static uint32_t visit_shares(struct scheduler *scheduler, struct walk *rest)
{
    bool behind_order = rest->behind_starved;
    const struct tenant *busiest = shares_busiest(scheduler), *tenant;
    uint32_t admitted = 0;
    TAILQ_FOREACH (tenant, &scheduler->queue.tenant_list, link)
        for (struct sequence *first; (first = TAILQ_FIRST(&tenant->line)) &&
                                     (first->has_preempted || tenant_is_behind(tenant, busiest));) {
            bool held_back = behind_order || first->turn > scheduler->last_passing_turn;
            struct walk walk = {.now_us = rest->now_us, .behind_starved = held_back};
            first->cause = admit_to_share(scheduler, &walk, first);
            first->walk = scheduler->walks;
            if (!first->cause || first->has_preempted)
                busiest = shares_busiest(scheduler);
            if (walk.over)
                scheduler->starved = first;
            rest->over |= walk.over;
            rest->behind_starved |= walk.behind_starved && !held_back;
            if (first->cause)
                break;
            admitted++;
        }
    return admitted;
}

/* ---- The walk */

/* The first request that is starved under the ceiling lets the shares take one round of the seats.
 */
static void visit_queue(struct scheduler *scheduler, struct walk *walk, uint32_t passing)
{
    const struct sequence *first_starved = NULL;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->queue.waiting), *next;
         sequence && !walk->over && walk->looked_ahead < LOOK_AHEAD; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        sequence->cause = try_to_admit(scheduler, walk, sequence, sequence->arrived_us);
        sequence->walk = scheduler->walks;
        if (walk->over)
            scheduler->starved = sequence;
        if (sequence->cause != WAIT_ADAPTER_CEILING || !is_overdue(walk, sequence->arrived_us))
            continue;
        sequence->tenant->seat_kept = scheduler->walks;
        if (!first_starved) {
            sequence->passed += passing;
            first_starved = sequence;
        }
    }
    bool passed_enough =
        first_starved && first_starved->passed >= scheduler->config.limits.sequences;
    scheduler->last_passing_turn = passed_enough ? first_starved->turn : INT64_MAX;
}

/* A request that waits for a long one's pages must not keep every other tenant out meanwhile. Once
 * only those that passed it are left, no more do, so that its turn comes. */
static void visit_idle_tenants(struct scheduler *scheduler, const struct walk *rest)
{
    const struct sequence *starved = scheduler->starved, *oldest = TAILQ_FIRST(&scheduler->running);
    if (!starved || !oldest || oldest->overtook == starved->ticket)
        return;
    const struct tenant *tenant;
    TAILQ_FOREACH (tenant, &scheduler->queue.tenant_list, link) {
        struct sequence *first = TAILQ_FIRST(&tenant->line);
        if (!first || first->started || first->walk == scheduler->walks || tenant_running(tenant) ||
            tenant == starved->tenant || tenant->background)
            continue;
        struct walk walk = {.now_us = rest->now_us, .behind_starved = rest->behind_starved};
        first->cause = try_to_admit(scheduler, &walk, first, walk.now_us);
        first->walk = scheduler->walks;
        if (!first->cause)
            first->overtook = starved->ticket;
    }
}

void admission_walk(struct scheduler *scheduler, int64_t now_us)
{
    struct residency *residency = &scheduler->residency;
    struct walk walk = {.now_us = now_us};
    scheduler->walks++;
    scheduler->arrivals_since_walk = 0;
    scheduler->starved = NULL;
    residency_next_round(residency);

    for (struct order *order = TAILQ_FIRST(&scheduler->orders); order && !walk.over;
         order = TAILQ_NEXT(order, link))
        if (order_loads(order))
            seek_adapters(scheduler, &walk, order->mix, NULL, order->begun_us);
    walk.looked_ahead = 0;

    uint32_t passing = visit_shares(scheduler, &walk);
    visit_queue(scheduler, &walk, passing);
    visit_idle_tenants(scheduler, &walk);
    bool stopped_short = walk.over || walk.looked_ahead >= LOOK_AHEAD;
    scheduler->rest_cause =
        stopped_short && admission_free_seats(scheduler) ? WAIT_KV_PAGES : WAIT_STEP_ROOM;

    if (scheduler->versions_closed && !walk.behind_starved)
        residency_reopen(residency);
    scheduler->versions_closed = walk.behind_starved;

    /* Left over from a request that was taken under a higher ceiling. */
    while (scheduler->pool.counts[PAGE_ADAPTER] > residency->ceiling_pages &&
           residency_evictable_pages(residency) > 0)
        residency_evict(residency, EVICTED_BY_FRACTION);
}

void admission_prefetch(struct scheduler *scheduler)
{
    const struct sequence *sequence = TAILQ_FIRST(&scheduler->queue.waiting);
    for (int i = 0; sequence && i < LOOK_AHEAD; i++, sequence = TAILQ_NEXT(sequence, link))
        residency_prefetch(&scheduler->residency, sequence->mix);
}

/* ---- Running requests */

void admission_release(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us)
{
    sequence_release_pages(sequence, &scheduler->cache);
    residency_end_lease(&scheduler->residency, sequence->mix, now_us);
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    scheduler->running_count--;
    sequence->running = false;
}

void admission_requeue(struct scheduler *scheduler, struct sequence *sequence, int64_t now_us)
{
    admission_release(scheduler, sequence, now_us);
    sequence->recomputing = sequence->started;
    queue_insert(&scheduler->queue, sequence);
}

/* The youngest, unless its tenant is below its share. */
static struct sequence *victim_of_growth(const struct scheduler *scheduler)
{
    struct sequence *youngest = TAILQ_LAST(&scheduler->running, sequence_list);
    struct sequence *of_busiest = shares_victim(scheduler, youngest->tenant);
    return of_busiest ? of_busiest : youngest;
}

void admission_grow(struct scheduler *scheduler, int64_t now_us)
{
    /* Running requests come before look-ahead loads, but a starved request keeps what it has. */
    residency_next_round(&scheduler->residency);
    if (scheduler->starved)
        residency_claim(&scheduler->residency, scheduler->starved->mix);

    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->running), *next; sequence;
         sequence = next) {
        if (sequence_has_turned_long(sequence)) {
            next = TAILQ_NEXT(sequence, link);
            admission_requeue(scheduler, sequence, now_us);
            continue;
        }
        if (pages_lacking(sequence) <= reclaimable_pages(scheduler)) {
            give_pages(scheduler, sequence);
            next = TAILQ_NEXT(sequence, link);
            continue;
        }
        struct sequence *victim = victim_of_growth(scheduler);
        next = victim == sequence ? TAILQ_NEXT(sequence, link) : sequence;
        preempt(scheduler, victim, now_us);
    }
}

uint32_t admission_draft_room(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const uint32_t *counts = scheduler->pool.counts;
    return holding_room(&sequence->holding, sequence->token_count,
                        counts[PAGE_FREE] + counts[PAGE_CACHED]);
}

void admission_cover_draft(struct scheduler *scheduler, struct sequence *sequence)
{
    give_pages(scheduler, sequence);
}
