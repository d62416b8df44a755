/* A version that is asked for waits in `queue` until there is room, takes its pages, is read by a
 * loading thread, and is then resident. While nobody holds it, it is in `idle` and may be evicted.
 *
 * Eviction takes versions with the lowest role first. Of those, it looks at the few that have been
 * idle longest and takes the least used, counting each use for half as much every ten minutes. So
 * one pass over many cold adapters leaves the busy ones.
 *
 * Invariant: free + idle + held pages == all pages, where a loading version counts as held.
 */
#include "adapters/host_cache/host_cache.h"

#include <assert.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "adapters/host_cache/free_pages.h"
#include "adapters/host_cache/toucher.h"
#include "adapters/pack/copy.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"
#include "base/os/jobs.h"
#include "base/size.h"

#define LOADING_THREADS 8
#define EVICTION_CANDIDATES 32
#define USE_HALF_LIFE_US 600e6

struct waiter {
    host_cache_callback *callback;
    void *context;
    struct waiter *next;
};

struct entry {
    struct host_cache *cache;
    struct content *content; /* held */
    enum host_state state;
    int64_t since_us;
    uint32_t *pages; /* NULL while in the queue */
    uint32_t holds;
    struct waiter *waiters;
    atomic_uint_least64_t loaded_bytes;
    double uses; /* as of used_us */
    int64_t used_us;
    char *drop_reason;       /* set when it is to go as soon as it is not held */
    TAILQ_ENTRY(entry) link; /* in `queue` or `idle` */
};

struct host_cache {
    int fd;
    char *memory;
    uint32_t page_bytes;
    uint32_t page_count;
    struct history *history;
    struct jobs *loaders;
    struct toucher *toucher;
    atomic_uint_least64_t reach_bytes;

    pthread_mutex_t lock;
    struct table entries;  /* by digest */
    struct table failures; /* digests whose last load failed */
    TAILQ_HEAD(, entry) queue, idle;
    struct free_pages free_pages;
    uint32_t idle_pages;
    uint32_t used_end; /* no page from here on was ever taken */
    uint64_t margin_bytes;
    uint32_t resident;
    uint64_t hits, loads, evictions;
    bool closing;
};

static uint64_t bytes_of(const struct host_cache *cache, uint32_t pages)
{
    return (uint64_t)pages * cache->page_bytes;
}

static struct entry *find_entry(struct host_cache *cache, const struct content *content)
{
    return table_get(&cache->entries, &content->digest, sizeof content->digest);
}

static void enter_state(struct entry *entry, enum host_state state)
{
    entry->state = state;
    entry->since_us = clock_now_us();
}

/* The entry must be in neither list. */
static void forget(struct host_cache *cache, struct entry *entry)
{
    table_remove(&cache->entries, &entry->content->digest, sizeof(struct digest));
    if (entry->pages)
        free_pages_give(&cache->free_pages, entry->content->pages, entry->pages);
    cache->resident -= entry->state == HOST_RESIDENT;
    content_release(entry->content);
    free(entry->pages);
    free(entry->drop_reason);
    free(entry);
}

static void call_back(struct waiter *waiter, struct content *content, const uint32_t *pages,
                      const struct error *err)
{
    while (waiter) {
        struct waiter *next = waiter->next;
        waiter->callback(waiter->context, content, pages, err);
        free(waiter);
        waiter = next;
    }
}

/* ---- Making room */

static double uses_at(const struct entry *entry, int64_t now_us)
{
    return entry->uses * exp2((entry->used_us - now_us) / USE_HALF_LIFE_US);
}

static void leave_idle(struct host_cache *cache, struct entry *entry)
{
    TAILQ_REMOVE(&cache->idle, entry, link);
    cache->idle_pages -= entry->content->pages;
}

