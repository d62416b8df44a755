/* residency.c - leases, pins and eviction.
 *
 * A version's worth is what keeping it saves for each page it takes: its recent uses, each of
 * which counts half as much after HALF_LIFE_US, times the cost of a reload, over its size. It is
 * kept as a logarithm with the clock folded in, so worths compare without ever being aged.
 */
#include "engine/scheduler/memory/residency.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"

#define HALF_LIFE_US 60e6

/* What any load costs beyond its bytes, in the time it takes to copy a page. */
#define LOAD_OVERHEAD_PAGES 4.0

void residency_init(struct residency *residency, struct pool *pool, struct residency_hooks hooks)
{
    *residency = (struct residency){.pool = pool, .hooks = hooks, .round = 1};
    TAILQ_INIT(&residency->placed);
    TAILQ_INIT(&residency->pins);
}

static void free_resident(struct residency *residency, struct resident *resident)
{
    residency->hooks.release(resident->facts.content);
    free(resident->pages);
    free(resident);
}

void residency_destroy(struct residency *residency)
{
    assert(residency->mixes.count == 0);
    size_t cursor = 0;
    for (struct resident *resident; (resident = table_next(&residency->residents, &cursor));)
        free_resident(residency, resident);
    table_free(&residency->residents);
    table_free(&residency->mixes);
}

struct resident *residency_find(const struct residency *residency, const struct digest *digest)
{
    return table_get(&residency->residents, digest, sizeof *digest);
}

static struct resident *find_or_add(struct residency *residency, const struct content_facts *facts)
{
    struct resident *resident = residency_find(residency, &facts->digest);
    if (resident) {
        resident->facts.name = facts->name; /* Names can share content, and the latest is shown. */
        return resident;
    }
    resident = xcalloc(1, sizeof *resident);
    resident->facts = *facts;
    resident->warmth = -INFINITY;
    residency->hooks.retain(facts->content);
    table_put(&residency->residents, &resident->facts.digest, sizeof facts->digest, resident);
    return resident;
}

static void forget_if_unused(struct residency *residency, struct resident *resident)
{
    if (resident->mixes || resident->pinned || resident->state != RESIDENT_WANTED)
        return;
    table_remove(&residency->residents, &resident->facts.digest, sizeof resident->facts.digest);
    free_resident(residency, resident);
}

/* ---- Mixes */

struct digest mix_key(const struct mix_term *terms, uint32_t count)
{
    struct hasher *hasher = hasher_new();
    for (uint32_t i = 0; i < count; i++) {
        hasher_add(hasher, &terms[i].facts.digest, sizeof terms[i].facts.digest);
        hasher_add(hasher, &terms[i].weight, sizeof terms[i].weight);
    }
    return hasher_finish(hasher);
}

static void add_term(struct mix *mix, struct resident *resident, float weight)
{
    uint32_t at = 0;
    while (at < mix->count && mix->residents[at] != resident)
        at++;
    if (at == mix->count) {
        mix->residents[mix->count++] = resident;
        mix->pages += resident->facts.pages;
        mix->bands += band_count(resident->facts.rank);
        resident->mixes++;
    }
    mix->weights[at] += weight;
}

struct mix *residency_mix(struct residency *residency, const struct mix_term *terms, uint32_t count)
{
    struct digest key = mix_key(terms, count);
    struct mix *mix = table_get(&residency->mixes, &key, sizeof key);
    if (!mix) {
        mix = xcalloc(1, sizeof *mix);
        mix->key = key;
        for (uint32_t i = 0; i < count; i++)
            add_term(mix, find_or_add(residency, &terms[i].facts), terms[i].weight);
        table_put(&residency->mixes, &mix->key, sizeof mix->key, mix);
    }
    mix->references++;
    return mix;
}

