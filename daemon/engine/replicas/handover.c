#include "engine/replicas/handover.h"

#include <sys/eventfd.h>

#include "base/os/clock.h"
#include "base/size.h"
#include "engine/supervisor.h"

/* How long a new worker is spared requests after fatal steps, unless it finishes one. */
#define DOUBT_US 60000000

const char *engine_name(const struct engine *engine)
{
    return engine->config.device_name;
}

static enum standing standing_of(const struct engine *engine)
{
    const struct scheduler *scheduler = &engine->scheduler;
    if (engine->state != ENGINE_READY)
        return engine->state == ENGINE_RESTARTING ? STANDING_RESTARTING : STANDING_OUT;
    if (scheduler->starved || scheduler->by_ticket.count >= scheduler->config.limits.sequences)
        return scheduler->queue.count < scheduler->config.max_waiting ? STANDING_CROWDED
                                                                      : STANDING_QUEUE_FULL;
    bool doubted = engine->fatal_steps >= SUSPECT_STRIKES &&
                   clock_now_us() - engine->ready_since_us < DOUBT_US;
    return doubted ? STANDING_DOUBTED : STANDING_OPEN;
}

struct prospect engine_prospect(struct engine *engine, const struct digest *digests, uint32_t count)
{
    const struct scheduler *scheduler = &engine->scheduler;
    pthread_mutex_lock(&engine->lock);
    uint32_t ceiling = scheduler->residency.ceiling_pages;
    struct prospect prospect = {
        .standing = standing_of(engine),
        .requests = (uint32_t)scheduler->by_ticket.count,
        .room_pages = ceiling - MIN(scheduler->pool.counts[PAGE_ADAPTER], ceiling),
    };
    for (uint32_t i = 0; i < count; i++) {
        const struct resident *resident = residency_find(&scheduler->residency, &digests[i]);
        prospect.must_load |= !resident || resident->draining;
    }
    pthread_mutex_unlock(&engine->lock);
    return prospect;
}

uint32_t engine_tenant_seats(struct engine *engine, const char *tenant_name)
{
    pthread_mutex_lock(&engine->lock);
    const struct tenant *tenant = queue_tenant(&engine->scheduler.queue, tenant_name);
    uint32_t seats = tenant ? tenant->seats : 0;
    pthread_mutex_unlock(&engine->lock);
    return seats;
}

bool engine_is_down(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    bool down = engine->state == ENGINE_RESTARTING || engine->state == ENGINE_FAILED;
    pthread_mutex_unlock(&engine->lock);
    return down;
}

/* A request that may have killed one worker is not let loose on the others. After two, the device
 * may be at fault, so its last chance is on another. */
static bool is_better_off(const struct engine *from, const struct engine *to,
                          const struct sequence *sequence)
{
    if (from->state == ENGINE_FAILED)
        return to->state == ENGINE_READY || to->state == ENGINE_RESTARTING;
    return from->state == ENGINE_RESTARTING && to->state == ENGINE_READY &&
           (!sequence->strikes || sequence->strikes >= SUSPECT_STRIKES);
}

bool engine_hand_over(struct engine *from, struct engine *to, uint64_t ticket)
{
    if (from == to)
        return false;
    bool from_first = (uintptr_t)from < (uintptr_t)to;
    pthread_mutex_lock(from_first ? &from->lock : &to->lock);
    pthread_mutex_lock(from_first ? &to->lock : &from->lock);
    struct sequence *sequence = scheduler_find(&from->scheduler, ticket);
    bool moved = sequence && is_better_off(from, to, sequence) &&
                 scheduler_move(&from->scheduler, &to->scheduler, sequence);
    pthread_mutex_unlock(&from->lock);
    pthread_mutex_unlock(&to->lock);
    if (moved)
        eventfd_write(to->wake_descriptor, 1);
    return moved;
}

void engine_end_stranded(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    if (engine->state == ENGINE_FAILED)
        scheduler_fail_waiting(&engine->scheduler, &engine->reason, clock_now_us());
    pthread_mutex_unlock(&engine->lock);
}
