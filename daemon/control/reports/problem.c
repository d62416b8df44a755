#include "control/reports/problem.h"

#include <stdlib.h>

#include "adapters/catalog/upkeep.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "control/imports/import_job.h"
#include "control/reports/traffic.h"
#include "control/state.h"
#include "control/tiers/pins.h"
#include "control/tiers/placement.h"

#define LONG_WAIT_US 1000000
#define FEWEST_FOR_THRASHING 20

/* A disk is low with under a tenth free, unless that is more than this and than the store takes. */
#define AMPLE_DISK_BYTES (16 * GIB)
#define DISK_ADVICE "Remove versions with `loractl rm`, or have --keep-versions prune them; or "

struct signs {
    struct control *control;
    const struct engine_status *status;
    struct traffic_summary traffic;
};

const char *wait_remedy(enum wait_cause cause)
{
    static const char *const remedies[WAIT_CAUSE_COUNT] = {
        [WAIT_DISK_TO_HOST] = "Preload or pin the adapters that must start at once, or raise "
                              "--host-cache.",
        [WAIT_ADAPTER_CEILING] = "Raise the ceiling with `loractl set adapter-memory-fraction`, or "
                                 "unpin an adapter.",
        [WAIT_KV_PAGES] = "Lower the ceiling with `loractl set adapter-memory-fraction`, or raise "
                          "--pool-size.",
        [WAIT_STEP_ROOM] = "Raise --max-num-seqs or --max-num-batched-tokens, or add a device.",
        [WAIT_KEY_LIMIT] = "Its key runs as many sequences as its --max-concurrent allows.",
        [WAIT_WORKER_RESTART] = "`loractl events` says why the worker stopped.",
    };
    return remedies[cause];
}

static json_t *problem(json_t *summary, json_t *advice)
{
    return json_pack("{s:o, s:o}", "summary", summary, "advice", advice);
}

static json_t *find_worker_down(const struct signs *signs)
{
    struct control *control = signs->control;
    struct error reason, first = {0};
    uint64_t down = 0;
    for (uint32_t i = 0; i < control->tiers.layout->replica_count; i++) {
        enum engine_state state =
            engine_state(replicas_engine(control->tiers.replicas, i), &reason);
        if (state != ENGINE_RESTARTING && state != ENGINE_FAILED)
            continue;
        if (!down)
            first = reason;
        down |= ONE_REPLICA(i);
    }
    if (!down)
        return NULL;
    bool several = down & (down - 1);
    return problem(json_sprintf("the worker%s of %s %s down", several ? "s" : "",
                                replica_names(&control->tiers, down).text, several ? "are" : "is"),
                   json_text(first.message));
}

static json_t *find_failed_adapters(const struct signs *signs)
{
    struct control *control = signs->control;
    if (!host_cache_usage(control->tiers.host_cache).failed)
        return NULL;
    /* The host cache also remembers content that has since been removed. */
    struct adapter_list list = catalog_list(control->catalog, NULL);
    const char *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++)
        if (host_cache_status(control->tiers.host_cache, list.rows[i].content).failed &&
            count++ == 0)
            first = list.rows[i].name;
    json_t *found = NULL;
    if (first)
        found = problem(json_sprintf("%zu adapter%s failed", count, plural(count)),
                        json_sprintf("`loractl why %s` has the cause, and `loractl fsck` checks "
                                     "the store.",
                                     first));
    adapter_list_free(&list);
    return found;
}

static json_t *find_unkept_pin(const struct signs *signs)
{
    struct control *control = signs->control;
    const char *name;
    json_t *reason;
    json_object_foreach (control->unkept_pins, name, reason) {
        struct adapter_list versions;
        bool pinned =
            catalog_versions(control->catalog, name, &versions, NULL) && versions.rows->pinned;
        adapter_list_free(&versions);
        if (pinned && !pin_is_in_force(control, name))
            return problem(json_sprintf("the pin of %s is not in force", name),
                           json_sprintf("At start-up, %s. `loractl pin %s` tries again.",
                                        json_string_value(reason), name));
    }
    return NULL;
}

static json_t *find_overload(const struct signs *signs)
{
    uint32_t count = signs->traffic.overloaded;
    if (!count)
        return NULL;
    return problem(json_sprintf("%u request%s refused in the last minute", count, plural(count)),
                   json_string("The queue was full or too slow (--max-waiting, --max-queue-time). "
                               "`loractl requests` shows what they wait for."));
}

static json_t *find_over_ceiling(const struct signs *signs)
{
    uint32_t count = signs->traffic.over_ceiling;
    if (!count)
        return NULL;
    char *summary = xasprintf("%u request%s refused in the last minute: no room for %s", count,
                              plural(count), signs->traffic.last_over_ceiling);
    json_t *found = problem(json_text(summary), json_string(wait_remedy(WAIT_ADAPTER_CEILING)));
    free(summary);
    return found;
}

static json_t *find_unrebased(const struct signs *signs)
{
    size_t count = catalog_count_needing_rebase(signs->control->catalog);
    if (!count)
        return NULL;
    return problem(json_sprintf("%zu adapter%s not served until a rebase", count, plural(count)),
                   json_string("The base model has changed. `loractl rebase '*'` accepts those "
                               "that fit it; disable or remove the rest."));
}

