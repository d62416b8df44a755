/* timeline.c - the routes about the past: events, swap latencies, memory samples and trends. */
#include <math.h>
#include <stdlib.h>

#include "api/admin/answers.h"
#include "control/reports/trends.h"

#define MOST_EVENTS 10000
#define MOST_SLICES 500
#define LONGEST_WINDOW_S 1e9

json_t *answer_events(const struct call *call, struct error *err)
{
    struct event_filter filter = {.limit = 100};
    if (!json_read_integer(call->arguments, "after", 0, INT64_MAX, &filter.after_id, err) ||
        !json_read_count(call->arguments, "limit", 1, MOST_EVENTS, &filter.limit, err) ||
        !json_read_string(call->arguments, "name", &filter.name, err))
        return NULL;

    /* Loads and evictions are recorded by content. A removed name has none, but has a past. */
    struct selection live = {0};
    if (filter.name && catalog_find(call->admin->catalog, filter.name, &live, err))
        filter.digest = &live.digest;
    json_t *events = history_events(call->admin->tiers.history, filter, err);
    selection_free(&live);
    if (!events)
        return NULL;
    json_t *last = json_array_get(events, json_array_size(events) - 1);
    json_int_t cursor = last ? json_integer_value(json_object_get(last, "id")) : filter.after_id;
    return json_pack("{s:I, s:o}", "cursor", cursor, "events", events);
}

/* ---- Swaps */

static json_t *load_json(const struct admin *admin, const char *device,
                         const struct resident_status *resident)
{
    bool reading = resident->state == RESIDENT_READING;
    struct content key = {.digest = resident->digest}; /* The cache looks only at the digest. */
    uint64_t loaded_bytes = host_cache_status(admin->tiers.host_cache, &key).loaded_bytes;
    return json_pack("{s:o, s:s, s:s, s:s, s:I, s:o, s:i}", "subject", json_text(resident->name),
                     "digest", digest_text(&resident->digest).text, "device", device, "stage",
                     swap_stage_name(reading ? SWAP_DISK_TO_HOST : SWAP_HOST_TO_DEVICE), "bytes",
                     (json_int_t)resident->size_bytes, "progress",
                     reading ? json_real((double)loaded_bytes / (double)resident->size_bytes)
                             : json_null(),
                     "waiting", resident->waiting);
}

static json_t *loads_in_flight(const struct admin *admin)
{
    json_t *loads = json_array();
    for (uint32_t replica = 0; replica < admin->tiers.layout->replica_count; replica++) {
        const char *device = admin->tiers.layout->replicas[replica].name;
        size_t count;
        struct resident_status *residents =
            engine_list_residents(replicas_engine(admin->tiers.replicas, replica), &count);
        for (size_t i = 0; i < count; i++)
            if (residents[i].state == RESIDENT_READING || residents[i].state == RESIDENT_COPYING)
                json_array_append_new(loads, load_json(admin, device, &residents[i]));
        free(residents);
    }
    return loads;
}

json_t *answer_swaps(const struct call *call, struct error *err)
{
    const struct admin *admin = call->admin;
    double window_s = 60;
    uint32_t slices = 12;
    const char *name = NULL;
    struct selection selection = {0};
    if (!json_read_number(call->arguments, "window_s", 0, LONGEST_WINDOW_S, &window_s, err) ||
        !json_read_count(call->arguments, "slices", 1, MOST_SLICES, &slices, err) ||
        !json_read_string(call->arguments, "name", &name, err) ||
        (name && !catalog_find(admin->catalog, name, &selection, err)))
        return NULL;

    json_t *reply =
        json_pack("{s:f, s:o}", "window_s", window_s, "loading", loads_in_flight(admin));
    for (enum swap_stage stage = 0; reply && stage < SWAP_STAGE_COUNT; stage++) {
        json_t *summary =
            history_swaps(admin->tiers.history, stage, name ? selection.terms->content : NULL,
                          (int64_t)(window_s * 1000), slices, err);
        if (summary) {
            json_put(reply, swap_stage_name(stage), summary);
        } else {
            json_decref(reply);
            reply = NULL;
        }
    }
    selection_free(&selection);
    return reply;
}

json_t *answer_memory(const struct call *call, struct error *err)
{
    double window_s = 300, step_s = 1;
    if (!json_read_number(call->arguments, "window_s", 0, LONGEST_WINDOW_S, &window_s, err) ||
        !json_read_number(call->arguments, "step_s", 0, LONGEST_WINDOW_S, &step_s, err))
        return NULL;
    json_t *samples = history_memory_samples(call->admin->tiers.history, (int64_t)(window_s * 1000),
                                             (int64_t)(step_s * 1000), err);
    return samples ? json_pack("{s:o}", "samples", samples) : NULL;
}

/* ---- Trends */

static const char *const series_keys[] = {
    [SERIES_TOKENS] = "tokens_per_s",
    [SERIES_EVICTIONS] = "evictions_per_s",
    [SERIES_FIRST_TOKEN] = "first_token_p99_ms",
    [SERIES_RUNNING] = "running",
    [SERIES_WAITING] = "waiting",
};

json_t *answer_trends(const struct call *call, struct error *err)
{
    uint32_t window_s = 60;
    if (!json_read_count(call->arguments, "window_s", 1, TREND_SECONDS, &window_s, err))
        return NULL;
    json_t *reply = json_pack("{s:i}", "window_s", window_s);
    struct trend_point *points = trends_read(call->admin->control, window_s);
    for (enum series series = 0; series < SERIES_COUNT; series++) {
        json_t *values = json_array();
        for (uint32_t i = 0; i < window_s; i++)
            json_array_append_new(values, json_finite(round(points[i].values[series] * 10) / 10));
        json_put(reply, series_keys[series], values);
    }
    free(points);
    return reply;
}
