/* admission.c - who gets pages.
 *
 * A walk visits preloads and then waiting requests, in order. One that lacks room is passed by
 * those behind it until its patience runs out. Then it is starved, and the room that comes free is
 * kept for it: if it lacks KV pages the walk ends there, and if it lacks room under the ceiling,
 * just enough versions are closed to later requests, so that they fall idle.
 */
#include "engine/scheduler/admission.h"

#include "base/size.h"
#include "engine/scheduler/orders.h"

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
                             struct error *err)
{
    const struct residency *residency = &scheduler->residency;
    uint32_t pages = mix_unpinned_pages(mix);
    if (residency->pinned_pages + pages <= residency->ceiling_pages)
        return true;
    return fail(err, ERR_TOO_LARGE,
                "%s%s needs %s, but the adapter ceiling is %s (%g of a %s pool) and %s of it is "
                "pinned; raise adapter-memory-fraction%s",
                mix->count > 1 ? "the mix with " : "", mix->residents[0]->facts.name,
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
    if (!admission_check_ceiling(scheduler, sequence->mix, err))
        return false;
    struct request *request = &sequence->request;
    uint32_t adapter_pages = scheduler->residency.pinned_pages + mix_unpinned_pages(sequence->mix);
    uint32_t kv_pages = scheduler->pool.pages - adapter_pages;
    uint64_t kv_tokens = (uint64_t)kv_pages * sequence->page_tokens;
    if (request->max_tokens_adjustable && kv_tokens > request->prompt_count)
        request->max_tokens = MIN(request->max_tokens, kv_tokens - request->prompt_count);
    if (sequence_most_pages(sequence) > kv_pages)
        return fail(err, ERR_TOO_LARGE,
                    "the prompt has %u tokens and %u more were asked for, but beside %s of "
                    "adapters the pool holds %llu; shorten the request or raise --pool-size",
                    request->prompt_count, request->max_tokens,
                    size_text(scheduler_bytes(scheduler, adapter_pages)).text,
                    (unsigned long long)kv_tokens);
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
    return sequence_pages_for(sequence, sequence->token_count) - sequence->page_count;
}

static void give_pages(struct scheduler *scheduler, struct sequence *sequence, uint32_t tokens)
{
    uint32_t pages = sequence_pages_for(sequence, tokens);
    reclaim(scheduler, pages - sequence->page_count, EVICTED_FOR_KV);
    while (sequence->page_count < pages)
        sequence->pages[sequence->page_count++] = prefix_cache_take(&scheduler->cache);
}

/* ---- The walk */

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
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    scheduler->running_count++;
    sequence->running = true;
    residency_lease(&scheduler->residency, sequence->mix, now_us);
    sequence_take_cached(sequence, &scheduler->cache);
    give_pages(scheduler, sequence, sequence->token_count);
    if (!sequence->started) {
        sequence->load_us = time_spent_loading(sequence);
        sequence->cached_tokens = sequence->computed;
    }
}

static enum wait_cause try_to_admit(struct scheduler *scheduler, struct walk *walk,
                                    struct sequence *sequence)
{
    enum wait_cause cause =
        seek_adapters(scheduler, walk, sequence->mix, sequence, sequence->arrived_us);
    if (admission_free_seats(scheduler) == 0) {
        walk->looked_ahead++;
        return cause ? cause : WAIT_STEP_ROOM;
    }
    if (cause)
        return cause;
    if (!has_room_for(scheduler, sequence_pages_needed(sequence, &scheduler->cache)))
        return lack_pages(walk, sequence->arrived_us);
    admit(scheduler, sequence, walk->now_us);
    return WAIT_NONE;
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

    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->queue.waiting), *next;
         sequence && !walk.over && walk.looked_ahead < LOOK_AHEAD; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        sequence->cause = try_to_admit(scheduler, &walk, sequence);
        sequence->walk = scheduler->walks;
        if (walk.over)
            scheduler->starved = sequence;
    }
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

static void preempt_youngest(struct scheduler *scheduler, int64_t now_us)
{
    struct sequence *youngest = TAILQ_LAST(&scheduler->running, sequence_list);
    youngest->preemptions += youngest->started;
    scheduler->totals.preemptions += youngest->started;
    admission_requeue(scheduler, youngest, now_us);
}

void admission_grow(struct scheduler *scheduler, int64_t now_us)
{
    /* Running requests come before look-ahead loads, but a starved request keeps what it has. */
    residency_next_round(&scheduler->residency);
    if (scheduler->starved)
        residency_claim(&scheduler->residency, scheduler->starved->mix);

    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        while (sequence->running && pages_lacking(sequence) > reclaimable_pages(scheduler))
            preempt_youngest(scheduler, now_us);
        if (!sequence->running)
            break;
        give_pages(scheduler, sequence, sequence->token_count);
    }
}

uint32_t admission_draft_room(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const uint32_t *counts = scheduler->pool.counts;
    uint64_t pages = (uint64_t)sequence->page_count + counts[PAGE_FREE] + counts[PAGE_CACHED];
    return MIN(pages * sequence->page_tokens - sequence->token_count, UINT32_MAX);
}

void admission_cover_draft(struct scheduler *scheduler, struct sequence *sequence)
{
    give_pages(scheduler, sequence, sequence->computed + sequence->rows);
}
