/* host_cache.h - packed versions in RAM, in one memfd that the workers map too.
 *
 * Page p starts at byte p * page.bytes. The file is sparse, and its low pages are used first. No
 * hole is ever punched in it, because a GPU worker page-locks what has been used.
 * Any thread may call in, and no call waits for the disk.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "adapters/content.h"
#include "base/error.h"
#include "history/history.h"

struct host_cache;

/* A share of the memory that is free and within the cgroup's limit, once `reserved_bytes` more of
 * it have gone to other uses, such as a CPU worker's weights and pool. */
uint64_t host_cache_default_bytes(uint64_t reserved_bytes);

/* The size is rounded down to whole pages. `history` may be NULL. */
bool host_cache_new(uint64_t size_bytes, uint32_t page_bytes, struct history *history,
                    struct host_cache **out, struct error *err);

/* Acquires still waiting are called back with ERR_CANCELLED. NULL is allowed. */
void host_cache_free(struct host_cache *cache);

/* The memfd, for WORKER_HOST_CACHE. It stays the cache's. */
int host_cache_fd(const struct host_cache *cache);

/* From now on, has memory ready for this much beyond the highest page ever used. */
void host_cache_touch_ahead(struct host_cache *cache, uint64_t margin_bytes);

/* How much of the file, from its start, has been used or lies within that margin. It only grows. */
uint64_t host_cache_reach_bytes(const struct host_cache *cache);

/* On success `err` is NULL, and `pages` lists the version's version->pages host pages in order; the
 * list and their content stay as they are until host_cache_release. On failure `pages` is NULL and
 * there is nothing to release. No lock is held, so it may call the cache; it should be brief. */
typedef void host_cache_callback(void *context, struct content *content, const uint32_t *pages,
                                 const struct error *err);

/* Brings the version into RAM and holds it there. Calls back exactly once: on a loading thread, or
 * before returning if the answer is known. Concurrent acquires share one load. While held versions
 * leave no room it waits, in order of arrival. One that could never fit is ERR_TOO_LARGE. */
void host_cache_acquire(struct host_cache *cache, struct content *content,
                        host_cache_callback *callback, void *context);

/* Starts to bring in a version that will be acquired soon. False when that could delay an acquire,
 * so that it is worth asking again later. */
bool host_cache_prefetch(struct host_cache *cache, struct content *content);

/* Withdraws an acquire. True: it will not be called back. False: it has been, or is being. */
bool host_cache_cancel(struct host_cache *cache, struct content *content, void *context);

/* Once for each successful acquire. The version stays cached until its room is needed. */
void host_cache_release(struct host_cache *cache, struct content *content);

/* Sends the version back to disk: now, which returns true, or else once it is no longer held.
 * `reason` completes "Dropped from the host cache: ...". */
bool host_cache_drop(struct host_cache *cache, struct content *content, const char *reason);

enum host_state {
    HOST_ABSENT,
    HOST_WAITING, /* for room, or for a loading thread */
    HOST_LOADING,
    HOST_RESIDENT,
};

struct host_status {
    enum host_state state;
    uint32_t holds;
    uint64_t loaded_bytes; /* of version->size_bytes */
    int64_t since_us;      /* when it entered the state, by clock_now_us */
    bool failed;           /* absent because its last load failed; the history says why */
};

struct host_status host_cache_status(struct host_cache *cache, const struct content *content);

struct host_listing {
    struct digest digest;
    struct host_status status;
};

/* Of every version that is here, on its way or failed, at one moment. Free it. */
struct host_listing *host_cache_list(struct host_cache *cache, size_t *count);

struct host_usage {
    uint64_t size_bytes;
    uint64_t used_bytes;
    uint64_t held_bytes; /* the part of used_bytes that can't be evicted */
    uint32_t resident;   /* versions */
    uint32_t loading;    /* versions, those waiting included */
    uint32_t failed;     /* versions whose last load did */
    uint64_t hits;       /* these three count from the start */
    uint64_t loads;
    uint64_t evictions;
};

struct host_usage host_cache_usage(struct host_cache *cache);

/* The part of used_bytes that is the first to go. It looks at every version here. */
uint64_t host_cache_no_role_bytes(struct host_cache *cache);