static struct entry *choose_victim(struct host_cache *cache, int64_t now_us)
{
    struct entry *victim = NULL, *entry;
    enum content_role lowest = ROLE_COUNT;
    int candidates = 0;
    TAILQ_FOREACH (entry, &cache->idle, link) {
        enum content_role role = content_role(entry->content);
        if (!victim || role < lowest) {
            victim = entry;
            lowest = role;
            candidates = 1;
        } else if (role == lowest && candidates++ < EVICTION_CANDIDATES &&
                   uses_at(entry, now_us) < uses_at(victim, now_us)) {
            victim = entry;
        }
        if (lowest == ROLE_NONE && candidates >= EVICTION_CANDIDATES)
            break;
    }
    return victim;
}

static void evict_one(struct host_cache *cache, const struct content *newcomer)
{
    int64_t now_us = clock_now_us();
    struct entry *victim = choose_victim(cache, now_us);
    assert(victim);
    history_event(cache->history, EVENT_EVICT, victim->content, NULL,
                  "Dropped from the host cache to make room for %s, after %.0f s idle",
                  newcomer->label, (now_us - victim->used_us) / 1e6);
    cache->evictions++;
    leave_idle(cache, victim);
    forget(cache, victim);
}

/* For a resident entry that nobody holds any longer. */
static void retire(struct host_cache *cache, struct entry *entry)
{
    if (!entry->drop_reason) {
        TAILQ_INSERT_TAIL(&cache->idle, entry, link);
        cache->idle_pages += entry->content->pages;
        return;
    }
    history_event(cache->history, EVENT_EVICT, entry->content, NULL,
                  "Dropped from the host cache: %s", entry->drop_reason);
    forget(cache, entry);
}

/* ---- Loading */

static void load(void *context);

static void extend_reach(struct host_cache *cache)
{
    uint64_t wanted_bytes = bytes_of(cache, cache->used_end) + cache->margin_bytes;
    cache->reach_bytes = MIN(wanted_bytes, bytes_of(cache, cache->page_count));
    if (cache->margin_bytes > 0)
        toucher_extend(cache->toucher, cache->reach_bytes);
}

void host_cache_touch_ahead(struct host_cache *cache, uint64_t margin_bytes)
{
    pthread_mutex_lock(&cache->lock);
    cache->margin_bytes = MAX(cache->margin_bytes, margin_bytes);
    extend_reach(cache);
    pthread_mutex_unlock(&cache->lock);
}

static void start_loads(struct host_cache *cache)
{
    struct entry *entry;
    while (!cache->closing && (entry = TAILQ_FIRST(&cache->queue)) &&
           entry->content->pages <= cache->free_pages.count + cache->idle_pages) {
        uint32_t count = entry->content->pages;
        while (cache->free_pages.count < count)
            evict_one(cache, entry->content);
        TAILQ_REMOVE(&cache->queue, entry, link);
        entry->pages = xcalloc(count, sizeof *entry->pages);
        free_pages_take(&cache->free_pages, count, entry->pages);
        jobs_add(cache->loaders, load, entry);
        cache->used_end = MAX(cache->used_end, entry->pages[count - 1] + 1);
        extend_reach(cache);
    }
}

static bool fail_closing(struct error *err)
{
    return fail(err, ERR_CANCELLED, "lorad is stopping");
}

static bool read_version(struct host_cache *cache, struct entry *entry, struct error *err)
{
    struct content *content = entry->content;
    int64_t started_us = clock_now_us();
    struct error repacked;
    if (!copy_load(content, cache->memory, entry->pages, &entry->loaded_bytes, &repacked, err)) {
        log_error("%s", err->message);
        history_event(cache->history, EVENT_FAILURE, content, NULL, "Could not load %s",
                      err->message);
        return false;
    }
    int64_t duration_us = clock_now_us() - started_us;
    if (repacked.code == ERR_CORRUPT)
        log_warning("%s was packed again: %s", content->label, repacked.message);
    history_swap(cache->history, SWAP_DISK_TO_HOST, content, NULL, duration_us);
    const char *cause = repacked.code == ERR_NOT_FOUND ? "it had no packed copy, as after a restore"
                                                       : repacked.message;
    history_event(cache->history, EVENT_LOAD, content, NULL,
                  "Read %s from disk into the host cache in %.1f ms%s%s",
                  size_text(content->size_bytes).text, duration_us / 1e3,
                  repacked.code ? ", packing it again: " : "", repacked.code ? cause : "");
    return true;
}

