/* metrics.h - GET /metrics, and the counts of requests behind it. docs/metrics.md lists the series.
 *
 * All of it belongs to the event loop's thread. A scrape reads only memory, and its size does not
 * depend on the catalog's.
 */
#pragma once

#include <stdint.h>

#include "api/http/http.h"
#include "control/requests.h"
#include "engine/planning/layout.h"
#include "engine/request.h"

struct metrics;

struct metrics *metrics_new(void);

/* NULL is allowed. */
void metrics_free(struct metrics *metrics);

/* For every request for text. */
void metrics_note_status(struct metrics *metrics, int status);

/* For one that was valid: its times, and its tokens under each selected name. */
void metrics_note_request(struct metrics *metrics, const struct finished_request *request,
                          const struct selection *selection);

/* For each of its choices: one that finished, or one whose client gave up first. */
void metrics_note_choice(struct metrics *metrics, bool cut_off, size_t prompt_tokens,
                         uint32_t output_tokens);
void metrics_note_abort(struct metrics *metrics);

/* For each prompt of a success, because vLLM counts a prompt with its samples as a request. */
void metrics_note_samples(struct metrics *metrics, uint32_t samples, uint32_t longest_output);

/* For a choice that has finished, when the engine ends its sequence. */
void metrics_note_end(struct metrics *metrics, size_t prompt_tokens, uint32_t max_tokens,
                      const struct request_end *end);

/* The time between two tokens of one choice. */
void metrics_note_token_gap(struct metrics *metrics, int64_t gap_us);

/* What a scrape reads. All of it is borrowed. */
struct metric_sources {
    const struct metrics *metrics;
    const struct base_model *base;
    const struct layout *layout;
    struct replicas *replicas;
    struct host_cache *host_cache;
    struct catalog *catalog;
    struct store *store;
};

/* Ends the exchange with all series. */
void metrics_scrape(const struct metric_sources *sources, struct exchange *exchange);
