#include "history/swap_summary.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/percentile.h"
#include "base/size.h"
#include "db/history_tables.h"

#define SLOWEST_SHOWN 10
#define FIRST_BUCKET_US 125
#define MAX_SLICES 1000

struct sample {
    int64_t time_ms, duration_us;
};

struct samples {
    struct sample *items;
    size_t count, capacity;
    uint64_t size_bytes;
    json_t *slowest; /* slowest first */
};

static void rank_among_slowest(json_t *slowest, const struct swap_row *swap)
{
    double ms = swap->duration_us / 1e3;
    size_t at = json_array_size(slowest);
    while (at && json_real_value(json_object_get(json_array_get(slowest, at - 1), "ms")) < ms)
        at--;
    if (at == SLOWEST_SHOWN)
        return;
    json_array_insert_new(slowest, at,
                          json_pack("{s:I, s:o, s:o, s:I, s:f}", "time_ms",
                                    (json_int_t)swap->time_ms, "subject", json_text(swap->subject),
                                    "device", json_text(swap->device), "bytes",
                                    (json_int_t)swap->size_bytes, "ms", ms));
    json_array_remove(slowest, SLOWEST_SHOWN);
}

static void add_sample(void *context, const struct swap_row *swap)
{
    struct samples *samples = context;
    samples->items = array_reserve(samples->items, &samples->capacity, samples->count + 1,
                                   sizeof(struct sample));
    samples->items[samples->count++] = (struct sample){swap->time_ms, swap->duration_us};
    samples->size_bytes += swap->size_bytes;
    rank_among_slowest(samples->slowest, swap);
}

static int by_duration(const void *left, const void *right)
{
    const struct sample *a = left, *b = right;
    return (a->duration_us > b->duration_us) - (a->duration_us < b->duration_us);
}

static void sort_part(struct samples *samples, size_t start, size_t end)
{
    if (start < end)
        qsort(samples->items + start, end - start, sizeof *samples->items, by_duration);
}

/* Of a range of samples that is already sorted. */
static json_t *percentile_ms(const struct samples *samples, size_t start, size_t end,
                             size_t percent)
{
    if (start == end)
        return json_null();
    size_t at = start + percentile_index(end - start, percent);
    return json_real(samples->items[at].duration_us / 1e3);
}

/* The samples come in order of time, and this reorders them. */
static json_t *trend(struct samples *samples, int64_t since_ms, int64_t now_ms, uint32_t slices)
{
    json_t *points = json_array();
    size_t end = 0;
    for (uint32_t slice = 1; slice <= slices; slice++) {
        size_t start = end;
        int64_t until_ms = since_ms + (now_ms - since_ms) * slice / slices;
        while (end < samples->count && (slice == slices || samples->items[end].time_ms < until_ms))
            end++;
        sort_part(samples, start, end);
        json_array_append_new(points, percentile_ms(samples, start, end, 99));
    }
    return points;
}

static json_t *histogram(const struct samples *sorted)
{
    json_t *buckets = json_array();
    double bound_us = FIRST_BUCKET_US;
    for (size_t start = 0, end = 0; end < sorted->count; start = end) {
        while (end < sorted->count && sorted->items[end].duration_us <= bound_us)
            end++;
        json_array_append_new(buckets, json_pack("{s:f, s:I}", "le_ms", bound_us / 1e3, "count",
                                                 (json_int_t)(end - start)));
        bound_us *= 2;
    }
    return buckets;
}

json_t *swap_summary(struct database *db, const char *stage, const struct digest *content,
                     int64_t window_ms, uint32_t slices)
{
    int64_t now_ms = clock_wall_ms();
    int64_t since_ms = window_ms > 0 ? MAX(now_ms - window_ms, 0) : 0;
    struct samples samples = {.slowest = json_array()};
    db_each_swap(db, stage, content, since_ms, add_sample, &samples);
    if (!since_ms && samples.count)
        since_ms = samples.items[0].time_ms;

    json_t *points = trend(&samples, since_ms, now_ms, MIN(slices, MAX_SLICES));
    size_t count = samples.count;
    sort_part(&samples, 0, count);
    json_t *summary = json_pack(
        "{s:I, s:I, s:o, s:o, s:o, s:o, s:o, s:o}", "count", (json_int_t)count, "bytes",
        (json_int_t)samples.size_bytes, "p50_ms", percentile_ms(&samples, 0, count, 50), "p99_ms",
        percentile_ms(&samples, 0, count, 99), "max_ms", percentile_ms(&samples, 0, count, 100),
        "histogram", histogram(&samples), "trend_p99_ms", points, "slowest", samples.slowest);
    free(samples.items);
    return summary;
}
