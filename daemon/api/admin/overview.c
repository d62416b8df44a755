/* overview.c - the daemon at this moment: its status, its live requests, and `why`. */
#include <stdlib.h>

#include "adapters/catalog/upkeep.h"
#include "api/admin/answers.h"
#include "base/os/clock.h"
#include "base/release.h"
#include "control/imports/imports.h"
#include "control/reports/problem.h"
#include "control/reports/traffic.h"
#include "control/reports/why.h"

/* ---- Status */

static json_t *cache_groups_json(const struct memory_plan *plan, const struct engine_status *status)
{
    json_t *groups = json_array();
    for (int group = 0; group < CACHE_GROUPS; group++) {
        if (!plan->setup.device.cache.shape.block_pages[group])
            continue;
        json_t *entry = json_pack("{s:s}", "group", cache_group_name(group));
        json_put_count(entry, "kv", status->memory.group_kv_bytes[group] / status->shards);
        json_put_count(entry, "cached", status->memory.group_cached_bytes[group] / status->shards);
        json_array_append_new(groups, entry);
    }
    return groups;
}

static json_t *device_json(const struct replica_plan *plan, uint32_t shard, enum engine_state state,
                           const struct engine_status *status)
{
    static const char *const states[] = {
        [ENGINE_STARTING] = "starting",     [ENGINE_READY] = "ready",
        [ENGINE_RESTARTING] = "restarting", [ENGINE_FAILED] = "failed",
        [ENGINE_DRAINING] = "draining",
    };
    json_t *memory = json_object();
    json_put_count(memory, "weights", plan->memory.weight_bytes);
    json_put_count(memory, "workspace", plan->memory.workspace_bytes);
    json_put_count(memory, "pool", status->memory.pool_bytes / status->shards);
    json_put_count(memory, "adapters", status->memory.adapter_bytes / status->shards);
    json_put_count(memory, "kv", status->memory.kv_bytes / status->shards);
    json_put_count(memory, "cached", status->memory.cached_bytes / status->shards);
    json_put_count(memory, "free", status->memory.free_bytes / status->shards);
    json_t *device = json_pack("{s:s, s:o, s:s, s:i, s:i, s:o}", "name", plan->devices[shard].name,
                               "description", json_text(plan->devices[shard].description), "state",
                               states[state], "pid", status->shard_pids[shard], "restarts",
                               (int)status->restarts, "memory", memory);
    const struct device_config *config = &plan->memory.setup.device;
    json_put(device, "kv_cache_dtype", json_string(cache_dtype_name(&config->cache, config->page)));
    json_put(device, "cache_groups", cache_groups_json(&plan->memory, status));
    json_put_count(device, "adapter_ceiling", status->memory.ceiling_bytes / status->shards);
    json_put_count(device, "pinned", status->memory.pinned_bytes / status->shards);
    json_put(device, "replica", json_string(plan->name));
    json_put_count(device, "shard", shard);
    json_put(device, "requests",
             json_pack("{s:i, s:i}", "running", status->running, "waiting", status->waiting));
    json_put(device, "step_ms", json_milliseconds(status->step_us));
    json_put(device, "exchange_ms", json_milliseconds(status->exchange_us));
    json_put_count(device, "generated_tokens", status->totals.generated_tokens);
    return device;
}

static json_t *devices_json(const struct admin *admin)
{
    const struct layout *layout = admin->tiers.layout;
    json_t *devices = json_array();
    for (uint32_t i = 0; i < layout->replica_count; i++) {
        struct engine *engine = replicas_engine(admin->tiers.replicas, i);
        struct engine_status status;
        engine_status(engine, &status);
        enum engine_state state = engine_state(engine, NULL);
        uint64_t no_role_bytes = engine_no_role_bytes(engine);
        for (uint32_t shard = 0; shard < layout->shard_count; shard++) {
            json_t *device = device_json(&layout->replicas[i], shard, state, &status);
            json_put_count(device, "no_role", no_role_bytes / status.shards);
            json_array_append_new(devices, device);
        }
    }
    return devices;
}

