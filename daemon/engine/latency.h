/* latency.h - the latest durations of something. A zeroed struct has none. */
#pragma once

#include <stdint.h>

#include "engine/status.h"

#define LATENCY_SAMPLES 1024

struct latency {
    uint64_t count;
    int64_t samples_us[LATENCY_SAMPLES];
};

struct swap_latencies {
    struct latency whole;
    struct latency disk_to_host;
    struct latency host_to_device;
};

void latency_add(struct latency *latency, int64_t duration_us);

/* Of the samples of all of them together. */
struct latency_status latency_summarize(const struct latency *latencies, uint32_t count);
