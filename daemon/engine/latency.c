#include "engine/latency.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/percentile.h"
#include "base/size.h"

void latency_add(struct latency *latency, int64_t duration_us)
{
    latency->samples_us[latency->count++ % LATENCY_SAMPLES] = duration_us;
}

static int by_duration(const void *a, const void *b)
{
    int64_t left = *(const int64_t *)a;
    int64_t right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

struct latency_status latency_summarize(const struct latency *latencies, uint32_t count)
{
    struct latency_status status = {0};
    int64_t *samples_us = xreallocarray(NULL, count, sizeof latencies->samples_us);
    size_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        size_t own = MIN(latencies[i].count, LATENCY_SAMPLES);
        memcpy(samples_us + kept, latencies[i].samples_us, own * sizeof *samples_us);
        kept += own;
        status.count += latencies[i].count;
    }
    if (kept > 0) {
        qsort(samples_us, kept, sizeof *samples_us, by_duration);
        status.p50_us = samples_us[percentile_index(kept, 50)];
        status.p99_us = samples_us[percentile_index(kept, 99)];
    }
    free(samples_us);
    return status;
}
