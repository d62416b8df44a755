/* preparation.h - turns a body into a generation that is ready for the engine. */
#pragma once

#include <stdbool.h>

#include "api/generation.h"

/* Over all of a request's choices. The second counts each alternative of an echoed token too. */
#define MAX_REQUEST_TOKENS (1U << 24)
#define MAX_ECHOED_SCORES (1U << 21)

/* Each choice has its own copy of the biases, allowed tokens and bytes of stop strings. */
#define MAX_COPIED_ITEMS (1U << 22)

/* Takes a zeroed generation with its `body` and `caller`. It blocks, so call it off the event loop.
 */
bool generation_prepare(struct generation *generation, const struct service *service,
                        const struct dialect *dialect, struct error *err);

/* Frees what it holds, however far its preparation came. */
void generation_free(struct generation *generation);