static json_t *latency_json(const struct latency_status *latency)
{
    return json_pack("{s:I, s:f, s:f}", "count", (json_int_t)latency->count, "p50_ms",
                     (double)latency->p50_us / 1000, "p99_ms", (double)latency->p99_us / 1000);
}

static json_t *swaps_json(const struct engine_status *status)
{
    json_t *swaps = latency_json(&status->swaps);
    json_put(swaps, swap_stage_name(SWAP_DISK_TO_HOST), latency_json(&status->disk_to_host));
    json_put(swaps, swap_stage_name(SWAP_HOST_TO_DEVICE), latency_json(&status->host_to_device));
    return swaps;
}

static json_t *waits_json(const struct engine_status *status)
{
    json_t *waits = json_array();
    for (enum wait_cause cause = WAIT_NONE; cause < WAIT_CAUSE_COUNT; cause++)
        if (status->waits[cause].count)
            json_array_append_new(waits,
                                  json_pack("{s:s, s:i, s:o, s:o}", "cause", wait_cause_name(cause),
                                            "count", status->waits[cause].count, "oldest_ms",
                                            json_milliseconds(status->waits[cause].oldest_us),
                                            "remedy", json_text(wait_remedy(cause))));
    return waits;
}

static json_t *host_json(struct host_cache *cache)
{
    struct host_usage usage = host_cache_usage(cache);
    json_t *host = json_object();
    json_put_count(host, "size", usage.size_bytes);
    json_put_count(host, "used", usage.used_bytes);
    json_put_count(host, "held", usage.held_bytes);
    json_put_count(host, "no_role", host_cache_no_role_bytes(cache));
    json_put_count(host, "versions", usage.resident);
    json_put_count(host, "hits", usage.hits);
    json_put_count(host, "loads", usage.loads);
    json_put_count(host, "evictions", usage.evictions);
    return host;
}

static json_t *store_json(const struct admin *admin)
{
    struct store_space space = store_space(admin->store);
    uint64_t bound = upkeep_store_bound(admin->catalog);
    json_t *store = json_object();
    json_put_count(store, "used", space.stored_bytes);
    json_put(store, "limit", bound ? json_integer((json_int_t)bound) : json_null());
    json_put_count(store, "disk_size", space.disk_bytes);
    json_put_count(store, "disk_free", space.free_bytes);
    return store;
}

static json_t *recent_json(struct traffic *traffic)
{
    struct traffic_summary summary = traffic_summarize(traffic, TRAFFIC_WINDOW_US);
    return json_pack(
        "{s:i, s:i, s:o, s:o}", "requests", summary.requests, "refused", summary.overloaded,
        "first_token", latency_json(&summary.first_token), "device_hits",
        summary.with_adapter ? json_real(1 - (double)summary.loaded / summary.with_adapter)
                             : json_null());
}

static json_t *totals_json(const struct engine_totals *totals)
{
    json_t *object = json_object();
    json_put_count(object, "steps", totals->steps);
    json_put_count(object, "preemptions", totals->preemptions);
    json_put_count(object, "evictions", totals->evictions);
    json_put_count(object, "cached_tokens", totals->cached_tokens);
    json_put_count(object, "prompt_tokens", totals->prompt_tokens);
    json_put_count(object, "generated_tokens", totals->generated_tokens);
    json_put_count(object, "drafted_tokens", totals->drafted_tokens);
    json_put_count(object, "accepted_tokens", totals->accepted_tokens);
    json_put_count(object, "max_step_tokens", totals->max_step_tokens);
    json_put_count(object, "max_step_sequences", totals->max_step_sequences);
    json_put_count(object, "max_step_adapters", totals->max_step_adapters);
    return object;
}

