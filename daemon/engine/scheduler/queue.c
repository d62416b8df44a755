#include "engine/scheduler/queue.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

#define PRIORITY_LEVEL_TOKENS ((int64_t)1 << 20)

/* Clients often ask for far more than they go on to use. */
#define MOST_CHARGED_OUTPUT_TOKENS 512

static int64_t cost(const struct sequence *sequence)
{
    return (int64_t)sequence->request.prompt_count +
           MIN(sequence->request.max_tokens, MOST_CHARGED_OUTPUT_TOKENS);
}

void queue_init(struct queue *queue)
{
    *queue = (struct queue){0};
    TAILQ_INIT(&queue->waiting);
}

void queue_destroy(struct queue *queue)
{
    table_free(&queue->tenants);
}

void queue_enrol(struct queue *queue, struct sequence *sequence)
{
    const char *name = sequence->request.tenant;
    struct tenant *tenant = table_get(&queue->tenants, name, strlen(name));
    if (!tenant) {
        tenant = xcalloc(1, sizeof *tenant);
        tenant->name = xstrdup(name);
        table_put(&queue->tenants, tenant->name, strlen(name), tenant);
    }
    tenant->requests++;
    sequence->tenant = tenant;
    sequence->fair_turn = MAX(queue->clock, tenant->next_turn);
    tenant->next_turn = sequence->fair_turn + cost(sequence);

    /* A named tenant may hold its own work back, but not jump its share. */
    int64_t priority = *name ? MAX(sequence->request.priority, 0) : sequence->request.priority;
    sequence->turn = sequence->fair_turn + priority * PRIORITY_LEVEL_TOKENS;
}

void queue_withdraw(struct queue *queue, struct sequence *sequence)
{
    struct tenant *tenant = sequence->tenant;
    if (--tenant->requests > 0)
        return;
    table_remove(&queue->tenants, tenant->name, strlen(tenant->name));
    free(tenant->name);
    free(tenant);
}

void queue_insert(struct queue *queue, struct sequence *sequence)
{
    struct sequence *before = TAILQ_LAST(&queue->waiting, sequence_list);
    if (before && TAILQ_FIRST(&queue->waiting)->turn > sequence->turn)
        before = NULL;
    while (before && before->turn > sequence->turn)
        before = TAILQ_PREV(before, sequence_list, link);
    if (before)
        TAILQ_INSERT_AFTER(&queue->waiting, before, sequence, link);
    else
        TAILQ_INSERT_HEAD(&queue->waiting, sequence, link);
    queue->count++;
    sequence->tenant->waiting++;
}

void queue_remove(struct queue *queue, struct sequence *sequence)
{
    TAILQ_REMOVE(&queue->waiting, sequence, link);
    queue->count--;
    sequence->tenant->waiting--;
}

void queue_charge(struct queue *queue, const struct sequence *sequence)
{
    /* The first term keeps the clock moving when every request comes from a new tenant. */
    int64_t share = (int64_t)divide_up(cost(sequence), queue->tenants.count);
    queue->clock = MAX(queue->clock + share, sequence->fair_turn);
}

struct sequence *queue_displaced_by(const struct queue *queue, const char *tenant_name)
{
    const struct tenant *tenant = table_get(&queue->tenants, tenant_name, strlen(tenant_name));
    uint32_t waiting = tenant ? tenant->waiting : 0;
    struct sequence *last = TAILQ_LAST(&queue->waiting, sequence_list);
    return last && !last->started && last->tenant->waiting > waiting + 1 ? last : NULL;
}
