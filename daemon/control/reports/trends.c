#include "control/reports/trends.h"

#include <math.h>

#include "api/admin/answers.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "control/reports/traffic.h"
#include "control/waiting.h"

#define SECOND_US 1000000L
#define KEPT_SECONDS 600
#define FIRST_TOKEN_WINDOW_US (5 * SECOND_US)

enum series {
    SERIES_TOKENS,
    SERIES_EVICTIONS,
    SERIES_FIRST_TOKEN,
    SERIES_RUNNING,
    SERIES_WAITING,
    SERIES_COUNT,
};

static const char *const series_keys[] = {
    [SERIES_TOKENS] = "tokens_per_s",
    [SERIES_EVICTIONS] = "evictions_per_s",
    [SERIES_FIRST_TOKEN] = "first_token_p99_ms",
    [SERIES_RUNNING] = "running",
    [SERIES_WAITING] = "waiting",
};

struct sample {
    int64_t second; /* on the monotonic clock; a slot that holds another is a gap */
    double values[SERIES_COUNT];
};

/* Under the admin's lock. */
struct trends {
    int64_t latest_second;
    struct sample samples[KEPT_SECONDS];
};

struct trends *trends_new(void)
{
    return xcalloc(1, sizeof(struct trends));
}

struct reading {
    int64_t time_us;
    struct engine_status status;
};

static struct sample take_sample(struct admin *admin, struct reading *last)
{
    struct reading now = {.time_us = clock_now_us()};
    replicas_status(admin->service->replicas, &now.status);
    const struct engine_totals *after = &now.status.totals, *before = &last->status.totals;
    double seconds = (double)(now.time_us - last->time_us) / SECOND_US;
    struct latency_status first_token =
        traffic_summarize(admin->traffic, FIRST_TOKEN_WINDOW_US).first_token;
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
    struct admin *admin = context;
    struct reading last = {.time_us = clock_now_us()};
    replicas_status(admin->service->replicas, &last.status);
    pthread_mutex_lock(&admin->lock);
    for (;;) {
        while (wait_for_change(admin, (last.time_us / SECOND_US + 1) * SECOND_US))
            continue;
        if (admin->stopping)
            break;
        pthread_mutex_unlock(&admin->lock);
        struct sample sample = take_sample(admin, &last);
        pthread_mutex_lock(&admin->lock);
        admin->trends->samples[sample.second % KEPT_SECONDS] = sample;
        admin->trends->latest_second = sample.second;
    }
    pthread_mutex_unlock(&admin->lock);
}

static json_t *series_json(const struct trends *trends, enum series series, uint32_t window_s)
{
    json_t *values = json_array();
    for (int64_t second = trends->latest_second - window_s + 1; second <= trends->latest_second;
         second++) {
        const struct sample *sample = &trends->samples[MAX(second, 0) % KEPT_SECONDS];
        bool taken = second > 0 && sample->second == second;
        json_array_append_new(values,
                              json_finite(taken ? round(sample->values[series] * 10) / 10 : NAN));
    }
    return values;
}

json_t *answer_trends(const struct call *call, struct error *err)
{
    uint32_t window_s = 60;
    if (!json_read_count(call->arguments, "window_s", 1, KEPT_SECONDS, &window_s, err))
        return NULL;
    json_t *reply = json_pack("{s:i}", "window_s", window_s);
    pthread_mutex_lock(&call->admin->lock);
    for (enum series series = 0; series < SERIES_COUNT; series++)
        put(reply, series_keys[series], series_json(call->admin->trends, series, window_s));
    pthread_mutex_unlock(&call->admin->lock);
    return reply;
}
