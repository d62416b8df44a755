/* scheduler.h - decides what one device runs next. docs/scheduling.md gives the policies.
 *
 * It is a function of its state and of the times it is told: it reads no clock, takes no lock and
 * acts on the world only through its hooks, so a simulation can drive it.
 *
 *   scheduler.c   a request's life, from its arrival through its tokens to its end
 *   admission.c   who gets adapter and KV pages
 *   shares.c      which tenant gives way to which
 *   next_step.c    who gets rows in the next step
 *   orders.c      the operator's commands
 *
 * A step is in flight from a scheduler_next_step that returns true until scheduler_finish or
 * scheduler_lose_worker. Everything else may be called at any time, and leaves its pages alone.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/scheduler/batch.h"
#include "engine/scheduler/memory/pool.h"
#include "engine/scheduler/memory/prefix_cache.h"
#include "engine/scheduler/memory/residency.h"
#include "engine/scheduler/queue.h"
#include "engine/scheduler/sequence.h"
#include "engine/status.h"

#define NEVER INT64_MAX

/* A request that was in the step when this many workers died runs alone, so that the next death
 * is its own doing. It is cleared by a token from its prefill and one from a decode. */
#define SUSPECT_STRIKES 2
#define TOKENS_TO_CLEAR 2

struct order;

/* No hook may call back into the scheduler. All get the context of the residency's. */
struct scheduler_hooks {
    struct residency_hooks residency;
    void (*report)(void *context, const struct sequence *sequence,
                   const struct request_event *event);
    void (*order_done)(void *context, const struct order *order, const struct error *err);
};

struct scheduler_config {
    struct step_limits limits;
    struct page_layout page;
    struct cache_shape cache;
    double adapter_fraction;
    uint32_t max_waiting;
    int64_t max_queue_us; /* 0 for no limit */
    uint32_t draft_rows;  /* drafts fill a step up to this many rows */
    uint32_t prompt_rows; /* the most that prompts get beside decodes; 0 for all that are left */
    uint32_t row_context; /* attention over this many tokens doubles a row's cost; 0 for never */
};

struct scheduler {
    struct scheduler_config config;
    struct scheduler_hooks hooks;
    bool online; /* there is a worker */
    struct pool pool;
    struct prefix_cache cache;
    struct residency residency;
    struct batch batch;

    struct queue queue;
    struct sequence_list running; /* in order of admission */
    uint32_t running_count;
    struct sequence_list unstarted; /* waiting or running, in order of arrival */
    struct table by_ticket;
    struct sequence **prefills; /* scratch */
    TAILQ_HEAD(, order) orders;

    /* What the last walk of the queue found. */
    uint64_t walks;
    uint32_t arrivals_since_walk;
    enum wait_cause rest_cause; /* for those it did not reach */
    struct sequence *starved;   /* for KV pages; nobody passes it */
    bool versions_closed;
    int64_t last_passing_turn; /* tenants' shares give later turns no room under the ceiling */

    struct engine_totals totals;
};

void scheduler_init(struct scheduler *scheduler, const struct scheduler_config *config,
                    struct scheduler_hooks hooks);

/* Ends every request and order with the error. No step may be running on the device. */
void scheduler_destroy(struct scheduler *scheduler, const struct error *why, int64_t now_us);

/* Once, when the pool's size is known. Until then it takes orders but no requests. */
void scheduler_open(struct scheduler *scheduler, uint32_t pool_pages, uint32_t context);

/* ---- Requests */

/* Takes the sequence, which has its ticket, and frees it on a refusal. */
bool scheduler_add(struct scheduler *scheduler, struct sequence *sequence,
                   const struct mix_term *terms, int64_t now_us, struct error *err);

/* Gives a waiting sequence to another device's scheduler, however long the queue is there. False,
 * with nothing changed, when it can never fit there. */
bool scheduler_move(struct scheduler *from, struct scheduler *to, struct sequence *sequence);

struct sequence *scheduler_find(const struct scheduler *scheduler, uint64_t ticket);

/* The message must be a constant. The sequence may be gone on return. */
void scheduler_cancel(struct scheduler *scheduler, struct sequence *sequence, const char *message,
                      int64_t now_us);
void scheduler_fail_waiting(struct scheduler *scheduler, const struct error *err, int64_t now_us);
enum wait_cause scheduler_wait_cause(const struct scheduler *scheduler,
                                     const struct sequence *sequence);

/* ---- The step */

/* Moves on all that needs no step: time limits, orders, loads and admission. */
void scheduler_advance(struct scheduler *scheduler, int64_t now_us);

/* When scheduler_advance is next due if nothing else happens, or NEVER. */
int64_t scheduler_deadline(const struct scheduler *scheduler);

/* Advances, and fills scheduler->batch. False when there is nothing to run. */
bool scheduler_next_step(struct scheduler *scheduler, int64_t now_us);

/* Does now, while the step runs, what would otherwise delay a later one. It may be left out. */
void scheduler_work_ahead(struct scheduler *scheduler);
void scheduler_finish(struct scheduler *scheduler, const struct step_result *results,
                      int64_t now_us);

/* ---- News from the device. After a loss, set `online` again when there is a new worker. */

void scheduler_load_failed(struct scheduler *scheduler, struct resident *resident,
                           const struct error *err, int64_t now_us);
void scheduler_lose_worker(struct scheduler *scheduler, int64_t now_us);

/* ---- For messages */

static inline uint64_t scheduler_bytes(const struct scheduler *scheduler, uint64_t pages)
{
    return pages * page_group_bytes(scheduler->config.page);
}
