/* repetition.h - notices that an output has got into a loop, for `repetition_detection`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "text/tokenizer/tokenizer.h"

#define MAX_PATTERN_TOKENS 1024

/* A run of `shortest` to `longest` tokens, said `times` times in a row. Zeroed, it is off. */
struct repetition_limit {
    uint32_t shortest, longest, times;
};

/* A zeroed struct is an empty output. */
struct repetition {
    struct token_list tokens;
    uint32_t *matches; /* [n]: how many of the last tokens each equal the one n before it */
};

/* Whether the output, with this token, ends in such a run. The limit must not change. */
bool repetition_add(struct repetition *repetition, struct repetition_limit limit, uint32_t token);
void repetition_free(struct repetition *repetition);
