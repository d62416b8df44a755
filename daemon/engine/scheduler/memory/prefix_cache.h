/* prefix_cache.h - the pool's blocks of KV and state: who holds them, and which can be found again
 * by content.
 *
 * A block goes by the id of its first page. A full block's key is the digest of the key before it
 * and of its tokens, and a saved state has the key of the block at whose end it was saved. The
 * chain starts from all else that shapes or fences KV: versions, weights, tenant and salt. A
 * published block is never written again, so any number of requests can hold it.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "base/digest.h"
#include "base/table.h"
#include "engine/scheduler/memory/pool.h"
#include "kernels/cache.h"

/* All but next_page is set only in a block's first page. */
struct cache_page {
    struct digest key;
    uint32_t next_page; /* of its block, or NO_PAGE */
    uint32_t holders;
    enum cache_group group;
    bool published;
    bool reused; /* some request other than the one that published it has wanted it */
    TAILQ_ENTRY(cache_page) link;
};

struct prefix_cache {
    struct pool *pool;
    struct cache_shape shape;
    struct cache_page *pages; /* one for each page of the pool */
    struct table by_key[CACHE_GROUPS];
    TAILQ_HEAD(, cache_page) unheld; /* the first to be evicted comes first */
    uint32_t held_pages[CACHE_GROUPS];
    uint32_t cached_pages[CACHE_GROUPS];
};

void prefix_cache_init(struct prefix_cache *cache, struct pool *pool,
                       const struct cache_shape *shape);
void prefix_cache_destroy(struct prefix_cache *cache);

struct digest prefix_key(const struct digest *before, const uint32_t *tokens, uint32_t count);

/* Holds a new block, whose pages must be free. */
uint32_t prefix_cache_take(struct prefix_cache *cache, enum cache_group group);

/* The same if evicting cached blocks can free enough, and else NO_PAGE. */
uint32_t prefix_cache_try_take(struct prefix_cache *cache, enum cache_group group);

/* Writes a block's pages in order, and returns the end of them. */
uint32_t *prefix_cache_list_pages(const struct prefix_cache *cache, uint32_t block, uint32_t *out);

/* The block published under the key, or NO_PAGE. */
uint32_t prefix_cache_find(const struct prefix_cache *cache, enum cache_group group,
                           const struct digest *key);
void prefix_cache_hold(struct prefix_cache *cache, uint32_t block);

/* Release a request's blocks last to first: full KV is of no use without what comes before it. */
void prefix_cache_release(struct prefix_cache *cache, uint32_t block);

/* For a block that is unlikely to be wanted: unless it has been, it is the next to be evicted. */
void prefix_cache_release_cold(struct prefix_cache *cache, uint32_t block);

/* For a held, full block. If the key is taken, the block stays private and this returns false. */
bool prefix_cache_publish(struct prefix_cache *cache, uint32_t block, const struct digest *key);

/* Counts the block under the key as just used. False if there is none. */
bool prefix_cache_touch(struct prefix_cache *cache, enum cache_group group,
                        const struct digest *key);

/* Frees the block under the key, unless it is held or has been reused. */
void prefix_cache_withdraw(struct prefix_cache *cache, enum cache_group group,
                           const struct digest *key);

/* Frees the least recently used block that nobody holds. False when there is none. */
bool prefix_cache_evict(struct prefix_cache *cache);
