/* suggestion.h - "did you mean": the known name nearest to a mistyped one. */
#pragma once

#include <stddef.h>

struct suggestion {
    const char *typed;
    const char *best; /* one of the candidates, or NULL while none is near enough */
    size_t distance;
};

/* Both borrow their texts. */
struct suggestion suggestion_for(const char *typed);
void suggestion_consider(struct suggestion *suggestion, const char *candidate);
