/* prefix_cache.h - the pool's KV pages: who holds them, and which can be found again by content.
 *
 * A full page's key is the digest of the key before it and of its tokens. The chain starts from
 * all else that shapes or fences KV: versions, weights, tenant and salt. A published page is never
 * written again, so any number of requests can hold it.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "base/digest.h"
#include "base/table.h"
#include "engine/scheduler/memory/pool.h"

struct kv_page {
    struct digest key;
    uint32_t holders;
    bool published;
    TAILQ_ENTRY(kv_page) link;
};

struct prefix_cache {
    struct pool *pool;
    struct kv_page *pages; /* one for each page of the pool */
    struct table by_key;
    TAILQ_HEAD(, kv_page) unheld; /* least recently released first */
};

void prefix_cache_init(struct prefix_cache *cache, struct pool *pool);
void prefix_cache_destroy(struct prefix_cache *cache);

struct digest prefix_key(const struct digest *before, const uint32_t *tokens, uint32_t count);

/* Holds a free page, which must exist. */
uint32_t prefix_cache_take(struct prefix_cache *cache);

/* The page published under the key, or NO_PAGE. */
uint32_t prefix_cache_find(const struct prefix_cache *cache, const struct digest *key);
void prefix_cache_hold(struct prefix_cache *cache, uint32_t page);

/* Release a request's pages last to first: a page is of no use without those before it. */
void prefix_cache_release(struct prefix_cache *cache, uint32_t page);

/* For a held, full page. If the key is taken, the page stays private. */
void prefix_cache_publish(struct prefix_cache *cache, uint32_t page, const struct digest *key);

/* Frees the least recently used page that nobody holds. False when there is none. */
bool prefix_cache_evict(struct prefix_cache *cache);
