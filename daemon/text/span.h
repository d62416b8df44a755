/* span.h - borrowed bytes, not necessarily followed by a NUL. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

struct span {
    const char *data;
    size_t length;
};

struct span span_of(const char *text);
struct span span_of_buffer(const struct buffer *buffer);
bool span_is(struct span span, const char *text);
bool span_starts_with(struct span span, struct span prefix);

/* Orders by bytes, which for UTF-8 is by code points. */
int span_compare(struct span a, struct span b);

/* The first occurrence at or after `from`, or SIZE_MAX. */
size_t span_find(struct span span, size_t from, struct span wanted);

static inline struct span span_part(struct span span, size_t start, size_t end)
{
    return (struct span){span.data + start, end - start};
}
