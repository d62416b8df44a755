/* scrape.c - GET /metrics, and lorad's own series. */
#include <stdio.h>
#include <stdlib.h>

#include "adapters/catalog/upkeep.h"
#include "adapters/host_cache/host_cache.h"
#include "api/metrics/counts.h"
#include "base/memory.h"
#include "base/release.h"
#include "engine/replicas/replicas.h"

/* No adapter's name has an '@'. */
#define OTHER_ADAPTERS "@other"

static uint32_t replica_count(const struct scrape *scrape)
{
    return scrape->sources->layout->replica_count;
}

/* Starts a replica's samples, and returns its status. */
static const struct engine_status *label_replica(struct scrape *scrape, uint32_t replica)
{
    expose_unlabel(&scrape->out, 0);
    expose_label(&scrape->out, "device", scrape->sources->layout->replicas[replica].name);
    return &scrape->replicas[replica];
}

static void expose_memory(struct scrape *scrape)
{
    const struct layout *layout = scrape->sources->layout;
    expose_family(&scrape->out, "lorad_memory_bytes", "gauge", "A device's memory, by use.");
    for (uint32_t replica = 0; replica < layout->replica_count; replica++) {
        const struct memory_status *memory = &label_replica(scrape, replica)->memory;
        const struct {
            const char *kind;
            uint64_t size_bytes;
        } kinds[] = {
            {"weights", layout->replicas[replica].memory.weight_bytes * layout->shard_count},
            {"workspace", layout->replicas[replica].memory.workspace_bytes * layout->shard_count},
            {"adapters", memory->adapter_bytes},
            {"kv", memory->kv_bytes},
            {"cached", memory->cached_bytes},
            {"free", memory->free_bytes},
        };
        for (size_t i = 0; i < COUNT_OF(kinds); i++)
            expose_labelled(&scrape->out, "kind", kinds[i].kind, (double)kinds[i].size_bytes);
    }
}

static void expose_cache_groups(struct scrape *scrape)
{
    const struct layout *layout = scrape->sources->layout;
    expose_family(&scrape->out, "lorad_cache_group_bytes", "gauge",
                  "The pool's kv and cached bytes, by cache group.");
    for (uint32_t replica = 0; replica < layout->replica_count; replica++) {
        const struct memory_status *memory = &label_replica(scrape, replica)->memory;
        for (int group = 0; group < CACHE_GROUPS; group++) {
            if (!layout->replicas[replica].memory.setup.device.cache.shape.block_pages[group])
                continue;
            size_t mark = expose_label(&scrape->out, "group", cache_group_name(group));
            expose_labelled(&scrape->out, "kind", "kv", (double)memory->group_kv_bytes[group]);
            expose_labelled(&scrape->out, "kind", "cached",
                            (double)memory->group_cached_bytes[group]);
            expose_unlabel(&scrape->out, mark);
        }
    }
}

/* One replica's sample of one of these series, or false past the last of them. */
static bool expose_device_sample(struct scrape *scrape, size_t index, uint32_t replica)
{
    const struct engine_status *status = &scrape->replicas[replica];
    enum engine_state state =
        engine_state(replicas_engine(scrape->sources->replicas, replica), NULL);
    const struct {
        const char *name, *type;
        double value;
        const char *help;
    } series[] = {
        {"lorad_replica_ready", "gauge", state == ENGINE_READY, "1 while it takes new requests."},
        {"lorad_pool_bytes", "gauge", (double)status->memory.pool_bytes,
         "The pool: adapters, kv, cached and free together."},
        {"lorad_adapter_memory_fraction", "gauge", status->adapter_fraction,
         "The ceiling on the adapters' share of the pool."},
        {"lorad_pinned_bytes", "gauge", (double)status->memory.pinned_bytes,
         "What pinned adapters take of the pool."},
        {"lorad_running_requests", "gauge", status->running, "Sequences that are running."},
        {"lorad_steps_total", "counter", (double)status->totals.steps, "Forward passes."},
        {"lorad_step_seconds_total", "counter", (double)status->step_us / 1e6,
         "The workers' time in them."},
        {"lorad_exchange_seconds_total", "counter", (double)status->exchange_us / 1e6,
         "The part of that in which shards added up their results."},
        {"lorad_evictions_total", "counter", (double)status->totals.evictions,
         "Versions taken off the device."},
        {"lorad_worker_restarts_total", "counter", status->restarts, "Workers replaced."},
    };
    if (index == COUNT_OF(series))
        return false;
    if (replica == 0)
        expose_family(&scrape->out, series[index].name, series[index].type, series[index].help);
    label_replica(scrape, replica);
    expose_sample(&scrape->out, "", series[index].value);
    return true;
}

