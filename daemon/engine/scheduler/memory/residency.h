/* residency.h - which versions are on one device, who needs them, and which should leave.
 *
 *   WANTED -> READING -> COPYING -> READY -> WANTED
 *
 * A version has its pool pages from READING on, so a load that has started always has a place to
 * land and holds host memory only while it is copied. It leaves only when READY and without a
 * lease. It has a record while it has pages or a mix names it; the rest of the catalog costs
 * nothing here.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "base/digest.h"
#include "base/table.h"
#include "engine/request.h"
#include "engine/scheduler/memory/pool.h"
#include "engine/status.h"

/* All that scheduling knows of a version. */
struct content_facts {
    struct content *content; /* opaque here; it owns the name */
    const char *name;
    struct digest digest;
    uint32_t pages;
    uint32_t rank;
    uint32_t features;
    uint32_t vocab;
};

enum eviction_reason {
    EVICTED_FOR_ADAPTER,
    EVICTED_FOR_KV,
    EVICTED_BY_COMMAND,
    EVICTED_BY_FRACTION,
    EVICTED_WITH_WORKER,
};

struct resident {
    struct content_facts facts;
    enum resident_state state; /* never RESIDENT_DRAINING, which is `draining` here */
    uint32_t *pages;
    uint32_t mixes;
    uint32_t users;  /* live requests, running or not */
    uint32_t leases; /* running requests */
    bool pinned;
    bool draining; /* takes no new lease, and leaves with the last */
    enum eviction_reason drain_reason;
    bool closed;            /* its room is promised to a starved request */
    bool prefetched;        /* since its last load began */
    uint64_t claimed_round; /* see residency_claim */
    uint64_t counted_step;
    double warmth;
    int64_t used_us;
    int64_t load_started_us;
    int64_t load_ended_us;
    TAILQ_ENTRY(resident) link;
    TAILQ_ENTRY(resident) pin_link;
};

struct mix_term {
    struct content_facts facts;
    float weight;
};

/* A list of versions with weights, shared by all who name the same list. The base's is empty. */
struct mix {
    struct digest key;
    uint32_t references;
    uint32_t count;
    struct resident *residents[MAX_REQUEST_TERMS];
    float weights[MAX_REQUEST_TERMS];
    uint32_t pages; /* over its versions, as are the bands of their ranks */
    uint32_t bands;
    uint32_t batch_group; /* scratch for batch.c */
};

struct residency_hooks {
    void *context;
    void (*retain)(struct content *content);
    void (*release)(struct content *content);
    /* Start to fill resident->pages. The outcome is reported later, never from inside the call. */
    void (*load)(void *context, struct resident *resident);
    /* The version will be loaded when there is room. Returns false to be told again. */
    bool (*prefetch)(void *context, const struct resident *resident);
    void (*evicted)(void *context, const struct resident *resident, enum eviction_reason reason);
    /* Lower roles leave first, and 0 is none. It may change at any time. */
    unsigned (*role)(const struct content *content);
};

struct residency {
    struct pool *pool;
    struct residency_hooks hooks;
    struct table residents;        /* by digest */
    struct table mixes;            /* by key */
    TAILQ_HEAD(, resident) placed; /* those with pages */
    TAILQ_HEAD(, resident) pins;
    uint32_t ceiling_pages;
    uint32_t pinned_pages; /* placed or not */
    uint32_t idle_pages;   /* ready, unpinned and without a lease */
    uint32_t claimed_idle_pages;
    uint64_t round;
    uint64_t evictions;
};

void residency_init(struct residency *residency, struct pool *pool, struct residency_hooks hooks);

/* Every mix must have been released. */
void residency_destroy(struct residency *residency);

struct resident *residency_find(const struct residency *residency, const struct digest *digest);

/* ---- Mixes */

struct digest mix_key(const struct mix_term *terms, uint32_t count);

/* A version named twice counts once, with the sum of its weights. */
struct mix *residency_mix(struct residency *residency, const struct mix_term *terms,
                          uint32_t count);
void residency_release_mix(struct residency *residency, struct mix *mix);

uint32_t mix_missing_pages(const struct mix *mix);
uint32_t mix_unpinned_pages(const struct mix *mix);
bool mix_names(const struct mix *mix, const struct resident *resident);
bool mix_is_closed(const struct mix *mix);

/* What keeps a request from taking a lease right now, or WAIT_NONE. */
enum wait_cause mix_wait_cause(const struct mix *mix);

/* ---- Use */

void residency_lease(struct residency *residency, const struct mix *mix, int64_t now_us);
void residency_end_lease(struct residency *residency, const struct mix *mix, int64_t now_us);

/* A claim keeps a version from eviction until the next round. Waiting requests claim in queue
 * order, so one can evict what those behind it need, and never the reverse. */
void residency_next_round(struct residency *residency);
void residency_claim(struct residency *residency, const struct mix *mix);
uint32_t residency_evictable_pages(const struct residency *residency);

/* Of idle versions that have no role. It looks at all that are placed. */
uint32_t residency_no_role_pages(const struct residency *residency);

/* ---- Arrival */

/* By how many pages loading the rest of the mix would pass the ceiling. */
uint32_t residency_excess_pages(const struct residency *residency, const struct mix *mix);

/* For a mix that has to wait for room: its missing versions can leave the disk meanwhile. */
void residency_prefetch(struct residency *residency, const struct mix *mix);

/* Starts the loads of the mix's missing versions. The pool must have their pages free. */
void residency_load(struct residency *residency, const struct mix *mix, int64_t now_us);
void residency_loaded(struct residency *residency, struct resident *resident, int64_t now_us);
void residency_load_failed(struct residency *residency, struct resident *resident);

/* ---- Departure. Each of these may free the record of a version that no mix names. */

/* Evicts the idle, unclaimed version with the lowest role and worth. One must exist. */
void residency_evict(struct residency *residency, enum eviction_reason reason);

/* Evicts now if it can, and else as soon as it can. Not for a pinned version. */
void residency_drain(struct residency *residency, struct resident *resident,
                     enum eviction_reason reason);

/* Drains versions until those that stay are within the ceiling. */
void residency_shed(struct residency *residency);

/* Closes unclaimed versions, the least busy first, until `pages` are closed. */
void residency_close(struct residency *residency, uint32_t pages);
void residency_reopen(struct residency *residency);

/* For a version that a mix names. */
void residency_set_pinned(struct residency *residency, struct resident *resident, bool pinned);

/* The device lost its memory. No lease may be left. Loads under way keep their pages. */
void residency_lose_device(struct residency *residency);
