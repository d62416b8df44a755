/* metrics.h - GET /metrics, and the counts of requests behind it. docs/metrics.md lists the series.
 *
 * All of it belongs to the event loop's thread. A scrape reads only memory, and its size does not
 * depend on the catalog's.
 */
#pragma once

#include <stdint.h>

#include "api/generation/log.h"

struct metrics;

struct metrics *metrics_new(void);

/* NULL is allowed. */
void metrics_free(struct metrics *metrics);

void metrics_note_request(struct metrics *metrics, const struct generation *generation,
                          const struct request_times *times, int64_t total_us, int status);

/* For a choice that has finished, when the engine ends its sequence. */
void metrics_note_end(struct metrics *metrics, const struct choice *choice,
                      const struct request_end *end);

/* The time between two tokens of one choice. */
void metrics_note_token_gap(struct metrics *metrics, int64_t gap_us);

void handle_metrics(struct api *api, struct exchange *exchange);
