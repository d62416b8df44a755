/* log.h - what is kept of a finished generation: a log line, metrics and its adapters' usage. */
#pragma once

#include <stdint.h>

#include "api/generation/generation.h"

void request_times_add(struct request_times *times, const struct request_end *end);

/* `err` is NULL for a success. The line holds nothing of the prompt or the reply. */
void request_log(const struct inference *inference, const struct exchange *exchange,
                 const struct generation *generation, const struct request_times *times,
                 const struct error *err);
