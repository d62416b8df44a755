/* workload.h - which requests `loractl load` sends, and when.
 *
 * Request N is a function of the seed and N, so the traffic doesn't depend on the daemon's speed.
 */
#pragma once

#include "tui/cli/command.h"

#define MOST_IN_FLIGHT 8192

struct length_range {
    uint32_t shortest, longest;
};

struct workload {
    uint32_t concurrency; /* 0 with a rate */
    double rate;          /* requests a second, or 0 */
    uint64_t requests;    /* UINT64_MAX without a limit */
    int64_t duration_us;  /* INT64_MAX without a limit */
    struct length_range prompt_tokens, output_tokens;
    double exponent; /* of Zipf's law; 0 is uniform */
    uint64_t seed;

    json_t *names;      /* the most popular first */
    double *cumulative; /* for each name, the sum of the weights up to its own */
    char run_id[48];    /* differs between runs, even of one seed */
};

/* From the options alone. */
bool workload_read(struct invocation *invocation, struct workload *out, struct error *err);

/* Matches the operands with what the daemon serves. */
bool workload_find_names(struct workload *workload, const struct invocation *invocation,
                         struct error *err);
void workload_free(struct workload *workload);

/* The index in `names` of the one that a request goes to. */
size_t workload_name(const struct workload *workload, uint64_t request);

/* With a rate, the time between the request before and this one. */
int64_t workload_pause_us(const struct workload *workload, uint64_t request);

/* Appends the body for /v1/completions. */
void workload_body(const struct workload *workload, uint64_t request, struct buffer *out);
