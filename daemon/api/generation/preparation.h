/* preparation.h - turns a body into a generation that is ready for the engine. */
#pragma once

#include <stdbool.h>

#include "api/generation/generation.h"

/* Over all of a request's choices. The second counts each alternative of an echoed token too. */
#define MAX_REQUEST_TOKENS (1U << 24)
#define MAX_ECHOED_SCORES (1U << 21)

/* Each choice has its own copy of the biases, allowed tokens and bytes of stop strings. */
#define MAX_COPIED_ITEMS (1U << 22)

/* Each stage names the next. They are apart so that each can have the threads that suit it. */
enum stage {
    STAGE_READ,   /* parses the body, and selects the model from the catalog */
    STAGE_FETCH,  /* selects it with the hub's help, which can take minutes */
    STAGE_ENCODE, /* loads it, compiles the grammar, renders and tokenizes */
    STAGE_READY,
    STAGE_FAILED,
};

static inline bool stage_is_final(enum stage stage)
{
    return stage == STAGE_READY || stage == STAGE_FAILED;
}

/* Runs one stage, and returns the next. The first takes a zeroed generation with its `body`,
 * `caller` and `hung_up`. It blocks, so call it off the event loop. */
enum stage generation_prepare(struct generation *generation, enum stage stage,
                              const struct inference *inference, const struct dialect *dialect,
                              struct error *err);

/* Once it is read: whether it has a grammar, which may take long to compile. */
bool generation_has_grammar(const struct generation *generation);

/* Frees what it holds, however far its preparation came. */
void generation_free(struct generation *generation);
