#include "engine/scheduler/memory/pool.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"

void pool_init(struct pool *pool, uint32_t pages)
{
    *pool = (struct pool){
        .pages = pages,
        .counts[PAGE_FREE] = pages,
        .uses = xcalloc(pages, sizeof *pool->uses),
        .free_stack = xcalloc(pages, sizeof *pool->free_stack),
    };
    /* Low pages go first and freed ones are reused, so a CPU's pool is touched only as needed. */
    for (uint32_t i = 0; i < pages; i++)
        pool->free_stack[i] = pages - 1 - i;
}

void pool_destroy(struct pool *pool)
{
    free(pool->uses);
    free(pool->free_stack);
}

uint32_t pool_take(struct pool *pool, enum page_use use)
{
    assert(pool->counts[PAGE_FREE] > 0 && use != PAGE_FREE);
    uint32_t page = pool->free_stack[--pool->counts[PAGE_FREE]];
    pool->uses[page] = use;
    pool->counts[use]++;
    return page;
}

void pool_move(struct pool *pool, uint32_t page, enum page_use use)
{
    assert(page < pool->pages && pool->uses[page] != PAGE_FREE);
    if (use == PAGE_FREE)
        pool->free_stack[pool->counts[PAGE_FREE]] = page;
    pool->counts[pool->uses[page]]--;
    pool->counts[use]++;
    pool->uses[page] = use;
}
