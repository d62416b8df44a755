/* latencies.h - percentiles of any number of durations, in fixed memory.
 *
 * Buckets grow by a constant factor, so a percentile is within 0.1% of the true one. A zeroed
 * struct is empty.
 */
#pragma once

#include <stdint.h>

#include "base/json/json.h"

#define LATENCY_BUCKETS 13000 /* up to two days */

struct latencies {
    uint64_t count;
    int64_t sum_us, longest_us;
    uint64_t buckets[LATENCY_BUCKETS];
};

void latencies_add(struct latencies *latencies, int64_t duration_us);

/* {"count", "mean_ms", "p50_ms", "p90_ms", "p99_ms", "max_ms"}; the times are null without samples.
 */
json_t *latencies_json(const struct latencies *latencies);
