/* snapshots.c - the replicas' snapshots, put together. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/table.h"
#include "engine/latency.h"
#include "engine/replicas/replicas.h"

/* ---- Status */

static void add_memory(struct memory_status *sum, const struct memory_status *memory)
{
    sum->pool_bytes += memory->pool_bytes;
    sum->adapter_bytes += memory->adapter_bytes;
    sum->kv_bytes += memory->kv_bytes;
    sum->cached_bytes += memory->cached_bytes;
    sum->free_bytes += memory->free_bytes;
    sum->ceiling_bytes += memory->ceiling_bytes;
    sum->pinned_bytes += memory->pinned_bytes;
    for (int group = 0; group < CACHE_GROUPS; group++) {
        sum->group_kv_bytes[group] += memory->group_kv_bytes[group];
        sum->group_cached_bytes[group] += memory->group_cached_bytes[group];
    }
}

static void add_totals(struct engine_totals *sum, const struct engine_totals *totals)
{
    sum->steps += totals->steps;
    sum->preemptions += totals->preemptions;
    sum->evictions += totals->evictions;
    sum->cached_tokens += totals->cached_tokens;
    sum->prompt_tokens += totals->prompt_tokens;
    sum->generated_tokens += totals->generated_tokens;
    sum->drafted_tokens += totals->drafted_tokens;
    sum->accepted_tokens += totals->accepted_tokens;
    sum->max_step_tokens = MAX(sum->max_step_tokens, totals->max_step_tokens);
    sum->max_step_sequences = MAX(sum->max_step_sequences, totals->max_step_sequences);
    sum->max_step_adapters = MAX(sum->max_step_adapters, totals->max_step_adapters);
}

void status_add(struct engine_status *sum, const struct engine_status *status)
{
    sum->restarts += status->restarts;
    sum->adapter_fraction = status->adapter_fraction;
    sum->running += status->running;
    sum->waiting += status->waiting;
    for (int cause = 0; cause < WAIT_CAUSE_COUNT; cause++) {
        struct wait_status *wait = &sum->waits[cause];
        wait->count += status->waits[cause].count;
        wait->oldest_us = MAX(wait->oldest_us, status->waits[cause].oldest_us);
    }
    add_memory(&sum->memory, &status->memory);
    add_totals(&sum->totals, &status->totals);
}

void replicas_status(struct replicas *set, struct engine_status *out)
{
    uint32_t count = replicas_count(set);
    struct latency *whole = xreallocarray(NULL, 3 * (size_t)count, sizeof *whole);
    struct latency *reads = whole + count, *copies = reads + count;
    *out = (struct engine_status){0};
    for (uint32_t i = 0; i < count; i++) {
        struct engine_status status;
        struct swap_latencies latencies;
        engine_raw_status(replicas_engine(set, i), &status, &latencies);
        status_add(out, &status);
        whole[i] = latencies.whole;
        reads[i] = latencies.disk_to_host;
        copies[i] = latencies.host_to_device;
    }
    out->swaps = latency_summarize(whole, count);
    out->disk_to_host = latency_summarize(reads, count);
    out->host_to_device = latency_summarize(copies, count);
    free(whole);
}

static struct memory_status extreme_pool(struct replicas *set, bool largest)
{
    struct memory_status chosen = engine_memory(replicas_engine(set, 0));
    for (uint32_t i = 1; i < replicas_count(set); i++) {
        struct memory_status memory = engine_memory(replicas_engine(set, i));
        if ((memory.pool_bytes > chosen.pool_bytes) == largest)
            chosen = memory;
    }
    return chosen;
}

struct memory_status replicas_smallest_pool(struct replicas *set)
{
    return extreme_pool(set, false);
}

struct memory_status replicas_largest_pool(struct replicas *set)
{
    return extreme_pool(set, true);
}

/* ---- Versions */

static void start_merging(struct resident_status *merged, const struct resident_status *copy,
                          uint32_t replica)
{
    *merged = *copy;
    merged->replicas[copy->state] = ONE_REPLICA(replica);
}

static void merge(struct resident_status *merged, const struct resident_status *copy,
                  uint32_t replica)
{
    merged->replicas[copy->state] |= ONE_REPLICA(replica);
    merged->pinned |= copy->pinned;
    merged->leases += copy->leases;
    merged->waiting += copy->waiting;
    if (resident_is_on_device(copy))
        merged->idle_us =
            resident_is_on_device(merged) ? MIN(merged->idle_us, copy->idle_us) : copy->idle_us;
    merged->last_swap_us = MAX(merged->last_swap_us, copy->last_swap_us);
    merged->state =
        merged->replicas[RESIDENT_READY] ? RESIDENT_READY : MAX(merged->state, copy->state);
}

bool replicas_find_resident(struct replicas *set, const struct digest *digest,
                            struct resident_status *out)
{
    bool found = false;
    for (uint32_t i = 0; i < replicas_count(set); i++) {
        struct resident_status copy;
        if (!engine_find_resident(replicas_engine(set, i), digest, &copy))
            continue;
        (found ? merge : start_merging)(out, &copy, i);
        found = true;
    }
    return found;
}

struct resident_status *replicas_list_residents(struct replicas *set, size_t *count)
{
    struct resident_status *lists[MAX_DEVICES];
    size_t lengths[MAX_DEVICES], total = 0;
    uint32_t list_count = replicas_count(set);
    for (uint32_t i = 0; i < list_count; i++) {
        lists[i] = engine_list_residents(replicas_engine(set, i), &lengths[i]);
        total += lengths[i];
    }
    struct resident_status *all = xreallocarray(NULL, total + 1, sizeof *all);
    struct table by_digest = {0};
    *count = 0;
    for (uint32_t i = 0; i < list_count; i++) {
        for (const struct resident_status *copy = lists[i]; copy < lists[i] + lengths[i]; copy++) {
            struct resident_status *merged =
                table_get(&by_digest, &copy->digest, sizeof copy->digest);
            if (merged) {
                merge(merged, copy, i);
                continue;
            }
            merged = &all[(*count)++];
            start_merging(merged, copy, i);
            if (i + 1 < list_count)
                table_put(&by_digest, &merged->digest, sizeof merged->digest, merged);
        }
        free(lists[i]);
    }
    table_free(&by_digest);
    return all;
}

/* ---- Requests */

struct request_status *replicas_list_requests(struct replicas *set, size_t *count)
{
    struct request_status *all = engine_list_requests(replicas_engine(set, 0), count);
    for (uint32_t i = 1; i < replicas_count(set); i++) {
        size_t length;
        struct request_status *list = engine_list_requests(replicas_engine(set, i), &length);
        all = xreallocarray(all, *count + length + 1, sizeof *all);
        for (size_t j = 0; j < length; j++) {
            list[j].replica = i;
            all[(*count)++] = list[j];
        }
        free(list);
    }
    if (replicas_count(set) > 1)
        qsort(all, *count, sizeof *all, waiting_first_then_oldest);
    return all;
}
