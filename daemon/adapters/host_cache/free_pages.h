/* free_pages.h - which pages of the host cache are free, as runs in ascending order. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct free_pages {
    struct free_run *runs; /* no two touch */
    size_t run_count, capacity;
    uint32_t count;
};

/* Pages 0 to count - 1. */
struct free_pages free_pages_new(uint32_t count);
void free_pages_end(struct free_pages *free_pages);

/* Takes the lowest run that is long enough, or else the lowest pages. There must be enough. */
void free_pages_take(struct free_pages *free_pages, uint32_t count, uint32_t *pages);
void free_pages_give(struct free_pages *free_pages, uint32_t count, const uint32_t *pages);
