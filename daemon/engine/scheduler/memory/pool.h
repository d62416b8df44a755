/* pool.h - one device's pages, shared by KV cache and adapters.
 *
 * Pages are all one size, so any freed page serves either use.
 * Invariant: adapters + kv + cached + free == pool.
 */
#pragma once

#include <stdint.h>

#define NO_PAGE UINT32_MAX

enum page_use {
    PAGE_FREE,
    PAGE_ADAPTER,
    PAGE_KV,     /* KV or state that a running request holds */
    PAGE_CACHED, /* the same that no request holds, kept in case its prefix comes again */
    PAGE_USE_COUNT,
};

struct pool {
    uint32_t pages;
    uint32_t counts[PAGE_USE_COUNT];
    uint8_t *uses;
    uint32_t *free_stack;
};

void pool_init(struct pool *pool, uint32_t pages);
void pool_destroy(struct pool *pool);

/* A page must be free. */
uint32_t pool_take(struct pool *pool, enum page_use use);

/* Moves a taken page to another use, or frees it. */
void pool_move(struct pool *pool, uint32_t page, enum page_use use);