static void expose_devices(struct scrape *scrape)
{
    for (size_t index = 0; expose_device_sample(scrape, index, 0); index++)
        for (uint32_t replica = 1; replica < replica_count(scrape); replica++)
            expose_device_sample(scrape, index, replica);
}

static void expose_residency(struct scrape *scrape)
{
    struct exposition *out = &scrape->out;
    struct host_usage host = host_cache_usage(scrape->sources->host_cache);
    uint32_t on_device = 0;
    for (size_t i = 0; i < scrape->resident_count; i++)
        on_device += resident_is_on_device(&scrape->residents[i]);
    expose_family(out, "lorad_adapters", "gauge", "Names in the catalog, all of them on disk.");
    expose_sample(out, "", (double)catalog_count(scrape->sources->catalog));
    expose_family(out, "lorad_resident_versions", "gauge", "Versions with a copy in a tier.");
    expose_labelled(out, "tier", "device", on_device);
    expose_labelled(out, "tier", "host", host.resident);
    expose_family(out, "lorad_host_cache_bytes", "gauge", "The host cache, by use.");
    expose_labelled(out, "kind", "used", (double)host.used_bytes);
    expose_labelled(out, "kind", "free", (double)(host.size_bytes - host.used_bytes));
}

static void expose_store(struct scrape *scrape)
{
    struct exposition *out = &scrape->out;
    struct store_space space = store_space(scrape->sources->store);
    expose_family(out, "lorad_store_bytes", "gauge", "Adapters' files in the state folder.");
    expose_sample(out, "", (double)space.stored_bytes);
    expose_family(out, "lorad_store_limit_bytes", "gauge", "--store-size, or 0 without one.");
    expose_sample(out, "", (double)upkeep_store_bound(scrape->sources->catalog));
    expose_family(out, "lorad_disk_size_bytes", "gauge", "The state folder's disk.");
    expose_sample(out, "", (double)space.disk_bytes);
    expose_family(out, "lorad_disk_free_bytes", "gauge", "What is free of it.");
    expose_sample(out, "", (double)space.free_bytes);
}

static void expose_swaps(struct scrape *scrape)
{
    struct exposition *out = &scrape->out;
    expose_family(out, "lorad_swap_seconds", "summary", "Time to move a version up one tier.");
    for (uint32_t replica = 0; replica < replica_count(scrape); replica++) {
        const struct engine_status *status = label_replica(scrape, replica);
        const struct latency_status *stages[] = {
            [SWAP_DISK_TO_HOST] = &status->disk_to_host,
            [SWAP_HOST_TO_DEVICE] = &status->host_to_device,
        };
        for (enum swap_stage stage = 0; stage < SWAP_STAGE_COUNT; stage++) {
            size_t mark = expose_label(out, "stage", swap_stage_name(stage));
            expose_labelled(out, "quantile", "0.5", (double)stages[stage]->p50_us / 1e6);
            expose_labelled(out, "quantile", "0.99", (double)stages[stage]->p99_us / 1e6);
            expose_sample(out, "_count", (double)stages[stage]->count);
            expose_unlabel(out, mark);
        }
    }
}

static void expose_waits(struct scrape *scrape)
{
    static const char *const causes[WAIT_CAUSE_COUNT] = {
        [WAIT_NONE] = "none",
        [WAIT_DISK_TO_HOST] = "disk_to_host",
        [WAIT_HOST_TO_DEVICE] = "host_to_device",
        [WAIT_ADAPTER_CEILING] = "adapter_ceiling",
        [WAIT_KV_PAGES] = "kv_pages",
        [WAIT_STEP_ROOM] = "step_room",
        [WAIT_KEY_LIMIT] = "key_limit",
        [WAIT_WORKER_RESTART] = "worker_restart",
    };
    struct exposition *out = &scrape->out;
    expose_family(out, "lorad_waiting_requests", "gauge", "Sequences that wait, by cause.");
    for (uint32_t replica = 0; replica < replica_count(scrape); replica++) {
        const struct wait_status *waits = label_replica(scrape, replica)->waits;
        for (int cause = 0; cause < WAIT_CAUSE_COUNT; cause++)
            expose_labelled(out, "cause", causes[cause], waits[cause].count);
    }
    expose_family(out, "lorad_oldest_wait_seconds", "gauge", "The longest of those waits.");
    for (uint32_t replica = 0; replica < replica_count(scrape); replica++) {
        const struct wait_status *waits = label_replica(scrape, replica)->waits;
        for (int cause = 0; cause < WAIT_CAUSE_COUNT; cause++)
            expose_labelled(out, "cause", causes[cause], (double)waits[cause].oldest_us / 1e6);
    }

    expose_family(out, "lorad_queue_seconds", "histogram", "Time before a request first ran.");
    for (enum measure wait = MEASURE_WAIT_FOR_ROOM; wait <= MEASURE_WAIT_FOR_LOAD; wait++) {
        expose_label(out, "cause", wait == MEASURE_WAIT_FOR_ROOM ? "room" : "adapter_load");
        expose_histogram(out, &scrape->metrics->histograms[wait], measure_buckets[wait]);
        expose_unlabel(out, 0);
    }
}

