/* memory.h - allocation of bookkeeping memory.
 *
 * These end the process when the heap is exhausted, and never return NULL. A size that comes from
 * a file or a request is bounded first, or goes to plain malloc and gets an error.
 */
#pragma once

#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

void *xmalloc(size_t size_bytes) __attribute__((malloc, returns_nonnull));
void *xcalloc(size_t count, size_t item_bytes) __attribute__((malloc, returns_nonnull));
void *xreallocarray(void *items, size_t count, size_t item_bytes) __attribute__((returns_nonnull));
char *xstrdup(const char *text) __attribute__((malloc, returns_nonnull));

/* xcalloc with its pages provided now, so that what fills slowly doesn't look like a leak. */
void *xcalloc_resident(size_t count, size_t item_bytes) __attribute__((malloc, returns_nonnull));

/* A copy of `size_bytes` bytes, followed by a NUL. */
void *xmemdup(const void *bytes, size_t size_bytes) __attribute__((malloc, returns_nonnull));

char *xasprintf(const char *format, ...)
    __attribute__((format(printf, 1, 2), malloc, returns_nonnull));

/* Returns `items` with room for at least `needed` of them, doubling *capacity as required. */
void *array_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes)
    __attribute__((returns_nonnull));
