#include "engine/scheduler/memory/prefix_cache.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"

void prefix_cache_init(struct prefix_cache *cache, struct pool *pool,
                       const struct cache_shape *shape)
{
    *cache = (struct prefix_cache){
        .pool = pool,
        .shape = *shape,
        .pages = xcalloc(pool->pages, sizeof *cache->pages),
    };
    TAILQ_INIT(&cache->unheld);
}

void prefix_cache_destroy(struct prefix_cache *cache)
{
    for (int group = 0; group < CACHE_GROUPS; group++)
        table_free(&cache->by_key[group]);
    free(cache->pages);
}

struct digest prefix_key(const struct digest *before, const uint32_t *tokens, uint32_t count)
{
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, before, sizeof *before);
    hasher_add(hasher, tokens, count * sizeof *tokens);
    return hasher_finish(hasher);
}

/* ---- A block's pages */

static void tally(struct prefix_cache *cache, uint32_t block, int sign)
{
    enum cache_group group = cache->pages[block].group;
    uint32_t pages = (uint32_t)sign * cache->shape.block_pages[group];
    if (cache->pool->uses[block] == PAGE_KV)
        cache->held_pages[group] += pages;
    else if (cache->pool->uses[block] == PAGE_CACHED)
        cache->cached_pages[group] += pages;
}

static void move_block(struct prefix_cache *cache, uint32_t block, enum page_use use)
{
    tally(cache, block, -1);
    for (uint32_t page = block; page != NO_PAGE; page = cache->pages[page].next_page)
        pool_move(cache->pool, page, use);
    tally(cache, block, +1);
}

uint32_t prefix_cache_take(struct prefix_cache *cache, enum cache_group group)
{
    uint32_t block = NO_PAGE;
    for (uint32_t i = 0; i < cache->shape.block_pages[group]; i++) {
        uint32_t page = pool_take(cache->pool, PAGE_KV);
        cache->pages[page] = (struct cache_page){.next_page = block, .group = group};
        block = page;
    }
    assert(block != NO_PAGE);
    cache->pages[block].holders = 1;
    tally(cache, block, +1);
    return block;
}

uint32_t prefix_cache_try_take(struct prefix_cache *cache, enum cache_group group)
{
    const uint32_t *counts = cache->pool->counts;
    uint32_t pages = cache->shape.block_pages[group];
    if (counts[PAGE_FREE] + counts[PAGE_CACHED] < pages)
        return NO_PAGE;
    while (counts[PAGE_FREE] < pages)
        prefix_cache_evict(cache);
    return prefix_cache_take(cache, group);
}

uint32_t *prefix_cache_list_pages(const struct prefix_cache *cache, uint32_t block, uint32_t *out)
{
    for (uint32_t page = block; page != NO_PAGE; page = cache->pages[page].next_page)
        *out++ = page;
    return out;
}

/* ---- Sharing */

uint32_t prefix_cache_find(const struct prefix_cache *cache, enum cache_group group,
                           const struct digest *key)
{
    const struct cache_page *entry = table_get(&cache->by_key[group], key, sizeof *key);
    return entry ? (uint32_t)(entry - cache->pages) : NO_PAGE;
}

void prefix_cache_hold(struct prefix_cache *cache, uint32_t block)
{
    struct cache_page *entry = &cache->pages[block];
    assert(entry->published);
    entry->reused = true;
    if (entry->holders++ == 0) {
        TAILQ_REMOVE(&cache->unheld, entry, link);
        move_block(cache, block, PAGE_KV);
    }
}

void prefix_cache_release(struct prefix_cache *cache, uint32_t block)
{
    struct cache_page *entry = &cache->pages[block];
    assert(entry->holders > 0);
    if (--entry->holders > 0)
        return;
    if (entry->published)
        TAILQ_INSERT_TAIL(&cache->unheld, entry, link);
    move_block(cache, block, entry->published ? PAGE_CACHED : PAGE_FREE);
}

void prefix_cache_release_cold(struct prefix_cache *cache, uint32_t block)
{
    struct cache_page *entry = &cache->pages[block];
    prefix_cache_release(cache, block);
    if (entry->holders == 0 && entry->published && !entry->reused) {
        TAILQ_REMOVE(&cache->unheld, entry, link);
        TAILQ_INSERT_HEAD(&cache->unheld, entry, link);
    }
}

bool prefix_cache_publish(struct prefix_cache *cache, uint32_t block, const struct digest *key)
{
    struct cache_page *entry = &cache->pages[block];
    assert(entry->holders > 0 && !entry->published);
    if (prefix_cache_find(cache, entry->group, key) != NO_PAGE)
        return false;
    entry->key = *key;
    entry->published = true;
    table_put(&cache->by_key[entry->group], &entry->key, sizeof entry->key, entry);
    return true;
}

bool prefix_cache_touch(struct prefix_cache *cache, enum cache_group group,
                        const struct digest *key)
{
    uint32_t block = prefix_cache_find(cache, group, key);
    if (block == NO_PAGE)
        return false;
    prefix_cache_hold(cache, block);
    prefix_cache_release(cache, block);
    return true;
}

/* ---- Eviction */

static void evict(struct prefix_cache *cache, struct cache_page *entry)
{
    TAILQ_REMOVE(&cache->unheld, entry, link);
    table_remove(&cache->by_key[entry->group], &entry->key, sizeof entry->key);
    entry->published = false;
    move_block(cache, (uint32_t)(entry - cache->pages), PAGE_FREE);
}

void prefix_cache_withdraw(struct prefix_cache *cache, enum cache_group group,
                           const struct digest *key)
{
    struct cache_page *entry = table_get(&cache->by_key[group], key, sizeof *key);
    if (entry && entry->holders == 0 && !entry->reused)
        evict(cache, entry);
}

bool prefix_cache_evict(struct prefix_cache *cache)
{
    struct cache_page *entry = TAILQ_FIRST(&cache->unheld);
    if (entry)
        evict(cache, entry);
    return entry != NULL;
}