void residency_release_mix(struct residency *residency, struct mix *mix)
{
    if (--mix->references > 0)
        return;
    table_remove(&residency->mixes, &mix->key, sizeof mix->key);
    for (uint32_t i = 0; i < mix->count; i++) {
        mix->residents[i]->mixes--;
        forget_if_unused(residency, mix->residents[i]);
    }
    free(mix);
}

uint32_t mix_missing_pages(const struct mix *mix)
{
    uint32_t pages = 0;
    for (uint32_t i = 0; i < mix->count; i++)
        if (mix->residents[i]->state == RESIDENT_WANTED)
            pages += mix->residents[i]->facts.pages;
    return pages;
}

uint32_t mix_unpinned_pages(const struct mix *mix)
{
    uint32_t pages = 0;
    for (uint32_t i = 0; i < mix->count; i++)
        if (!mix->residents[i]->pinned)
            pages += mix->residents[i]->facts.pages;
    return pages;
}

bool mix_names(const struct mix *mix, const struct resident *resident)
{
    for (uint32_t i = 0; i < mix->count; i++)
        if (mix->residents[i] == resident)
            return true;
    return false;
}

bool mix_is_closed(const struct mix *mix)
{
    for (uint32_t i = 0; i < mix->count; i++)
        if (mix->residents[i]->closed)
            return true;
    return false;
}

enum wait_cause mix_wait_cause(const struct mix *mix)
{
    enum wait_cause cause = WAIT_NONE;
    for (uint32_t i = 0; i < mix->count; i++) {
        const struct resident *resident = mix->residents[i];
        if (resident->state == RESIDENT_WANTED || resident->draining)
            return WAIT_ADAPTER_CEILING;
        if (resident->state == RESIDENT_READING)
            cause = WAIT_DISK_TO_HOST;
        else if (resident->state == RESIDENT_COPYING && cause == WAIT_NONE)
            cause = WAIT_HOST_TO_DEVICE;
    }
    return cause;
}

/* ---- Use */

static bool is_idle(const struct resident *resident)
{
    return resident->state == RESIDENT_READY && !resident->leases && !resident->pinned;
}

static bool is_claimed(const struct residency *residency, const struct resident *resident)
{
    return resident->claimed_round == residency->round;
}

/* Call with -1 before changing what is_idle or is_claimed reads, and with +1 after. */
static void tally(struct residency *residency, const struct resident *resident, int sign)
{
    uint32_t pages = is_idle(resident) ? (uint32_t)sign * resident->facts.pages : 0;
    residency->idle_pages += pages;
    if (is_claimed(residency, resident))
        residency->claimed_idle_pages += pages;
}

static void count_use(struct resident *resident, int64_t now_us)
{
    double half_lives = (double)now_us / HALF_LIFE_US;
    resident->warmth = log2(exp2(resident->warmth - half_lives) + 1) + half_lives;
    resident->used_us = now_us;
}

static void remove_from_pool(struct residency *residency, struct resident *resident)
{
    assert(!resident->leases);
    tally(residency, resident, -1);
    for (uint32_t i = resident->facts.pages; i-- > 0;)
        pool_move(residency->pool, resident->pages[i], PAGE_FREE);
    free(resident->pages);
    resident->pages = NULL;
    resident->state = RESIDENT_WANTED;
    resident->draining = resident->closed = false;
    TAILQ_REMOVE(&residency->placed, resident, link);
    forget_if_unused(residency, resident);
}

static void evict(struct residency *residency, struct resident *resident,
                  enum eviction_reason reason)
{
    residency->evictions++;
    residency->hooks.evicted(residency->hooks.context, resident, reason);
    remove_from_pool(residency, resident);
}

static void evict_if_drained(struct residency *residency, struct resident *resident)
{
    if (resident->draining && is_idle(resident))
        evict(residency, resident, resident->drain_reason);
}

void residency_lease(struct residency *residency, const struct mix *mix, int64_t now_us)
{
    assert(mix_wait_cause(mix) == WAIT_NONE);
    for (uint32_t i = 0; i < mix->count; i++) {
        tally(residency, mix->residents[i], -1);
        mix->residents[i]->leases++;
        count_use(mix->residents[i], now_us);
    }
}

