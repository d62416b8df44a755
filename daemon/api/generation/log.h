/* log.h - what is kept of a finished generation: a log line, and its adapters' usage. */
#pragma once

#include <stdint.h>

#include "api/generation/generation.h"

/* Of several sequences, each stage's longest. */
struct request_times {
    int64_t first_token_us; /* from the request's arrival; 0 without one */
    int64_t queue_us;
    int64_t load_us;
    int64_t prefill_us;
    int64_t decode_us;
    const char *replicas[MAX_DEVICES]; /* where they ended, each once */
    uint32_t replica_count;
};

void request_times_add(struct request_times *times, const struct request_end *end);

/* `err` is NULL for a success. The line holds nothing of the prompt or the reply. */
void request_log(const struct service *service, const struct exchange *exchange,
                 const struct generation *generation, const struct request_times *times,
                 const struct error *err);
