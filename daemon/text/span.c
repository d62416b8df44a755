#include "text/span.h"

#include <stdint.h>
#include <string.h>

#include "base/size.h"

struct span span_of(const char *text)
{
    return (struct span){text, strlen(text)};
}

struct span span_of_buffer(const struct buffer *buffer)
{
    return (struct span){buffer_text(buffer), buffer->length};
}

bool span_is(struct span span, const char *text)
{
    return span_compare(span, span_of(text)) == 0;
}

bool span_starts_with(struct span span, struct span prefix)
{
    return span.length >= prefix.length && memcmp(span.data, prefix.data, prefix.length) == 0;
}

int span_compare(struct span a, struct span b)
{
    int order = memcmp(a.data, b.data, MIN(a.length, b.length));
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

size_t span_find(struct span span, size_t from, struct span wanted)
{
    /* Under AddressSanitizer memmem checks the whole haystack, which would make a loop of searches
     * quadratic. Windows that double keep the cost in proportion to the distance. */
    for (size_t window = 64 + wanted.length;; window *= 2) {
        size_t length = MIN(window, span.length - from);
        const char *found = memmem(span.data + from, length, wanted.data, wanted.length);
        if (found)
            return (size_t)(found - span.data);
        if (length < window)
            return SIZE_MAX;
    }
}
