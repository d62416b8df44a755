#include "engine/scheduler/memory/footprint.h"

#include "base/size.h"

/* The window before the start of the current block, where a later request may resume, and a step
 * that starts at that block's end. */
uint32_t footprint_window_blocks(const struct cache_shape *shape, uint32_t step_rows)
{
    uint32_t tokens = shape->block_tokens;
    return divide_up(MAX(shape->window, 1) - 1, tokens) +
           divide_up((uint64_t)tokens - 1 + step_rows, tokens);
}

uint64_t footprint_group_pages(const struct cache_shape *shape, enum cache_group group,
                               uint32_t step_rows, uint32_t tokens)
{
    uint64_t blocks = group == CACHE_STATE ? MOST_STATES : divide_up(tokens, shape->block_tokens);
    if (group == CACHE_WINDOW)
        blocks = MIN(blocks, footprint_window_blocks(shape, step_rows));
    return blocks * shape->block_pages[group];
}

uint64_t footprint_pages(const struct cache_shape *shape, uint32_t step_rows, uint32_t tokens)
{
    uint64_t pages = 0;
    for (int group = 0; group < CACHE_GROUPS; group++)
        pages += footprint_group_pages(shape, group, step_rows, tokens);
    return pages;
}

uint32_t footprint_longest(const struct cache_shape *shape, uint32_t step_rows, uint64_t pages,
                           uint32_t most)
{
    uint32_t fitting = 0;
    for (uint32_t tokens = most; fitting < most; tokens = most - (most - fitting) / 2)
        if (footprint_pages(shape, step_rows, tokens) <= pages)
            fitting = tokens;
        else
            most = tokens - 1;
    return fitting;
}
