/* cache.h - where a sequence's KV and recurrent state lie in the pool's pages.
 *
 * Layers that keep the same kind of thing form a group. A group's unit is the block, which is one
 * or more pages: the KV of page.tokens tokens in all its layers, or one whole recurrent state.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MAX_LAYERS 256

enum cache_group {
    CACHE_FULL,   /* the KV of every token */
    CACHE_WINDOW, /* the KV of the last tokens */
    CACHE_STATE,  /* what recurrent layers make of all tokens so far */
    CACHE_GROUPS,
};

/* The groups before this one hold KV. */
#define KV_GROUPS CACHE_STATE

/* Of KV. A state is always f32. */
enum kv_format {
    KV_PLAIN, /* in the page's dtype: a head is [token][head_dim] */
    KV_FP8,   /* as fp8_kv.h has it */
};

/* A recurrent layer's state is a few arrays of equal items, such as a matrix for each head. An item
 * never crosses a page, so it is what a kernel's task should work on. */
enum state_part {
    STATE_MATRICES,
    STATE_CONVOLUTION,
    STATE_PARTS,
};

struct state_array {
    uint32_t items;
    uint32_t item_bytes; /* a multiple of 4 */
};

/* What one shard's part of a layer keeps: KV if it has KV heads, and else a state. */
struct cache_need {
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t window; /* how many tokens a row sees, its own included; 0 for all */
    bool borrows;    /* it writes no KV, and reads that of the earlier layer `lender` */
    uint32_t lender;
    struct state_array state[STATE_PARTS];
};

/* Places count in the pages of a block. */
struct cache_layer {
    enum cache_group group;
    struct cache_need need;
    struct place kv;     /* [side][kv_head], all in one page */
    uint32_t head_bytes; /* of each of those */
    struct place state[STATE_PARTS];
};

/* All that scheduling knows of the layers. */
struct cache_shape {
    uint32_t block_tokens;              /* the same as page.tokens */
    uint32_t block_pages[CACHE_GROUPS]; /* 0 for a group without layers */
    uint32_t window;                    /* the widest in the windowed group */
};

struct cache_layout {
    struct cache_shape shape;
    enum kv_format format;
    struct cache_layer layers[MAX_LAYERS];
};

/* What the layer's KV takes of a block: 0 if it borrows KV or has a state. */
uint64_t cache_layer_bytes(const struct cache_layer *layer);

/* How many bytes of a page each of its tokens should get, so that blocks leave little unused. With
 * one KV group that is a token's KV in all layers. */
uint64_t cache_token_bytes(const struct cache_need *needs, uint32_t layers, enum dtype dtype);

/* The largest item of a state, which a page has to hold too. */
uint32_t cache_item_bytes(const struct cache_need *needs, uint32_t layers);

void cache_lay_out(const struct cache_need *needs, uint32_t layers, struct page_layout page,
                   struct cache_layout *out);

/* The tokens of a block in FP8, in pages that were sized for page.tokens of plain KV. */
uint32_t cache_fp8_tokens(const struct cache_need *needs, uint32_t layers, struct page_layout page);

void cache_lay_out_fp8(const struct cache_need *needs, uint32_t layers, struct page_layout page,
                       struct cache_layout *out);

/* "fp8", or the name of the page's dtype. */
const char *cache_dtype_name(const struct cache_layout *cache, struct page_layout page);

/* The first block of a KV group that rows from `position` on read. */
SHARED_INLINE uint32_t cache_first_block(const struct cache_shape *cache, enum cache_group group,
                                         uint32_t position)
{
    bool slides = group == CACHE_WINDOW && cache->window && position >= cache->window;
    return slides ? (position + 1 - cache->window) / cache->block_tokens : 0;
}

/* The pages of a KV group that `rows` rows from `position` on read or write. */
SHARED_INLINE uint32_t cache_step_pages(const struct cache_shape *cache, enum cache_group group,
                                        uint32_t position, uint32_t rows)
{
    if (!cache->block_pages[group])
        return 0;
    uint32_t end = (uint32_t)divide_up((uint64_t)position + rows, cache->block_tokens);
    return (end - cache_first_block(cache, group, position)) * cache->block_pages[group];
}

#ifdef __cplusplus
}
#endif