static json_t *find_default_refused(const struct signs *signs)
{
    struct control *control = signs->control;
    struct error err;
    if (!control->default_adapter || catalog_check_default(control->catalog, &err))
        return NULL;
    return problem(json_string("requests that name no adapter are refused"),
                   json_sprintf("The --default-adapter %s.", err.message));
}

static json_t *disk_problem(const char *state, struct store_space space)
{
    return problem(json_sprintf("the state folder's disk is %s: %s free of %s", state,
                                size_text(space.free_bytes).text, size_text(space.disk_bytes).text),
                   json_sprintf("Adapters take %s. " DISK_ADVICE "free other space.",
                                size_text(space.stored_bytes).text));
}

static json_t *find_disk_full(const struct signs *signs)
{
    struct store_space space = store_space(signs->control->store);
    return space.usable_bytes ? NULL : disk_problem("too full for imports", space);
}

static json_t *find_disk_low(const struct signs *signs)
{
    struct store_space space = store_space(signs->control->store);
    bool low = space.free_bytes < space.disk_bytes / 10 &&
               space.free_bytes < MAX(AMPLE_DISK_BYTES, space.stored_bytes);
    return low ? disk_problem("nearly full", space) : NULL;
}

static json_t *find_store_low(const struct signs *signs)
{
    struct control *control = signs->control;
    uint64_t bound = upkeep_store_bound(control->catalog);
    if (!bound)
        return NULL;
    store_measure_if_due(control->store);
    uint64_t stored_bytes = store_space(control->store).stored_bytes;
    if (stored_bytes < bound - bound / 10)
        return NULL;
    return problem(json_sprintf("the store is nearly full: %s of %s", size_text(stored_bytes).text,
                                size_text(bound).text),
                   json_string(DISK_ADVICE "raise --store-size."));
}

/* An import can be too large for a disk or a store that is not yet nearly full. */
static json_t *find_import_refused(const struct signs *signs)
{
    struct control *control = signs->control;
    int64_t since_us = clock_now_us() - TRAFFIC_WINDOW_US;
    const struct import_status *last = NULL;
    pthread_mutex_lock(&control->lock);
    for (size_t i = 0; i < control->import_count; i++) {
        const struct import_status *status = &control->imports[i]->status;
        if (status->ended_us && status->ended_us > since_us &&
            (status->succeeded ? status->result.added : status->error.code == ERR_DISK_FULL))
            last = status;
    }
    json_t *found = last && !last->succeeded
                        ? problem(json_string("the latest import was refused for lack of room"),
                                  json_text(last->error.message))
                        : NULL;
    pthread_mutex_unlock(&control->lock);
    return found;
}

/* Loads into free room are a cold start. They are thrashing only if they evict. */
static json_t *find_thrashing(const struct signs *signs)
{
    const struct traffic_summary *traffic = &signs->traffic;
    if (traffic->loaded < FEWEST_FOR_THRASHING || traffic->loaded * 2 < traffic->with_adapter ||
        signs->status->totals.evictions * 2 < traffic->loaded)
        return NULL;
    return problem(json_sprintf("thrashing: %u%% of requests wait for a swap",
                                100 * traffic->loaded / traffic->with_adapter),
                   json_string(wait_remedy(WAIT_ADAPTER_CEILING)));
}

static json_t *find_long_wait(const struct signs *signs)
{
    const struct wait_status *waits = signs->status->waits;
    enum wait_cause worst = WAIT_NONE + 1;
    for (enum wait_cause cause = worst; cause < WAIT_CAUSE_COUNT; cause++)
        if (cause != WAIT_KEY_LIMIT && waits[cause].oldest_us > waits[worst].oldest_us)
            worst = cause;
    if (waits[worst].oldest_us < LONG_WAIT_US)
        return NULL;
    return problem(json_sprintf("%u request%s waiting up to %.0f s for %s", waits[worst].count,
                                plural(waits[worst].count), (double)waits[worst].oldest_us / 1e6,
                                wait_cause_name(worst)),
                   json_text(wait_remedy(worst)));
}

json_t *worst_problem(struct control *control, const struct engine_status *status)
{
    static const struct {
        const char *kind;
        const char *severity;
        json_t *(*find)(const struct signs *signs);
    } worst_first[] = {
        {"worker_down", "error", find_worker_down},
        {"failed_adapter", "error", find_failed_adapters},
        {"default_refused", "error", find_default_refused},
        {"overload", "error", find_overload},
        {"over_ceiling", "error", find_over_ceiling},
        {"disk_full", "error", find_disk_full},
        {"needs_rebase", "warning", find_unrebased},
        {"import_refused", "warning", find_import_refused},
        {"disk_low", "warning", find_disk_low},
        {"store_low", "warning", find_store_low},
        {"unkept_pin", "warning", find_unkept_pin},
        {"thrashing", "warning", find_thrashing},
        {"long_wait", "warning", find_long_wait},
    };
    struct signs signs = {control, status, traffic_summarize(control->traffic, TRAFFIC_WINDOW_US)};
    for (size_t i = 0; i < COUNT_OF(worst_first); i++) {
        json_t *found = worst_first[i].find(&signs);
        if (found) {
            json_object_update_new(found, json_pack("{s:s, s:s}", "kind", worst_first[i].kind,
                                                    "severity", worst_first[i].severity));
            return found;
        }
    }
    return json_null();
}
