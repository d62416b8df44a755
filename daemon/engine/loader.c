#include "engine/loader.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "adapters/host_cache/host_cache.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "history/history.h"

/* Enough to keep the worker's copies back to back, and few enough that a send never blocks. */
#define MOST_UNANSWERED 8

/* A load fails when this many workers have died while copying it. */
#define MOST_DEATHS 3

/* For a GPU, the host cache is touched and page-locked this far ahead of its use, which takes both
 * out of the time of a load from disk. */
#define HOST_MARGIN_BYTES GIB

struct load {
    TAILQ_ENTRY(load) link;
    struct loader *loader;
    struct resident *resident;
    bool from_disk;

    bool answered; /* these four are written under answer_lock */
    const uint32_t *host_pages;
    struct error err;
    int64_t answered_us;

    uint32_t sent_pages;
    uint32_t unanswered;
    int64_t copy_us;
    uint32_t deaths;
};

static struct content *version_of(const struct load *load)
{
    return load->resident->facts.content;
}

void loader_init(struct loader *loader, const struct engine_config *config,
                 struct scheduler *scheduler, struct worker_group *workers, int wake_descriptor)
{
    *loader = (struct loader){
        .config = config,
        .scheduler = scheduler,
        .workers = workers,
        .wake_descriptor = wake_descriptor,
    };
    TAILQ_INIT(&loader->fresh);
    TAILQ_INIT(&loader->reading);
    TAILQ_INIT(&loader->copying);
    pthread_mutex_init(&loader->answer_lock, NULL);
    pthread_cond_init(&loader->answered, NULL);
}

static void free_load(struct load_list *list, struct load *load)
{
    TAILQ_REMOVE(list, load, link);
    if (load->host_pages)
        host_cache_release(load->loader->config->host_cache, version_of(load));
    free(load);
}

static void free_loads(struct load_list *list)
{
    for (struct load *load = TAILQ_FIRST(list), *next; load; load = next) {
        next = TAILQ_NEXT(load, link);
        free_load(list, load);
    }
}

void loader_destroy(struct loader *loader)
{
    struct load *load;
    TAILQ_FOREACH (load, &loader->reading, link) {
        if (host_cache_cancel(loader->config->host_cache, version_of(load), load))
            continue;
        pthread_mutex_lock(&loader->answer_lock);
        while (!load->answered)
            pthread_cond_wait(&loader->answered, &loader->answer_lock);
        pthread_mutex_unlock(&loader->answer_lock);
    }
    free_loads(&loader->fresh);
    free_loads(&loader->reading);
    free_loads(&loader->copying);
    pthread_cond_destroy(&loader->answered);
    pthread_mutex_destroy(&loader->answer_lock);
}

void loader_add(struct loader *loader, struct resident *resident)
{
    struct load *load = xcalloc(1, sizeof *load);
    load->loader = loader;
    load->resident = resident;
    TAILQ_INSERT_TAIL(&loader->fresh, load, link);
}

static void fail_load(struct load_list *list, struct load *load, struct error err, int64_t now_us)
{
    const struct engine_config *config = load->loader->config;
    struct scheduler *scheduler = load->loader->scheduler;
    struct resident *resident = load->resident;
    history_event(config->history, EVENT_FAILURE, version_of(load), config->device_name,
                  "Could not be loaded onto %s: %s", config->device_name, err.message);
    log_error("%s: load %s: %s", config->device_name, resident->facts.name, err.message);
    free_load(list, load);
    scheduler_load_failed(scheduler, resident, &err, now_us);
}

/* A replica may stay without a worker for long, and the others need the host cache meanwhile. */
static void start_over(struct load_list *list, struct load *load)
{
    struct loader *loader = load->loader;
    host_cache_release(loader->config->host_cache, version_of(load));
    TAILQ_REMOVE(list, load, link);
    *load = (struct load){.loader = loader, .resident = load->resident, .deaths = load->deaths};
    load->resident->state = RESIDENT_READING;
    TAILQ_INSERT_TAIL(&loader->fresh, load, link);
}

/* ---- Disk to host */

static void on_host_answer(void *context, struct content *content, const uint32_t *pages,
                           const struct error *err)
{
    (void)content;
    struct load *load = context;
    struct loader *loader = load->loader;
    pthread_mutex_lock(&loader->answer_lock);
    load->answered = true;
    load->answered_us = clock_now_us();
    load->host_pages = pages;
    if (err)
        load->err = *err;
    eventfd_write(loader->wake_descriptor, 1);
    pthread_cond_broadcast(&loader->answered);
    pthread_mutex_unlock(&loader->answer_lock);
}

static bool is_answered(struct load *load)
{
    pthread_mutex_lock(&load->loader->answer_lock);
    bool answered = load->answered;
    pthread_mutex_unlock(&load->loader->answer_lock);
    return answered;
}

static void ask_host_cache(struct loader *loader)
{
    struct host_cache *cache = loader->config->host_cache;
    struct load *load;
    TAILQ_FOREACH (load, &loader->fresh, link) {
        load->from_disk = host_cache_status(cache, version_of(load)).state != HOST_RESIDENT;
        host_cache_acquire(cache, version_of(load), on_host_answer, load);
    }
    TAILQ_CONCAT(&loader->reading, &loader->fresh, link);
}

bool loader_read(struct loader *loader, int64_t now_us)
{
    bool online = loader->scheduler->online, failed = false;
    if (online)
        ask_host_cache(loader);
    for (struct load *load = TAILQ_FIRST(&loader->reading), *next; load; load = next) {
        next = TAILQ_NEXT(load, link);
        if (!is_answered(load))
            continue;
        if (!load->host_pages) {
            fail_load(&loader->reading, load, load->err, now_us);
            failed = true;
            continue;
        }
        if (!online) {
            start_over(&loader->reading, load);
            continue;
        }
        if (load->from_disk)
            latency_add(&loader->latencies.disk_to_host,
                        load->answered_us - load->resident->load_started_us);
        load->resident->state = RESIDENT_COPYING;
        TAILQ_REMOVE(&loader->reading, load, link);
        TAILQ_INSERT_TAIL(&loader->copying, load, link);
    }
    return failed;
}

