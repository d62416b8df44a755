/* adjustments.h - the tokens whose logits one request changes: biases, penalties, early stops. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "engine/request.h"

struct adjustments {
    struct sampling sampling;
    struct adjusted_token *tokens; /* ascending */
    uint32_t count;
    size_t capacity;
    uint32_t length; /* of prompt and output, if there are penalties */
};

/* The request's vocabulary must be set, and its prompt and biases within it. */
void adjustments_init(struct adjustments *adjustments, const struct request *request);
void adjustments_destroy(struct adjustments *adjustments);

void adjustments_count_output(struct adjustments *adjustments, uint32_t token);

/* The most there can be once `drafted` more tokens are output. */
uint32_t adjustments_most(const struct adjustments *adjustments, uint32_t drafted);

/* Writes them as they would be with the draft's tokens output too, and returns how many. */
uint32_t adjustments_write(const struct adjustments *adjustments, bool ban_stops,
                           const uint32_t *draft, uint32_t drafted, struct step_adjustment *out);
