#include "control/reports/trends.h"

#include <math.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "control/reports/traffic.h"
#include "control/state.h"
#include "control/waiting.h"

#define SECOND_US 1000000L
#define FIRST_TOKEN_WINDOW_US (5 * SECOND_US)

struct sample {
    int64_t second; /* on the monotonic clock; a slot that holds another is a gap */
    double values[SERIES_COUNT];
};

/* Under the control's lock. */
struct trends {
    int64_t started_us;
    int64_t latest_second;
    struct sample samples[TREND_SECONDS];
};

struct trends *trends_new(void)
{
    struct trends *trends = xcalloc(1, sizeof *trends);
    trends->started_us = clock_now_us();
    return trends;
}

struct reading {
    int64_t time_us;
    struct engine_status status;
};

static struct sample take_sample(struct control *control, struct reading *last)
{
    struct reading now = {.time_us = clock_now_us()};
    replicas_status(control->tiers.replicas, &now.status);
    const struct engine_totals *after = &now.status.totals, *before = &last->status.totals;
    double seconds = (double)(now.time_us - last->time_us) / SECOND_US;
    struct latency_status first_token =
        traffic_summarize(control->traffic, FIRST_TOKEN_WINDOW_US).first_token;
    struct sample sample = {
        .second = now.time_us / SECOND_US,
        .values[SERIES_TOKENS] =
            (double)(after->generated_tokens - before->generated_tokens) / seconds,
        .values[SERIES_EVICTIONS] = (double)(after->evictions - before->evictions) / seconds,
        .values[SERIES_FIRST_TOKEN] = first_token.count ? (double)first_token.p99_us / 1000 : NAN,
        .values[SERIES_RUNNING] = now.status.running,
        .values[SERIES_WAITING] = now.status.waiting,
    };
    *last = now;
    return sample;
}

void trends_record(void *context)
{
    struct control *control = context;
    pthread_mutex_lock(&control->lock);
    /* The totals start at zero. Reading them here would miss what was served before this ran. */
    struct reading last = {.time_us = control->trends->started_us};
    for (;;) {
        while (wait_for_change(control, (last.time_us / SECOND_US + 1) * SECOND_US))
            continue;
        if (control->stopping)
            break;
        pthread_mutex_unlock(&control->lock);
        struct sample sample = take_sample(control, &last);
        pthread_mutex_lock(&control->lock);
        control->trends->samples[sample.second % TREND_SECONDS] = sample;
        control->trends->latest_second = sample.second;
    }
    pthread_mutex_unlock(&control->lock);
}

struct trend_point *trends_read(struct control *control, uint32_t window_s)
{
    struct trend_point *points = xcalloc(window_s, sizeof *points);
    const struct trends *trends = control->trends;
    pthread_mutex_lock(&control->lock);
    for (uint32_t i = 0; i < window_s; i++) {
        int64_t second = trends->latest_second - window_s + 1 + i;
        const struct sample *sample = &trends->samples[MAX(second, 0) % TREND_SECONDS];
        bool taken = second > 0 && sample->second == second;
        for (enum series series = 0; series < SERIES_COUNT; series++)
            points[i].values[series] = taken ? sample->values[series] : NAN;
    }
    pthread_mutex_unlock(&control->lock);
    return points;
}
