#include "text/output/repetition.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"

bool repetition_add(struct repetition *repetition, struct repetition_limit limit, uint32_t token)
{
    if (limit.longest == 0)
        return false;
    if (!repetition->matches)
        repetition->matches = xcalloc(limit.longest + 1, sizeof *repetition->matches);
    const struct token_list *before = &repetition->tokens;
    bool found = false;
    for (size_t n = MAX(limit.shortest, 1); n <= MIN(limit.longest, before->count); n++) {
        uint32_t *matches = &repetition->matches[n];
        *matches = before->ids[before->count - n] == token ? *matches + 1 : 0;
        found |= *matches >= n * (limit.times - 1);
    }
    token_list_add(&repetition->tokens, token);
    return found;
}

void repetition_free(struct repetition *repetition)
{
    token_list_free(&repetition->tokens);
    free(repetition->matches);
}
