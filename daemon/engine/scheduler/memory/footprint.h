/* footprint.h - the most pages that one sequence needs, alone in the pool, to reach a length. */
#pragma once

#include <stdint.h>

#include "kernels/cache.h"

/* The state it resumed from, its own, and one for a row that may have to run again. */
#define MOST_STATES 3

/* The most blocks of the windowed group that it holds, with steps of up to `step_rows` rows. */
uint32_t footprint_window_blocks(const struct cache_shape *shape, uint32_t step_rows);

uint64_t footprint_group_pages(const struct cache_shape *shape, enum cache_group group,
                               uint32_t step_rows, uint32_t tokens);
uint64_t footprint_pages(const struct cache_shape *shape, uint32_t step_rows, uint32_t tokens);

/* The longest sequence, of up to `most` tokens, that needs no more than `pages`. It may be 0. */
uint32_t footprint_longest(const struct cache_shape *shape, uint32_t step_rows, uint64_t pages,
                           uint32_t most);
