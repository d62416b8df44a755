#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *present(void *memory)
{
    if (!memory) {
        fputs("out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *xmalloc(size_t size_bytes)
{
    return present(malloc(size_bytes ? size_bytes : 1));
}

void *xcalloc(size_t count, size_t item_bytes)
{
    return present(calloc(count ? count : 1, item_bytes));
}

void *xcalloc_resident(size_t count, size_t item_bytes)
{
    void *items = xcalloc(count, item_bytes);
    explicit_bzero(items, count * item_bytes);
    return items;
}

void *xreallocarray(void *items, size_t count, size_t item_bytes)
{
    return present(reallocarray(items, count ? count : 1, item_bytes));
}

char *xstrdup(const char *text)
{
    return present(strdup(text));
}

void *xmemdup(const void *bytes, size_t size_bytes)
{
    char *copy = xmalloc(size_bytes + 1);
    if (size_bytes)
        memcpy(copy, bytes, size_bytes);
    copy[size_bytes] = '\0';
    return copy;
}

char *xasprintf(const char *format, ...)
{
    char *text = NULL;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    return present(length < 0 ? NULL : text);
}

void *array_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes)
{
    if (items && needed <= *capacity)
        return items;
    size_t doubled = *capacity ? *capacity * 2 : 8;
    *capacity = doubled > needed ? doubled : needed;
    return xreallocarray(items, *capacity, item_bytes);
}
