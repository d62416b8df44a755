/* drafter.h - guesses a sequence's next tokens by finding its last ones earlier in its own text.
 *
 * A guess only ever costs rows: the model checks it, and the output stays what it would have been.
 */
#pragma once

#include <stdint.h>

#include "engine/request.h"

/* Zeroed, it never drafts. */
struct drafter {
    uint32_t most_tokens;

    /* Positions, chained from the latest back by the hash of the two tokens before them. 0 ends a
     * chain. */
    uint32_t *latest;
    uint32_t *earlier;
    uint32_t bucket_mask;
    uint32_t indexed;

    uint32_t misses;     /* drafts in a row that were wrong from their first token */
    uint32_t rest_until; /* it drafts again once the sequence has this many tokens */
};

/* Indexes the prompt, so it belongs on the submitting thread. */
void drafter_init(struct drafter *drafter, const struct request *request, uint32_t most_tokens);
void drafter_destroy(struct drafter *drafter);

/* Writes up to `room` tokens after the first `count`, and returns how many. The work is bounded
 * however long the sequence is. */
uint32_t drafter_guess(struct drafter *drafter, uint32_t *tokens, uint32_t count, uint32_t room);

/* Tells it how much of a draft was right, and how many tokens the sequence has now. */
void drafter_learn(struct drafter *drafter, uint32_t accepted, uint32_t count);
