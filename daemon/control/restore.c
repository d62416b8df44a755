/* restore.c - after a start: the fraction, the pins, and then what was lately in use. */
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "control/housekeeping.h"
#include "control/reports/trends.h"
#include "control/state.h"
#include "control/tiers/fraction.h"
#include "control/tiers/pins.h"
#include "control/waiting.h"

#define PIN_TIMEOUT_US (10 * (int64_t)DEFAULT_TIMEOUT_US)
#define PIN_THREADS 4
#define RECENT_MS ((int64_t)7 * 24 * 3600 * 1000)

/* ---- Pins */

struct pinning {
    struct control *control;
    struct adapter_list list;
};

/* A pin that no longer fits is logged, and does not stop start-up. */
static void restore_pin(void *context, size_t index)
{
    const struct pinning *pinning = context;
    struct control *control = pinning->control;
    const struct adapter_row *row = &pinning->list.rows[index];
    struct error err;
    if (!row->pinned || pin_settle(control, row->name, PIN_TIMEOUT_US, &err))
        return;
    log_warning("'%s' is pinned, but will be loaded only on demand: %s", row->name, err.message);
    history_name_event(control->tiers.history, EVENT_FAILURE, row->name,
                       "Could not restore the pin of %s: %s", row->name, err.message);
    pthread_mutex_lock(&control->lock);
    json_put(control->unkept_pins, row->name, json_text(err.message));
    pthread_mutex_unlock(&control->lock);
}

/* ---- Warming */

struct candidate {
    const char *name;
    int64_t last_used_ms;
};

static int latest_first(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    return (a->last_used_ms < b->last_used_ms) - (a->last_used_ms > b->last_used_ms);
}

static uint64_t free_for_adapters(struct engine *engine)
{
    struct memory_status memory = engine_memory(engine);
    return MIN(memory.free_bytes,
               memory.ceiling_bytes - MIN(memory.adapter_bytes, memory.ceiling_bytes));
}

/* Onto one replica, and only into room that is free, so that it never pushes out what requests have
 * loaded since. */
static void warm_content(struct control *control, struct content *content)
{
    struct replicas *replicas = control->tiers.replicas;
    struct resident_status resident;
    if (replicas_find_resident(replicas, &content->digest, &resident))
        return;
    uint32_t roomiest = 0;
    uint64_t room_bytes = 0;
    for (uint32_t i = 0; i < replicas_count(replicas); i++) {
        uint64_t own_bytes = free_for_adapters(replicas_engine(replicas, i));
        roomiest = own_bytes > room_bytes ? i : roomiest;
        room_bytes = MAX(room_bytes, own_bytes);
    }
    struct host_usage host = host_cache_usage(control->tiers.host_cache);
    uint64_t size_bytes = content->size_bytes;
    struct engine_command preload = {ENGINE_PRELOAD, content, .timeout_us = DEFAULT_TIMEOUT_US};
    struct error ignored; /* A failed load is in the history. */
    if (size_bytes <= room_bytes)
        command_run_on(control, ONE_REPLICA(roomiest), preload, &ignored);
    else if (host.used_bytes + size_bytes <= host.size_bytes)
        load_to_host(control, content, DEFAULT_TIMEOUT_US, &ignored);
}

static void warm_name(struct control *control, const char *name)
{
    struct selection selection;
    struct error ignored;
    if (!catalog_find(control->catalog, name, &selection, &ignored))
        return;
    warm_content(control, selection.terms->content);
    selection_free(&selection);
}

static void warm(void *context)
{
    struct control *control = context;
    struct adapter_list list = catalog_list(control->catalog, NULL);
    struct candidate *candidates = xcalloc(list.count + 1, sizeof *candidates);
    int64_t started_ms = control->started_ms;
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++) {
        const char *name = list.rows[i].name;
        int64_t used_ms = history_usage(control->tiers.history, name, 0).last_used_ms;
        if (!list.rows[i].disabled && used_ms > started_ms - RECENT_MS && used_ms <= started_ms)
            candidates[count++] = (struct candidate){name, used_ms};
    }
    qsort(candidates, count, sizeof *candidates, latest_first);
    for (size_t i = 0; i < count && !control->stopping; i++)
        warm_name(control, candidates[i].name);
    free(candidates);
    adapter_list_free(&list);
}

bool control_restore(struct control *control, bool fraction_given, struct error *err)
{
    jobs_add(control->lanes[LANE_TRENDS], trends_record, control);
    if (!(fraction_given ? fraction_save : fraction_restore)(control, err))
        return false;
    control->unkept_pins = json_object();
    struct pinning pinning = {control, catalog_list(control->catalog, NULL)};
    jobs_for_each(PIN_THREADS, pinning.list.count, restore_pin, &pinning);
    adapter_list_free(&pinning.list);
    jobs_add(control->lanes[LANE_HOUSEKEEPING], housekeeping_run, control);
    jobs_add(control->lanes[LANE_SLOW], warm, control);
    return true;
}
