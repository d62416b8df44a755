#include "control/reports/traffic.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "base/table.h"
#include "engine/latency.h"

#define KEPT_REQUESTS 1024
#define RATE_TIME_CONSTANT_S 10.0

struct rate {
    double per_second; /* as it was at `updated_us` */
    int64_t updated_us;
    char name[];
};

struct traffic {
    pthread_mutex_t lock;
    struct table rates; /* by name */
    uint64_t count;
    struct finished_request requests[KEPT_REQUESTS];
};

struct traffic *traffic_new(void)
{
    struct traffic *traffic = xcalloc_resident(1, sizeof *traffic);
    pthread_mutex_init(&traffic->lock, NULL);
    return traffic;
}

void traffic_free(struct traffic *traffic)
{
    size_t cursor = 0;
    for (struct rate *rate; (rate = table_next(&traffic->rates, &cursor));)
        free(rate);
    table_free(&traffic->rates);
    pthread_mutex_destroy(&traffic->lock);
    free(traffic);
}

/* ---- Rates */

static double rate_at(const struct rate *rate, int64_t now_us)
{
    return rate->per_second * exp((double)(rate->updated_us - now_us) / 1e6 / RATE_TIME_CONSTANT_S);
}

static void count_request(struct traffic *traffic, const char *name, int64_t now_us)
{
    size_t length = strlen(name);
    struct rate *rate = table_get(&traffic->rates, name, length);
    if (!rate) {
        rate = xcalloc(1, sizeof *rate + length + 1);
        memcpy(rate->name, name, length + 1);
        table_put(&traffic->rates, rate->name, length, rate);
    }
    rate->per_second = rate_at(rate, now_us) + 1 / RATE_TIME_CONSTANT_S;
    rate->updated_us = now_us;
}

static double rounded(double per_second)
{
    return round(per_second * 100) / 100;
}

double traffic_rate(struct traffic *traffic, const char *name)
{
    pthread_mutex_lock(&traffic->lock);
    const struct rate *rate = table_get(&traffic->rates, name, strlen(name));
    double per_second = rate ? rate_at(rate, clock_now_us()) : 0;
    pthread_mutex_unlock(&traffic->lock);
    return rounded(per_second);
}

static int compare_name_to_row(const void *name, const void *row)
{
    return strcmp(name, ((const struct adapter_row *)row)->name);
}

double *traffic_rates(struct traffic *traffic, const struct adapter_list *list)
{
    double *rates = xcalloc(list->count + 1, sizeof *rates);
    size_t cursor = 0;
    pthread_mutex_lock(&traffic->lock);
    int64_t now_us = clock_now_us();
    for (const struct rate *rate; (rate = table_next(&traffic->rates, &cursor));) {
        double per_second = rounded(rate_at(rate, now_us));
        const struct adapter_row *row =
            per_second > 0
                ? bsearch(rate->name, list->rows, list->count, sizeof *row, compare_name_to_row)
                : NULL;
        if (row)
            rates[row - list->rows] = per_second;
    }
    pthread_mutex_unlock(&traffic->lock);
    return rates;
}

void traffic_forget(struct traffic *traffic, const char *name)
{
    pthread_mutex_lock(&traffic->lock);
    free(table_remove(&traffic->rates, name, strlen(name)));
    pthread_mutex_unlock(&traffic->lock);
}

/* ---- Requests */

void traffic_note(struct traffic *traffic, const struct finished_request *request,
                  const struct selection *selection)
{
    pthread_mutex_lock(&traffic->lock);
    traffic->requests[traffic->count++ % KEPT_REQUESTS] = *request;
    for (uint32_t i = 0; i < selection->count; i++)
        count_request(traffic, selection->terms[i].name, request->ended_us);
    pthread_mutex_unlock(&traffic->lock);
}

/* The newest is 0. NULL past the oldest that is kept. */
static const struct finished_request *kept(const struct traffic *traffic, uint64_t age)
{
    if (age >= MIN(traffic->count, KEPT_REQUESTS))
        return NULL;
    return &traffic->requests[(traffic->count - 1 - age) % KEPT_REQUESTS];
}

bool traffic_find(struct traffic *traffic, const char *id, struct finished_request *out)
{
    pthread_mutex_lock(&traffic->lock);
    const struct finished_request *request;
    for (uint64_t age = 0; (request = kept(traffic, age)) && strcmp(request->id, id) != 0;)
        age++;
    if (request)
        *out = *request;
    pthread_mutex_unlock(&traffic->lock);
    return request != NULL;
}

struct traffic_summary traffic_summarize(struct traffic *traffic, int64_t window_us)
{
    struct traffic_summary summary = {0};
    struct latency first_token = {0};
    int64_t since_us = clock_now_us() - window_us;
    pthread_mutex_lock(&traffic->lock);
    for (const struct finished_request *request;
         (request = kept(traffic, summary.requests)) && request->ended_us >= since_us;) {
        summary.requests++;
        summary.overloaded += request->overloaded;
        if (request->over_ceiling && summary.over_ceiling++ == 0)
            memcpy(summary.last_over_ceiling, request->adapter, sizeof request->adapter);
        if (!request->times.first_token_us)
            continue;
        latency_add(&first_token, request->times.first_token_us);
        summary.with_adapter += *request->adapter != '\0';
        summary.loaded += request->times.load_us > 0;
    }
    pthread_mutex_unlock(&traffic->lock);
    summary.first_token = latency_summarize(&first_token, 1);
    return summary;
}