json_t *answer_status(const struct call *call, struct error *err)
{
    (void)err;
    const struct admin *admin = call->admin;
    struct engine_status status;
    replicas_status(admin->tiers.replicas, &status);
    json_t *reply = json_object();
    json_put(reply, "model", json_text(admin->models->base->served_name));
    json_put(reply, "commit", json_text(admin->models->base->commit));
    json_put(reply, "version", json_string(LORAD_VERSION));
    json_put_count(reply, "started_ms", admin->models->started_ms);
    json_put_count(reply, "time_ms", clock_wall_ms());
    json_put_count(reply, "max_model_len", admin->models->context);
    json_put(reply, "adapter_memory_fraction", json_real(status.adapter_fraction));
    json_put_count(reply, "adapters", catalog_count(admin->catalog));
    json_put_count(reply, "keep_versions", catalog_limits(admin->catalog).keep_versions);
    json_put(reply, "requests",
             json_pack("{s:i, s:i}", "running", status.running, "waiting", status.waiting));
    json_put(reply, "waits", waits_json(&status));
    json_put(reply, "swaps", swaps_json(&status));
    json_put_count(reply, "replicas", admin->tiers.layout->replica_count);
    json_put_count(reply, "shards", admin->tiers.layout->shard_count);
    json_put(reply, "devices", devices_json(admin));
    json_put(reply, "host_cache", host_json(admin->tiers.host_cache));
    json_put(reply, "store", store_json(admin));
    json_put(reply, "last_minute", recent_json(control_traffic(call->admin->control)));
    json_put(reply, "totals", totals_json(&status.totals));
    json_put(reply, "problem", worst_problem(call->admin->control, &status));
    return reply;
}

json_t *answer_why(const struct call *call, struct error *err)
{
    const char *subject = NULL;
    return json_read_string(call->arguments, "subject", &subject, err)
               ? why_explain(call->admin->control, subject, err)
               : NULL;
}

/* ---- Requests */

static json_t *request_json(const struct admin *admin, const struct request_status *request)
{
    json_t *row = json_object();
    json_put(row, "id", json_text(request->id));
    json_put_count(row, "ticket", request->ticket);
    json_put(row, "client", json_text(*request->tenant ? request->tenant : NULL));
    json_put(row, "adapter", json_text(request->term_count ? request->name : NULL));
    json_put(row, "digest",
             json_text(request->term_count ? digest_text(&request->digest).text : NULL));
    json_put(row, "replica", json_string(admin->tiers.layout->replicas[request->replica].name));
    json_put_count(row, "terms", request->term_count);
    json_put(row, "state", json_string(request_state_name(request->state)));
    json_put(row, "cause", json_text(request->cause ? wait_cause_name(request->cause) : NULL));
    json_put(row, "age_ms", json_milliseconds(request->age_us));
    json_put_count(row, "prompt_tokens", request->prompt_tokens);
    json_put_count(row, "computed_tokens", request->computed_tokens);
    json_put_count(row, "generated_tokens", request->generated_tokens);
    json_put_count(row, "preemptions", request->preemptions);
    return row;
}

json_t *answer_requests(const struct call *call, struct error *err)
{
    uint32_t limit = UINT32_MAX;
    if (!json_read_count(call->arguments, "limit", 0, UINT32_MAX, &limit, err))
        return NULL;
    size_t count;
    struct request_status *requests = replicas_list_requests(call->admin->tiers.replicas, &count);
    json_t *rows = json_array();
    for (size_t i = 0; i < MIN(count, limit); i++)
        json_array_append_new(rows, request_json(call->admin, &requests[i]));
    free(requests);
    return json_pack("{s:I, s:o}", "count", (json_int_t)count, "requests", rows);
}

json_t *answer_cancel(const struct call *call, struct error *err)
{
    const char *id = required_text(call, "id", err);
    if (!id)
        return NULL;
    if (import_cancel(call->admin->control, id))
        return json_pack("{s:s, s:s}", "id", id, "cancelled", "import");
    if (replicas_cancel_id(call->admin->tiers.replicas, id))
        return json_pack("{s:s, s:s}", "id", id, "cancelled", "request");
    error_set(err, ERR_NOT_FOUND, "id",
              "nothing under way has the id '%.128s'; `loractl requests` and `loractl imports` "
              "list what is",
              id);
    return NULL;
}
