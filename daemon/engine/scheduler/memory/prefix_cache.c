#include "engine/scheduler/memory/prefix_cache.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"

void prefix_cache_init(struct prefix_cache *cache, struct pool *pool)
{
    *cache = (struct prefix_cache){
        .pool = pool,
        .pages = xcalloc(pool->pages, sizeof *cache->pages),
    };
    TAILQ_INIT(&cache->unheld);
}

void prefix_cache_destroy(struct prefix_cache *cache)
{
    table_free(&cache->by_key);
    free(cache->pages);
}

struct digest prefix_key(const struct digest *before, const uint32_t *tokens, uint32_t count)
{
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, before, sizeof *before);
    hasher_add(hasher, tokens, count * sizeof *tokens);
    return hasher_finish(hasher);
}

uint32_t prefix_cache_take(struct prefix_cache *cache)
{
    uint32_t page = pool_take(cache->pool, PAGE_KV);
    cache->pages[page] = (struct kv_page){.holders = 1};
    return page;
}

uint32_t prefix_cache_find(const struct prefix_cache *cache, const struct digest *key)
{
    const struct kv_page *entry = table_get(&cache->by_key, key, sizeof *key);
    return entry ? (uint32_t)(entry - cache->pages) : NO_PAGE;
}

void prefix_cache_hold(struct prefix_cache *cache, uint32_t page)
{
    struct kv_page *entry = &cache->pages[page];
    assert(entry->published);
    if (entry->holders++ == 0) {
        TAILQ_REMOVE(&cache->unheld, entry, link);
        pool_move(cache->pool, page, PAGE_KV);
    }
}

void prefix_cache_release(struct prefix_cache *cache, uint32_t page)
{
    struct kv_page *entry = &cache->pages[page];
    assert(entry->holders > 0);
    if (--entry->holders > 0)
        return;
    if (entry->published)
        TAILQ_INSERT_TAIL(&cache->unheld, entry, link);
    pool_move(cache->pool, page, entry->published ? PAGE_CACHED : PAGE_FREE);
}

void prefix_cache_publish(struct prefix_cache *cache, uint32_t page, const struct digest *key)
{
    struct kv_page *entry = &cache->pages[page];
    assert(entry->holders > 0 && !entry->published);
    if (prefix_cache_find(cache, key) != NO_PAGE)
        return;
    entry->key = *key;
    entry->published = true;
    table_put(&cache->by_key, &entry->key, sizeof entry->key, entry);
}

bool prefix_cache_evict(struct prefix_cache *cache)
{
    struct kv_page *entry = TAILQ_FIRST(&cache->unheld);
    if (!entry)
        return false;
    TAILQ_REMOVE(&cache->unheld, entry, link);
    table_remove(&cache->by_key, &entry->key, sizeof entry->key);
    entry->published = false;
    pool_move(cache->pool, (uint32_t)(entry - cache->pages), PAGE_FREE);
    return true;
}