static void expose_statuses(struct scrape *scrape)
{
    expose_family(&scrape->out, "lorad_requests_total", "counter", "Generations, by outcome.");
    for (int status = 0; status < HTTP_STATUS_LIMIT; status++) {
        uint64_t count = scrape->metrics->statuses[status];
        if (count == 0 && status != 200)
            continue;
        char text[16];
        snprintf(text, sizeof text, "%d", status);
        expose_labelled(&scrape->out, "status", text, (double)count);
    }
}

static void expose_traffic(struct scrape *scrape)
{
    static const struct {
        const char *name, *help;
    } families[] = {
        [TALLY_REQUESTS] = {"lorad_adapter_requests_total", "Generations, by adapter."},
        [TALLY_ERRORS] = {"lorad_adapter_errors_total", "Those that ended with a 5xx status."},
        [TALLY_PROMPT_TOKENS] = {"lorad_adapter_prompt_tokens_total", "Their prompts' tokens."},
        [TALLY_OUTPUT_TOKENS] = {"lorad_adapter_output_tokens_total", "Their replies' tokens."},
    };
    struct exposition *out = &scrape->out;
    const struct metrics *metrics = scrape->metrics;
    for (enum tally tally = 0; tally < TALLY_COUNT; tally++) {
        expose_family(out, families[tally].name, "counter", families[tally].help);
        expose_labelled(out, "adapter", "", (double)metrics->base.tallies[tally]);
        /* Names that the caller may not see are summed under one label, which never decreases. */
        uint64_t others = metrics->others.tallies[tally];
        if (scrape->visible)
            others += metrics->retired.tallies[tally];
        for (size_t i = 0; i < metrics->by_name.count; i++) {
            const struct adapter_counts *counts = &metrics->named[i];
            if (catalog_name_matches(scrape->visible, counts->name))
                expose_labelled(out, "adapter", counts->name, (double)counts->tallies[tally]);
            else
                others += counts->tallies[tally];
        }
        expose_labelled(out, "adapter", OTHER_ADAPTERS, (double)others);
    }
}

void metrics_scrape(const struct metric_sources *sources, struct exchange *exchange)
{
    struct scrape scrape = {.sources = sources,
                            .metrics = sources->metrics,
                            .visible = caller_adapters(&exchange->caller)};
    scrape.replicas = xcalloc(replica_count(&scrape), sizeof *scrape.replicas);
    for (uint32_t i = 0; i < replica_count(&scrape); i++) {
        engine_status(replicas_engine(sources->replicas, i), &scrape.replicas[i]);
        status_add(&scrape.status, &scrape.replicas[i]);
    }
    scrape.residents = replicas_list_residents(sources->replicas, &scrape.resident_count);

    expose_family(&scrape.out, "lorad_build_info", "gauge", "The release, as a label.");
    expose_labelled(&scrape.out, "version", LORAD_VERSION, 1);
    expose_memory(&scrape);
    expose_cache_groups(&scrape);
    expose_devices(&scrape);
    expose_residency(&scrape);
    expose_store(&scrape);
    expose_swaps(&scrape);
    expose_waits(&scrape);
    expose_statuses(&scrape);
    expose_traffic(&scrape);
    expose_vllm_series(&scrape);

    exchange_reply(exchange, 200, "text/plain; version=0.0.4; charset=utf-8", &scrape.out.text);
    exposition_free(&scrape.out);
    free(scrape.residents);
    free(scrape.replicas);
}