static void note_outcome(struct host_cache *cache, const struct digest *digest, bool ok)
{
    free(table_remove(&cache->failures, digest, sizeof *digest));
    if (!ok) {
        struct digest *key = xmemdup(digest, sizeof *digest);
        table_put(&cache->failures, key, sizeof *key, key);
    }
}

static void load(void *context)
{
    struct entry *entry = context;
    struct host_cache *cache = entry->cache;
    struct content *content = content_hold(entry->content);
    const uint32_t *pages = entry->pages;

    pthread_mutex_lock(&cache->lock);
    enter_state(entry, HOST_LOADING);
    bool closing = cache->closing;
    pthread_mutex_unlock(&cache->lock);

    struct error err;
    bool ok = closing ? fail_closing(&err) : read_version(cache, entry, &err);

    pthread_mutex_lock(&cache->lock);
    struct waiter *waiters = entry->waiters;
    entry->waiters = NULL;
    note_outcome(cache, &content->digest, ok || content->merged);
    if (ok) {
        enter_state(entry, HOST_RESIDENT);
        cache->resident++;
        cache->loads++;
        for (struct waiter *waiter = waiters; waiter; waiter = waiter->next)
            entry->holds++;
        if (!entry->holds)
            retire(cache, entry);
    } else {
        forget(cache, entry);
    }
    start_loads(cache);
    pthread_mutex_unlock(&cache->lock);

    call_back(waiters, content, ok ? pages : NULL, ok ? NULL : &err);
    content_release(content);
}

/* ---- Holding */

static bool can_load(const struct host_cache *cache, const struct content *content,
                     struct error *err)
{
    if (cache->closing)
        return fail_closing(err);
    if (!content->pages)
        return fail(err, ERR_CONFLICT, "%s needs `loractl rebase` first", content->label);
    return content->pages <= cache->page_count ||
           fail(err, ERR_TOO_LARGE, "%s takes %s, but the host cache holds %s; raise --host-cache",
                content->label, size_text(content->size_bytes).text,
                size_text(bytes_of(cache, cache->page_count)).text);
}

static struct entry *enqueue(struct host_cache *cache, struct content *content)
{
    struct entry *entry = xcalloc(1, sizeof *entry);
    entry->cache = cache;
    entry->content = content_hold(content);
    enter_state(entry, HOST_WAITING);
    table_put(&cache->entries, &content->digest, sizeof content->digest, entry);
    TAILQ_INSERT_TAIL(&cache->queue, entry, link);
    return entry;
}

static void count_use(struct entry *entry)
{
    int64_t now_us = clock_now_us();
    entry->uses = uses_at(entry, now_us) + 1;
    entry->used_us = now_us;
}

void host_cache_acquire(struct host_cache *cache, struct content *content,
                        host_cache_callback *callback, void *context)
{
    struct error err;
    pthread_mutex_lock(&cache->lock);
    if (!can_load(cache, content, &err)) {
        pthread_mutex_unlock(&cache->lock);
        callback(context, content, NULL, &err);
        return;
    }
    struct entry *entry = find_entry(cache, content);
    if (!entry)
        entry = enqueue(cache, content);
    count_use(entry);

    const uint32_t *pages = entry->state == HOST_RESIDENT ? entry->pages : NULL;
    if (pages) {
        cache->hits++;
        if (entry->holds++ == 0)
            leave_idle(cache, entry);
    } else {
        struct waiter **end = &entry->waiters;
        while (*end)
            end = &(*end)->next;
        *end = xmemdup(&(struct waiter){callback, context, NULL}, sizeof **end);
        start_loads(cache);
    }
    pthread_mutex_unlock(&cache->lock);
    if (pages)
        callback(context, content, pages, NULL);
}

/* Half of the room and of the loading threads stay for those who are waiting. */
static bool can_spare_a_load(const struct host_cache *cache, uint32_t pages)
{
    return TAILQ_EMPTY(&cache->queue) &&
           cache->entries.count - cache->resident < LOADING_THREADS / 2 &&
           pages + cache->page_count / 2 <= cache->free_pages.count + cache->idle_pages;
}

