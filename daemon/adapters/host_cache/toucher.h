/* toucher.h - has the kernel provide a sparse mapping's memory in the background, from its start,
 * because a first write to a page costs several times what the write does. */
#pragma once

#include <stdint.h>

struct toucher;

struct toucher *toucher_new(const char *memory);

/* Returns at once. Touching only reads, so others may write meanwhile. */
void toucher_extend(struct toucher *toucher, uint64_t size_bytes);

/* Gives up what is left to do. NULL is allowed. */
void toucher_free(struct toucher *toucher);
