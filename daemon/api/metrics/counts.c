#include "api/metrics/counts.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"

/* Longer than any usual scrape interval, so that a series' last value is seen before it goes. */
#define IDLE_NAME_US 600000000

#define BUCKETS(...)                         \
    {                                        \
        COUNT_OF(((double[]){__VA_ARGS__})), \
        {                                    \
            __VA_ARGS__                      \
        }                                    \
    }

/* These span vLLM's ranges, with more steps at the fast end. */
static const struct buckets delays =
    BUCKETS(0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5,
            7.5, 10, 20, 40, 80, 160, 640, 2560);
static const struct buckets durations =
    BUCKETS(0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240,
            480, 960, 1920, 7680);
static const struct buckets lengths =
    BUCKETS(1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 1e4, 2e4, 5e4, 1e5, 2e5);
static const struct buckets few = BUCKETS(0, 1, 2, 5, 10, 20);

const struct buckets *const measure_buckets[] = {
    [MEASURE_FIRST_TOKEN] = &delays,      [MEASURE_TOKEN_GAP] = &delays,
    [MEASURE_TOTAL] = &durations,         [MEASURE_WAIT] = &durations,
    [MEASURE_WAIT_FOR_ROOM] = &delays,    [MEASURE_WAIT_FOR_LOAD] = &delays,
    [MEASURE_PREFILL] = &durations,       [MEASURE_DECODE] = &durations,
    [MEASURE_INFERENCE] = &durations,     [MEASURE_PROMPT_TOKENS] = &lengths,
    [MEASURE_OUTPUT_TOKENS] = &lengths,   [MEASURE_MEAN_TOKEN_GAP] = &delays,
    [MEASURE_COMPUTED_TOKENS] = &lengths, [MEASURE_MAX_TOKENS] = &lengths,
    [MEASURE_PREEMPTIONS] = &few,         [MEASURE_SAMPLES] = &few,
    [MEASURE_LONGEST_OUTPUT] = &lengths,
};

struct metrics *metrics_new(void)
{
    return xcalloc(1, sizeof(struct metrics));
}

void metrics_free(struct metrics *metrics)
{
    if (!metrics)
        return;
    for (size_t i = 0; i < metrics->by_name.count; i++)
        free(metrics->named[i].name);
    table_free(&metrics->by_name);
    free(metrics);
}

/* ---- Adapters. A name keeps its series until it is idle and another needs the place. */

static struct adapter_counts *find_place(struct metrics *metrics, int64_t now_us)
{
    if (metrics->by_name.count < MAX_NAMED_ADAPTERS)
        return &metrics->named[metrics->by_name.count];
    for (size_t i = 0; i < MAX_NAMED_ADAPTERS; i++) {
        struct adapter_counts *counts = &metrics->named[i];
        if (now_us - counts->used_us > IDLE_NAME_US) {
            table_remove(&metrics->by_name, counts->name, strlen(counts->name));
            free(counts->name);
            for (enum tally tally = 0; tally < TALLY_COUNT; tally++)
                metrics->retired.tallies[tally] += counts->tallies[tally];
            return counts;
        }
    }
    return NULL;
}

static struct adapter_counts *counts_of(struct metrics *metrics, const struct selected *term)
{
    if (term->restricted_source)
        return &metrics->others;
    int64_t now_us = clock_now_us();
    size_t length = strlen(term->name);
    struct adapter_counts *counts = table_get(&metrics->by_name, term->name, length);
    if (!counts) {
        counts = find_place(metrics, now_us);
        if (!counts)
            return &metrics->others;
        *counts = (struct adapter_counts){.name = xstrdup(term->name)};
        table_put(&metrics->by_name, counts->name, length, counts);
    }
    counts->used_us = now_us;
    return counts;
}

static void add_usage(struct adapter_counts *counts, const struct finished_request *request)
{
    counts->tallies[TALLY_REQUESTS]++;
    counts->tallies[TALLY_ERRORS] += request->status >= 500;
    counts->tallies[TALLY_PROMPT_TOKENS] += request->usage.prompt_tokens;
    counts->tallies[TALLY_OUTPUT_TOKENS] += request->usage.generated_tokens;
}

/* ---- Requests */

static void measure(struct metrics *metrics, enum measure what, double value)
{
    histogram_add(&metrics->histograms[what], measure_buckets[what], value);
}

static void measure_time(struct metrics *metrics, enum measure what, int64_t duration_us)
{
    measure(metrics, what, (double)duration_us / 1e6);
}

void metrics_note_token_gap(struct metrics *metrics, int64_t gap_us)
{
    measure_time(metrics, MEASURE_TOKEN_GAP, gap_us);
}

void metrics_note_end(struct metrics *metrics, size_t prompt_tokens, uint32_t max_tokens,
                      const struct request_end *end)
{
    measure_time(metrics, MEASURE_MEAN_TOKEN_GAP,
                 end->generated_tokens > 1 ? end->decode_us / (end->generated_tokens - 1) : 0);
    measure(metrics, MEASURE_COMPUTED_TOKENS, (double)prompt_tokens - end->cached_tokens);
    measure(metrics, MEASURE_MAX_TOKENS, max_tokens);
    measure(metrics, MEASURE_PREEMPTIONS, end->preemptions);
}

void metrics_note_samples(struct metrics *metrics, uint32_t samples, uint32_t longest_output)
{
    measure(metrics, MEASURE_SAMPLES, samples);
    measure(metrics, MEASURE_LONGEST_OUTPUT, longest_output);
}

static void note_times(struct metrics *metrics, const struct request_times *times, int64_t total_us)
{
    measure_time(metrics, MEASURE_FIRST_TOKEN, times->first_token_us);
    measure_time(metrics, MEASURE_TOTAL, total_us);
    measure_time(metrics, MEASURE_WAIT, times->queue_us + times->load_us);
    measure_time(metrics, MEASURE_WAIT_FOR_ROOM, times->queue_us);
    measure_time(metrics, MEASURE_WAIT_FOR_LOAD, times->load_us);
    measure_time(metrics, MEASURE_PREFILL, times->prefill_us);
    measure_time(metrics, MEASURE_DECODE, times->decode_us);
    measure_time(metrics, MEASURE_INFERENCE, times->prefill_us + times->decode_us);
}

void metrics_note_choice(struct metrics *metrics, bool cut_off, size_t prompt_tokens,
                         uint32_t output_tokens)
{
    metrics->cut_off += cut_off;
    metrics->stopped += !cut_off;
    measure(metrics, MEASURE_PROMPT_TOKENS, (double)prompt_tokens);
    measure(metrics, MEASURE_OUTPUT_TOKENS, output_tokens);
}

void metrics_note_abort(struct metrics *metrics)
{
    metrics->aborted++;
}

void metrics_note_status(struct metrics *metrics, int status)
{
    metrics->statuses[status]++;
}

void metrics_note_request(struct metrics *metrics, const struct finished_request *request,
                          const struct selection *selection)
{
    if (request->times.first_token_us)
        note_times(metrics, &request->times, request->total_us);
    if (selection->count == 0)
        add_usage(&metrics->base, request);
    for (uint32_t i = 0; i < selection->count; i++)
        add_usage(counts_of(metrics, &selection->terms[i]), request);
}