bool host_cache_prefetch(struct host_cache *cache, struct content *content)
{
    struct error ignored;
    pthread_mutex_lock(&cache->lock);
    bool needed = can_load(cache, content, &ignored) && !find_entry(cache, content);
    bool starts = needed && can_spare_a_load(cache, content->pages);
    if (starts) {
        count_use(enqueue(cache, content));
        start_loads(cache);
    }
    pthread_mutex_unlock(&cache->lock);
    return starts || !needed;
}

static bool remove_waiter(struct entry *entry, void *context)
{
    for (struct waiter **link = &entry->waiters; *link; link = &(*link)->next)
        if ((*link)->context == context) {
            struct waiter *waiter = *link;
            *link = waiter->next;
            free(waiter);
            return true;
        }
    return false;
}

bool host_cache_cancel(struct host_cache *cache, struct content *content, void *context)
{
    pthread_mutex_lock(&cache->lock);
    struct entry *entry = find_entry(cache, content);
    bool withdrawn = entry && remove_waiter(entry, context);
    if (withdrawn && !entry->waiters && !entry->pages) {
        TAILQ_REMOVE(&cache->queue, entry, link);
        forget(cache, entry);
        start_loads(cache);
    }
    pthread_mutex_unlock(&cache->lock);
    return withdrawn;
}

void host_cache_release(struct host_cache *cache, struct content *content)
{
    pthread_mutex_lock(&cache->lock);
    struct entry *entry = find_entry(cache, content);
    assert(entry && entry->holds);
    if (--entry->holds == 0) {
        retire(cache, entry);
        start_loads(cache);
    }
    pthread_mutex_unlock(&cache->lock);
}

bool host_cache_drop(struct host_cache *cache, struct content *content, const char *reason)
{
    pthread_mutex_lock(&cache->lock);
    struct entry *entry = find_entry(cache, content);
    bool gone = !entry || (entry->state == HOST_RESIDENT && !entry->holds);
    if (entry && !entry->drop_reason)
        entry->drop_reason = xstrdup(reason);
    if (entry && gone) {
        leave_idle(cache, entry);
        retire(cache, entry);
    }
    pthread_mutex_unlock(&cache->lock);
    return gone;
}

/* ---- Queries */

int host_cache_fd(const struct host_cache *cache)
{
    return cache->fd;
}

uint64_t host_cache_reach_bytes(const struct host_cache *cache)
{
    return cache->reach_bytes;
}

static struct host_status status_of(const struct entry *entry)
{
    return (struct host_status){
        .state = entry->state,
        .holds = entry->holds,
        .loaded_bytes =
            entry->state == HOST_RESIDENT ? entry->content->size_bytes : entry->loaded_bytes,
        .since_us = entry->since_us,
    };
}

struct host_status host_cache_status(struct host_cache *cache, const struct content *content)
{
    struct host_status status = {.state = HOST_ABSENT};
    pthread_mutex_lock(&cache->lock);
    const struct entry *entry = find_entry(cache, content);
    if (entry)
        status = status_of(entry);
    else
        status.failed = table_get(&cache->failures, &content->digest, sizeof content->digest);
    pthread_mutex_unlock(&cache->lock);
    return status;
}

struct host_listing *host_cache_list(struct host_cache *cache, size_t *count)
{
    pthread_mutex_lock(&cache->lock);
    struct host_listing *all =
        xcalloc(cache->entries.count + cache->failures.count + 1, sizeof *all);
    size_t cursor = 0;
    *count = 0;
    for (const struct entry *entry; (entry = table_next(&cache->entries, &cursor));)
        all[(*count)++] = (struct host_listing){entry->content->digest, status_of(entry)};
    cursor = 0;
    for (const struct digest *digest; (digest = table_next(&cache->failures, &cursor));)
        if (!table_get(&cache->entries, digest, sizeof *digest))
            all[(*count)++] =
                (struct host_listing){*digest, {.state = HOST_ABSENT, .failed = true}};
    pthread_mutex_unlock(&cache->lock);
    return all;
}