void residency_end_lease(struct residency *residency, const struct mix *mix, int64_t now_us)
{
    for (uint32_t i = 0; i < mix->count; i++) {
        struct resident *resident = mix->residents[i];
        assert(resident->leases > 0);
        resident->leases--;
        resident->used_us = now_us;
        tally(residency, resident, +1);
        evict_if_drained(residency, resident);
    }
}

void residency_next_round(struct residency *residency)
{
    residency->round++;
    residency->claimed_idle_pages = 0;
}

void residency_claim(struct residency *residency, const struct mix *mix)
{
    for (uint32_t i = 0; i < mix->count; i++) {
        tally(residency, mix->residents[i], -1);
        mix->residents[i]->claimed_round = residency->round;
        tally(residency, mix->residents[i], +1);
    }
}

uint32_t residency_evictable_pages(const struct residency *residency)
{
    return residency->idle_pages - residency->claimed_idle_pages;
}

uint32_t residency_no_role_pages(const struct residency *residency)
{
    uint32_t pages = 0;
    const struct resident *resident;
    TAILQ_FOREACH (resident, &residency->placed, link)
        if (is_idle(resident) && !residency->hooks.role(resident->facts.content))
            pages += resident->facts.pages;
    return pages;
}

/* ---- Arrival */

uint32_t residency_excess_pages(const struct residency *residency, const struct mix *mix)
{
    /* A request taken before the ceiling fell, or pins rose, may still run, alone beside them. */
    uint32_t ceiling =
        MAX(residency->ceiling_pages, residency->pinned_pages + mix_unpinned_pages(mix));
    uint32_t wanted = residency->pool->counts[PAGE_ADAPTER] + mix_missing_pages(mix);
    return wanted > ceiling ? wanted - ceiling : 0;
}

void residency_prefetch(struct residency *residency, const struct mix *mix)
{
    for (uint32_t i = 0; i < mix->count; i++) {
        struct resident *resident = mix->residents[i];
        if (resident->state == RESIDENT_WANTED && !resident->prefetched)
            resident->prefetched = residency->hooks.prefetch(residency->hooks.context, resident);
    }
}

void residency_load(struct residency *residency, const struct mix *mix, int64_t now_us)
{
    for (uint32_t i = 0; i < mix->count; i++) {
        struct resident *resident = mix->residents[i];
        if (resident->state != RESIDENT_WANTED)
            continue;
        resident->pages = xcalloc(resident->facts.pages, sizeof *resident->pages);
        for (uint32_t page = 0; page < resident->facts.pages; page++)
            resident->pages[page] = pool_take(residency->pool, PAGE_ADAPTER);
        resident->state = RESIDENT_READING;
        resident->prefetched = false;
        resident->load_started_us = now_us;
        TAILQ_INSERT_TAIL(&residency->placed, resident, link);
        residency->hooks.load(residency->hooks.context, resident);
    }
}

void residency_loaded(struct residency *residency, struct resident *resident, int64_t now_us)
{
    assert(resident->state == RESIDENT_READING || resident->state == RESIDENT_COPYING);
    resident->state = RESIDENT_READY;
    resident->load_ended_us = now_us;
    if (!resident->users) /* A preload counts as a use; a request will count its own. */
        count_use(resident, now_us);
    tally(residency, resident, +1);
    evict_if_drained(residency, resident);
}

void residency_load_failed(struct residency *residency, struct resident *resident)
{
    assert(resident->state == RESIDENT_READING || resident->state == RESIDENT_COPYING);
    remove_from_pool(residency, resident);
}

/* ---- Departure */

static double worth(const struct resident *resident)
{
    return resident->warmth + log2(1 + LOAD_OVERHEAD_PAGES / resident->facts.pages);
}

