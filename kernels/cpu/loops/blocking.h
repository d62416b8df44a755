/* blocking.h - how the vector loops cut a GEMM into blocks, and fetch ahead of them. */
#pragma once

#include "kernels/cpu/loops/loops.h"

#define UNROLL _Pragma("GCC unroll 16")

#define TURN_VALUES ((size_t)32)
#define SHORT_LEAD_BYTES 2048

/* How many of the rows that are left to take next. Two middling blocks beat a full and a tiny. */
static inline size_t block_height(size_t left, size_t tallest)
{
    if (left <= tallest)
        return left;
    return left < 2 * tallest ? (left + 1) / 2 : tallest;
}

/* Panels, tiles and KV lie in the order they are used. Asking for what follows w a little in each
 * turn of a loop lets memory and arithmetic overlap. A prefetch is only a hint, so it may run past
 * the end of w, or of the mapping. */
struct lookahead {
    const char *next;
    size_t step_bytes;
};

/* One pass goes through TURN_VALUES of w in each turn, and needs just a short lead. Several passes
 * share out the fetching of a whole block like w between them. */
static inline struct lookahead start_lookahead(const struct gemm *p, size_t passes,
                                               enum dtype dtype)
{
    size_t w_bytes = (size_t)p->depth * p->width * dtype_bytes(dtype);
    return (struct lookahead){
        .next = (const char *)p->w + (passes == 1 ? SHORT_LEAD_BYTES : w_bytes),
        .step_bytes = (TURN_VALUES * dtype_bytes(dtype) + passes - 1) / passes,
    };
}

static inline void look_ahead(struct lookahead *ahead)
{
    __builtin_prefetch(ahead->next);
    ahead->next += ahead->step_bytes;
}
