/* loader.h - carries out the scheduler's loads: from the host cache, through the worker, into the
 * pages that residency set aside. Loads outlive a worker, and start over with the next. Each shard
 * copies its own slice, and a load ends only when all have.
 *
 * Only the engine's thread calls in, with the engine's lock held.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#include "engine/engine.h"
#include "engine/latency.h"
#include "engine/scheduler/scheduler.h"
#include "engine/workers/group.h"

TAILQ_HEAD(load_list, load);

struct loader {
    const struct engine_config *config;
    struct scheduler *scheduler;
    struct worker_group *workers;
    int wake_descriptor; /* the engine thread's eventfd */

    struct load_list fresh;   /* not yet asked of the host cache, which waits for a worker */
    struct load_list reading; /* asked */
    struct load_list copying; /* held in the host cache, in the order of their copies */
    uint32_t unanswered;      /* copy orders */
    uint32_t shards_done;     /* a bit for each that has answered the oldest of them */
    int64_t slowest_us;       /* of those answers */
    int64_t progress_us;      /* when the worker last answered one, or was given the first */
    uint64_t lock_bytes;      /* as the worker was last told */
    bool only_told;           /* the first unanswered order says that, and copies nothing */
    struct swap_latencies latencies;

    pthread_mutex_t answer_lock; /* for what the host cache's threads write into a load */
    pthread_cond_t answered;
};

void loader_init(struct loader *loader, const struct engine_config *config,
                 struct scheduler *scheduler, struct worker_group *workers, int wake_descriptor);

/* The worker must be gone. */
void loader_destroy(struct loader *loader);

void loader_add(struct loader *loader, struct resident *resident);

/* Starts new loads, and takes the host cache's answers. True if one of them failed. */
bool loader_read(struct loader *loader, int64_t now_us);

/* These two return false when the worker is lost. Receive when a copy socket is readable. */
bool loader_send(struct loader *loader, int64_t now_us, struct error *err);
bool loader_receive(struct loader *loader, uint32_t shard, int64_t now_us, struct error *err);

/* A shard that is ahead goes on copying, and its answers wait in its socket. */
static inline bool loader_listens_to(const struct loader *loader, uint32_t shard)
{
    return !(loader->shards_done >> shard & 1);
}

void loader_lose_worker(struct loader *loader, const struct error *why, int64_t now_us);