/* Whether `a` should leave before `b`: what is soonest gone, then what nobody is waiting for, then
 * what no name points to. */
static bool leaves_before(const struct residency *residency, const struct resident *a,
                          const struct resident *b)
{
    if (a->state != b->state)
        return a->state > b->state;
    if (a->leases != b->leases)
        return a->leases < b->leases;
    if (!a->users != !b->users)
        return !a->users;
    unsigned role_a = residency->hooks.role(a->facts.content);
    unsigned role_b = residency->hooks.role(b->facts.content);
    return role_a != role_b ? role_a < role_b : worth(a) < worth(b);
}

typedef bool resident_test(const struct residency *residency, const struct resident *resident);

static struct resident *first_to_leave(const struct residency *residency, resident_test *eligible)
{
    struct resident *best = NULL;
    struct resident *resident;
    TAILQ_FOREACH (resident, &residency->placed, link)
        if (eligible(residency, resident) && (!best || leaves_before(residency, resident, best)))
            best = resident;
    return best;
}

static bool can_evict(const struct residency *residency, const struct resident *resident)
{
    return is_idle(resident) && !is_claimed(residency, resident);
}

static bool can_drain(const struct residency *residency, const struct resident *resident)
{
    (void)residency;
    return !resident->pinned && !resident->draining;
}

static bool can_close(const struct residency *residency, const struct resident *resident)
{
    return can_drain(residency, resident) && !resident->closed && !is_claimed(residency, resident);
}

void residency_evict(struct residency *residency, enum eviction_reason reason)
{
    struct resident *victim = first_to_leave(residency, can_evict);
    assert(victim);
    evict(residency, victim, reason);
}

void residency_drain(struct residency *residency, struct resident *resident,
                     enum eviction_reason reason)
{
    assert(!resident->pinned);
    if (resident->state == RESIDENT_WANTED)
        return;
    resident->draining = true;
    resident->drain_reason = reason;
    evict_if_drained(residency, resident);
}

void residency_shed(struct residency *residency)
{
    uint32_t staying = 0;
    struct resident *resident;
    TAILQ_FOREACH (resident, &residency->placed, link)
        staying += resident->draining ? 0 : resident->facts.pages;
    while (staying > residency->ceiling_pages &&
           (resident = first_to_leave(residency, can_drain))) {
        staying -= resident->facts.pages;
        residency_drain(residency, resident, EVICTED_BY_FRACTION);
    }
}

void residency_close(struct residency *residency, uint32_t pages)
{
    uint32_t closed = 0;
    struct resident *resident;
    TAILQ_FOREACH (resident, &residency->placed, link)
        if ((resident->closed || resident->draining) && !is_claimed(residency, resident))
            closed += resident->facts.pages;
    while (closed < pages && (resident = first_to_leave(residency, can_close))) {
        resident->closed = true;
        closed += resident->facts.pages;
    }
}

void residency_reopen(struct residency *residency)
{
    struct resident *resident;
    TAILQ_FOREACH (resident, &residency->placed, link)
        resident->closed = false;
}

void residency_set_pinned(struct residency *residency, struct resident *resident, bool pinned)
{
    if (resident->pinned == pinned)
        return;
    tally(residency, resident, -1);
    resident->pinned = pinned;
    tally(residency, resident, +1);
    if (pinned) {
        TAILQ_INSERT_TAIL(&residency->pins, resident, pin_link);
        residency->pinned_pages += resident->facts.pages;
        resident->draining = resident->closed = false;
    } else {
        TAILQ_REMOVE(&residency->pins, resident, pin_link);
        residency->pinned_pages -= resident->facts.pages;
    }
}

void residency_lose_device(struct residency *residency)
{
    for (struct resident *resident = TAILQ_FIRST(&residency->placed), *next; resident;
         resident = next) {
        next = TAILQ_NEXT(resident, link);
        if (resident->state == RESIDENT_READY)
            evict(residency, resident, EVICTED_WITH_WORKER);
    }
}
