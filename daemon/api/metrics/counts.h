/* counts.h - what this folder's files share: the counts, and one scrape's view of the daemon. */
#pragma once

#include "api/metrics/exposition.h"
#include "api/metrics/metrics.h"
#include "base/table.h"
#include "engine/status.h"

#define MAX_NAMED_ADAPTERS 256
#define HTTP_STATUS_LIMIT 600

enum measure {
    MEASURE_FIRST_TOKEN,
    MEASURE_TOKEN_GAP,
    MEASURE_TOTAL,
    MEASURE_WAIT, /* the next two together */
    MEASURE_WAIT_FOR_ROOM,
    MEASURE_WAIT_FOR_LOAD,
    MEASURE_PREFILL,
    MEASURE_DECODE,
    MEASURE_INFERENCE, /* the last two together */
    MEASURE_PROMPT_TOKENS,
    MEASURE_OUTPUT_TOKENS,
    MEASURE_MEAN_TOKEN_GAP,
    MEASURE_COMPUTED_TOKENS,
    MEASURE_MAX_TOKENS,
    MEASURE_PREEMPTIONS,
    MEASURE_SAMPLES,
    MEASURE_LONGEST_OUTPUT,
    MEASURE_COUNT,
};

extern const struct buckets *const measure_buckets[MEASURE_COUNT];

enum tally {
    TALLY_REQUESTS,
    TALLY_ERRORS,
    TALLY_PROMPT_TOKENS,
    TALLY_OUTPUT_TOKENS,
    TALLY_COUNT,
};

struct adapter_counts {
    char *name;
    int64_t used_us;
    uint64_t tallies[TALLY_COUNT];
};

struct metrics {
    struct histogram histograms[MEASURE_COUNT];
    uint64_t statuses[HTTP_STATUS_LIMIT];
    uint64_t stopped, cut_off, aborted; /* choices, by how they ended */
    struct adapter_counts base, others;
    struct adapter_counts retired; /* the sum of the idle names that were dropped from `named` */
    struct adapter_counts named[MAX_NAMED_ADAPTERS];
    struct table by_name; /* the first of `named`, as many as it has entries */
};

struct scrape {
    struct exposition out;
    const struct metric_sources *sources;
    const struct metrics *metrics;
    const char *visible;            /* a glob of the adapters that may be named, or NULL for all */
    struct engine_status *replicas; /* of each */
    struct engine_status status;    /* their sum, without latencies */
    struct resident_status *residents;
    size_t resident_count;
};

/* vllm_series.c. It reorders the residents and cuts the numbers off their names. */
void expose_vllm_series(struct scrape *scrape);
