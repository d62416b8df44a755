/* snapshots.c - copies of an engine's state. Only the copying is done under its lock. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "engine/engine.h"
#include "engine/supervisor.h"

/* Into zeroed memory. */
static void copy_text(char *out, size_t size_bytes, const char *text)
{
    memcpy(out, text, strnlen(text, size_bytes - 1));
}

static struct memory_status memory_of(const struct scheduler *scheduler)
{
    const uint32_t *counts = scheduler->pool.counts;
    struct memory_status memory = {
        .pool_bytes = scheduler_bytes(scheduler, scheduler->pool.pages),
        .adapter_bytes = scheduler_bytes(scheduler, counts[PAGE_ADAPTER]),
        .kv_bytes = scheduler_bytes(scheduler, counts[PAGE_KV]),
        .cached_bytes = scheduler_bytes(scheduler, counts[PAGE_CACHED]),
        .free_bytes = scheduler_bytes(scheduler, counts[PAGE_FREE]),
        .ceiling_bytes = scheduler_bytes(scheduler, scheduler->residency.ceiling_pages),
        .pinned_bytes = scheduler_bytes(scheduler, scheduler->residency.pinned_pages),
    };
    const struct prefix_cache *cache = &scheduler->cache;
    for (int group = 0; group < CACHE_GROUPS; group++) {
        memory.group_kv_bytes[group] = scheduler_bytes(scheduler, cache->held_pages[group]);
        memory.group_cached_bytes[group] = scheduler_bytes(scheduler, cache->cached_pages[group]);
    }
    return memory;
}

struct memory_status engine_memory(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    struct memory_status memory = memory_of(&engine->scheduler);
    pthread_mutex_unlock(&engine->lock);
    return memory;
}

uint64_t engine_no_role_bytes(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    const struct scheduler *scheduler = &engine->scheduler;
    uint64_t size_bytes =
        scheduler_bytes(scheduler, residency_no_role_pages(&scheduler->residency));
    pthread_mutex_unlock(&engine->lock);
    return size_bytes;
}

void engine_raw_status(struct engine *engine, struct engine_status *out,
                       struct swap_latencies *latencies)
{
    const struct scheduler *scheduler = &engine->scheduler;
    pthread_mutex_lock(&engine->lock);
    *out = (struct engine_status){
        .shards = engine->workers.count,
        .step_us = engine->all_steps_us,
        .exchange_us = engine->all_exchanges_us,
        .restarts = engine->restarts,
        .adapter_fraction = scheduler->config.adapter_fraction,
        .memory = memory_of(scheduler),
        .running = scheduler->running_count,
        .waiting = scheduler->queue.count,
        .totals = scheduler->totals,
    };
    for (uint32_t shard = 0; engine->phase != WORKER_DYING && shard < out->shards; shard++)
        out->shard_pids[shard] = engine->workers.shards[shard].pid;
    out->pid = out->shard_pids[0];
    out->totals.evictions = scheduler->residency.evictions;
    int64_t now_us = clock_now_us();
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->queue.waiting, link) {
        struct wait_status *wait = &out->waits[scheduler_wait_cause(scheduler, sequence)];
        wait->count++;
        wait->oldest_us = MAX(wait->oldest_us, now_us - sequence->arrived_us);
    }
    *latencies = engine->loader.latencies;
    pthread_mutex_unlock(&engine->lock);
}

void engine_status(struct engine *engine, struct engine_status *out)
{
    struct swap_latencies latencies;
    engine_raw_status(engine, out, &latencies);
    out->swaps = latency_summarize(&latencies.whole, 1);
    out->disk_to_host = latency_summarize(&latencies.disk_to_host, 1);
    out->host_to_device = latency_summarize(&latencies.host_to_device, 1);
}

static void describe_resident(const struct scheduler *scheduler, const struct resident *resident,
                              int64_t now_us, struct resident_status *out)
{
    bool ready = resident->state == RESIDENT_READY;
    *out = (struct resident_status){
        .digest = resident->facts.digest,
        .state = ready && resident->draining ? RESIDENT_DRAINING : resident->state,
        .pinned = resident->pinned,
        .size_bytes = scheduler_bytes(scheduler, resident->facts.pages),
        .leases = resident->leases,
        .waiting = resident->users - resident->leases,
        .last_swap_us = ready ? resident->load_ended_us - resident->load_started_us : 0,
        .idle_us = ready && !resident->leases ? now_us - resident->used_us : 0,
    };
    copy_text(out->name, sizeof out->name, resident->facts.name);
}

bool engine_find_resident(struct engine *engine, const struct digest *digest,
                          struct resident_status *out)
{
    pthread_mutex_lock(&engine->lock);
    const struct resident *resident = residency_find(&engine->scheduler.residency, digest);
    if (resident)
        describe_resident(&engine->scheduler, resident, clock_now_us(), out);
    pthread_mutex_unlock(&engine->lock);
    return resident != NULL;
}

struct resident_status *engine_list_residents(struct engine *engine, size_t *count)
{
    const struct table *residents = &engine->scheduler.residency.residents;
    pthread_mutex_lock(&engine->lock);
    int64_t now_us = clock_now_us();
    *count = residents->count;
    struct resident_status *list = xreallocarray(NULL, *count + 1, sizeof *list);
    size_t cursor = 0;
    for (size_t i = 0; i < *count; i++)
        describe_resident(&engine->scheduler, table_next(residents, &cursor), now_us, &list[i]);
    pthread_mutex_unlock(&engine->lock);
    return list;
}

static void describe_request(const struct scheduler *scheduler, const struct sequence *sequence,
                             int64_t now_us, struct request_status *out)
{
    enum request_state running = sequence_is_decoding(sequence) ? REQUEST_DECODE : REQUEST_PREFILL;
    *out = (struct request_status){
        .ticket = sequence->ticket,
        .term_count = sequence->mix->count,
        .state = sequence->running ? running : REQUEST_WAITING,
        .cause = scheduler_wait_cause(scheduler, sequence),
        .age_us = now_us - sequence->arrived_us,
        .prompt_tokens = sequence->request.prompt_count,
        .computed_tokens = sequence->computed,
        .generated_tokens = sequence_generated(sequence),
        .preemptions = sequence->preemptions,
    };
    copy_text(out->id, sizeof out->id, sequence->id);
    copy_text(out->tenant, sizeof out->tenant, sequence->request.tenant);
    if (sequence->mix->count > 0) {
        out->digest = sequence->mix->residents[0]->facts.digest;
        const char *label = sequence->request.label;
        copy_text(out->name, sizeof out->name,
                  label ? label : sequence->mix->residents[0]->facts.name);
    }
}

int waiting_first_then_oldest(const void *a, const void *b)
{
    const struct request_status *left = a;
    const struct request_status *right = b;
    int order = (right->state == REQUEST_WAITING) - (left->state == REQUEST_WAITING);
    return order ? order : (left->ticket > right->ticket) - (left->ticket < right->ticket);
}

struct request_status *engine_list_requests(struct engine *engine, size_t *count)
{
    const struct table *live = &engine->scheduler.by_ticket;
    pthread_mutex_lock(&engine->lock);
    int64_t now_us = clock_now_us();
    *count = live->count;
    struct request_status *list = xreallocarray(NULL, *count + 1, sizeof *list);
    size_t cursor = 0;
    for (size_t i = 0; i < *count; i++)
        describe_request(&engine->scheduler, table_next(live, &cursor), now_us, &list[i]);
    pthread_mutex_unlock(&engine->lock);
    qsort(list, *count, sizeof *list, waiting_first_then_oldest);
    return list;
}
