/* queue.h - the order in which waiting requests get their chance.
 *
 * This is start-time fair queueing, with tokens for a clock. A request's turn comes after the work
 * that its own tenant has queued before it, and not after other tenants' backlogs. Priority moves
 * a turn by a fixed amount of work for each level, so a request is passed by only so much.
 */
#pragma once

#include <stdint.h>

#include "base/table.h"
#include "engine/scheduler/sequence.h"

/* Exists while it has a live request. */
struct tenant {
    TAILQ_ENTRY(tenant) link;
    char *name;
    bool background; /* as its requests are */
    uint32_t requests;
    uint32_t waiting;
    struct sequence_list line; /* those, by turn */
    uint32_t seats;     /* how many may run here: all of them, or its part of its key's limit */
    uint64_t seat_kept; /* the walk of the queue that keeps one of those for a starved request */
    int64_t next_turn;
};

static inline uint32_t tenant_running(const struct tenant *tenant)
{
    return tenant->requests - tenant->waiting;
}

struct queue {
    struct sequence_list waiting; /* by turn */
    uint32_t count;
    struct table tenants;
    TAILQ_HEAD(, tenant) tenant_list; /* the same, oldest first */
    int64_t clock;
};

void queue_init(struct queue *queue);
void queue_destroy(struct queue *queue);

/* At the start and the end of a request's life. It keeps its turn throughout. */
void queue_enrol(struct queue *queue, struct sequence *sequence);
void queue_withdraw(struct queue *queue, struct sequence *sequence);

void queue_insert(struct queue *queue, struct sequence *sequence);
void queue_remove(struct queue *queue, struct sequence *sequence);

/* Moves the clock for a request that begins to run. */
void queue_charge(struct queue *queue, const struct sequence *sequence);

/* NULL for one without a live request. */
struct tenant *queue_tenant(const struct queue *queue, const char *name);

/* Whom a full queue gives up for a request of this tenant: the last in the longest line, if that is
 * longer than its own. Else NULL. */
struct sequence *queue_displaced_by(const struct queue *queue, const char *tenant_name);