/* ---- Host to device */

/* The order must have room for another run. */
static void add_page(struct copy_order *order, uint32_t from, uint32_t to)
{
    struct page_run *run = order->run_count ? &order->runs[order->run_count - 1] : NULL;
    if (run && from == run->host_page + run->pages && to == run->pool_page + run->pages)
        run->pages++;
    else
        order->runs[order->run_count++] = (struct page_run){from, to, 1};
}

/* Each shard's order covers the same pages. Their slices follow one another in the host's list. */
static void fill_orders(struct copy_order *orders, uint32_t shards, struct load *load)
{
    uint32_t pages = load->resident->facts.pages;
    for (bool full = false; !full && load->sent_pages < pages; load->sent_pages++)
        for (uint32_t shard = 0; shard < shards; shard++) {
            add_page(&orders[shard], load->host_pages[shard * pages + load->sent_pages],
                     load->resident->pages[load->sent_pages]);
            full |= orders[shard].run_count == COPY_ORDER_RUNS;
        }
}

/* Tells each shard to copy the next pages of a load. With a NULL load, the orders have no pages. */
static bool send_orders(struct loader *loader, struct load *load, int64_t now_us, struct error *err)
{
    struct copy_order orders[MAX_SHARDS];
    for (uint32_t shard = 0; shard < loader->workers->count; shard++)
        orders[shard] = (struct copy_order){.lock_bytes = loader->lock_bytes};
    if (load)
        fill_orders(orders, loader->workers->count, load);
    if (loader->unanswered++ == 0)
        loader->progress_us = now_us;
    return worker_group_order(loader->workers, orders, err);
}

/* Tells a GPU's worker that has nothing to copy how far the host cache reaches now. */
static bool send_reach(struct loader *loader, int64_t now_us, struct error *err)
{
    const struct engine_config *config = loader->config;
    if (config->setup.device.kind != DEVICE_CUDA || loader->unanswered > 0)
        return true;
    if (loader->lock_bytes == 0)
        host_cache_touch_ahead(config->host_cache, HOST_MARGIN_BYTES);
    uint64_t reach_bytes = host_cache_reach_bytes(config->host_cache);
    if (reach_bytes == loader->lock_bytes)
        return true;
    loader->lock_bytes = reach_bytes;
    loader->only_told = true;
    return send_orders(loader, NULL, now_us, err);
}

bool loader_send(struct loader *loader, int64_t now_us, struct error *err)
{
    struct load *load;
    TAILQ_FOREACH (load, &loader->copying, link)
        while (load->sent_pages < load->resident->facts.pages) {
            if (loader->unanswered == MOST_UNANSWERED)
                return true;
            load->unanswered++;
            if (!send_orders(loader, load, now_us, err))
                return false;
        }
    return send_reach(loader, now_us, err);
}

static void finish_load(struct loader *loader, struct load *load, int64_t now_us)
{
    const struct engine_config *config = loader->config;
    struct resident *resident = load->resident;
    int64_t whole_us = now_us - resident->load_started_us;
    latency_add(&loader->latencies.whole, whole_us);
    latency_add(&loader->latencies.host_to_device, load->copy_us);
    history_swap(config->history, SWAP_HOST_TO_DEVICE, version_of(load), config->device_name,
                 load->copy_us);
    const char *purpose = resident->users ? "for a request" : "by a preload";
    history_event(config->history, EVENT_LOAD, version_of(load), config->device_name,
                  "Loaded onto %s from %s %s, in %.1f ms", config->device_name,
                  load->from_disk ? "disk" : "the host cache",
                  resident->pinned ? "because it is pinned" : purpose, (double)whole_us / 1e3);
    free_load(&loader->copying, load);
    residency_loaded(&loader->scheduler->residency, resident, now_us);
}

bool loader_receive(struct loader *loader, uint32_t shard, int64_t now_us, struct error *err)
{
    struct worker_reply reply;
    if (!worker_group_receive_copy(loader->workers, shard, &reply, err))
        return false;
    if (loader->unanswered == 0)
        return fail(err, ERR_INTERNAL, "the worker answered a copy that it was not given");
    loader->slowest_us = MAX(loader->shards_done ? loader->slowest_us : 0, reply.duration_us);
    loader->shards_done |= 1U << shard;
    if (!all_shards(loader->workers, loader->shards_done))
        return true;
    loader->shards_done = 0;
    loader->unanswered--;
    loader->progress_us = now_us;
    if (loader->only_told) {
        loader->only_told = false;
        return true;
    }
    struct load *load = TAILQ_FIRST(&loader->copying);
    load->copy_us += loader->slowest_us;
    if (--load->unanswered == 0 && load->sent_pages == load->resident->facts.pages)
        finish_load(loader, load, now_us);
    return true;
}

void loader_lose_worker(struct loader *loader, const struct error *why, int64_t now_us)
{
    struct load *first = TAILQ_FIRST(&loader->copying);
    bool hopeless = first && first->unanswered && ++first->deaths == MOST_DEATHS;
    for (struct load *load = first, *next; load; load = next) {
        next = TAILQ_NEXT(load, link);
        start_over(&loader->copying, load);
    }
    loader->unanswered = loader->shards_done = 0;
    loader->lock_bytes = 0;
    loader->only_told = false;
    if (hopeless)
        fail_load(&loader->fresh, first, *why, now_us);
}