struct host_usage host_cache_usage(struct host_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
    uint32_t used_pages = cache->page_count - cache->free_pages.count;
    struct host_usage usage = {
        .size_bytes = bytes_of(cache, cache->page_count),
        .used_bytes = bytes_of(cache, used_pages),
        .held_bytes = bytes_of(cache, used_pages - cache->idle_pages),
        .resident = cache->resident,
        .loading = cache->entries.count - cache->resident,
        .failed = cache->failures.count,
        .hits = cache->hits,
        .loads = cache->loads,
        .evictions = cache->evictions,
    };
    pthread_mutex_unlock(&cache->lock);
    return usage;
}

uint64_t host_cache_no_role_bytes(struct host_cache *cache)
{
    uint64_t size_bytes = 0;
    struct entry *entry;
    pthread_mutex_lock(&cache->lock);
    TAILQ_FOREACH (entry, &cache->idle, link)
        size_bytes += content_role(entry->content) == ROLE_NONE ? entry->content->size_bytes : 0;
    pthread_mutex_unlock(&cache->lock);
    return size_bytes;
}

/* ---- Starting and stopping */

bool host_cache_new(uint64_t size_bytes, uint32_t page_bytes, struct history *history,
                    struct host_cache **out, struct error *err)
{
    uint32_t page_count = MIN(size_bytes / page_bytes, INT32_MAX);
    if (!page_count)
        return fail(err, ERR_INVALID, "--host-cache is %s, less than one page of %s",
                    size_text(size_bytes).text, size_text(page_bytes).text);
    size_bytes = (uint64_t)page_count * page_bytes;

    int fd = memfd_create("lorad-host-cache", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    char *memory = MAP_FAILED;
    if (fd >= 0 && ftruncate(fd, (off_t)size_bytes) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK) == 0)
        memory = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (memory == MAP_FAILED) {
        error_set_errno(err, "create a host cache of %s (--host-cache)",
                        size_text(size_bytes).text);
        if (fd >= 0)
            close(fd);
        return false;
    }
    madvise(memory, size_bytes, MADV_DONTDUMP); /* A core dump would touch every page. */

    struct host_cache *cache = xmalloc(sizeof *cache);
    *cache = (struct host_cache){
        .fd = fd,
        .memory = memory,
        .page_bytes = page_bytes,
        .page_count = page_count,
        .history = history,
        .loaders = jobs_start("host-load", LOADING_THREADS),
        .toucher = toucher_new(memory),
        .free_pages = free_pages_new(page_count),
    };
    pthread_mutex_init(&cache->lock, NULL);
    TAILQ_INIT(&cache->queue);
    TAILQ_INIT(&cache->idle);
    *out = cache;
    return true;
}

static void refuse_queue(struct host_cache *cache)
{
    struct error err;
    fail_closing(&err);
    for (struct entry *entry; (entry = TAILQ_FIRST(&cache->queue));) {
        struct content *content = content_hold(entry->content);
        struct waiter *waiters = entry->waiters;
        TAILQ_REMOVE(&cache->queue, entry, link);
        forget(cache, entry);
        call_back(waiters, content, NULL, &err);
        content_release(content);
    }
}

void host_cache_free(struct host_cache *cache)
{
    if (!cache)
        return;
    pthread_mutex_lock(&cache->lock);
    cache->closing = true;
    pthread_mutex_unlock(&cache->lock);
    jobs_stop(cache->loaders);
    toucher_free(cache->toucher);
    refuse_queue(cache);

    size_t cursor = 0;
    for (struct entry *entry; (entry = table_next(&cache->entries, &cursor));) {
        content_release(entry->content);
        free(entry->pages);
        free(entry->drop_reason);
        free(entry);
    }
    cursor = 0;
    for (void *digest; (digest = table_next(&cache->failures, &cursor));)
        free(digest);
    table_free(&cache->entries);
    table_free(&cache->failures);
    free_pages_end(&cache->free_pages);
    munmap(cache->memory, bytes_of(cache, cache->page_count));
    close(cache->fd);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}
