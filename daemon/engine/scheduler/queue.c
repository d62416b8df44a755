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
    TAILQ_INIT(&queue->tenant_list);
}

void queue_destroy(struct queue *queue)
{
    table_free(&queue->tenants);
}

struct tenant *queue_tenant(const struct queue *queue, const char *name)
{
    return table_get(&queue->tenants, name, strlen(name));
}

void queue_enrol(struct queue *queue, struct sequence *sequence)
{
    const char *name = sequence->request.tenant;
    struct tenant *tenant = queue_tenant(queue, name);
    if (!tenant) {
        tenant = xcalloc(1, sizeof *tenant);
        tenant->name = xstrdup(name);
        tenant->background = sequence->request.background;
        table_put(&queue->tenants, tenant->name, strlen(name), tenant);
        TAILQ_INIT(&tenant->line);
        TAILQ_INSERT_TAIL(&queue->tenant_list, tenant, link);
    }
    tenant->requests++;
    uint32_t limit = sequence->request.seat_limit;
    tenant->seats += !limit || tenant->seats < limit;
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
    tenant->requests--;
    tenant->seats = MIN(tenant->seats, tenant->requests);
    if (tenant->requests > 0)
        return;
    TAILQ_REMOVE(&queue->tenant_list, tenant, link);
    table_remove(&queue->tenants, tenant->name, strlen(tenant->name));
    free(tenant->name);
    free(tenant);
}

static void join_line(struct sequence_list *line, struct sequence *sequence)
{
    struct sequence *before = TAILQ_LAST(line, sequence_list);
    if (before && TAILQ_FIRST(line)->turn > sequence->turn)
        before = NULL;
    while (before && before->turn > sequence->turn)
        before = TAILQ_PREV(before, sequence_list, tenant_link);
    if (before)
        TAILQ_INSERT_AFTER(line, before, sequence, tenant_link);
    else
        TAILQ_INSERT_HEAD(line, sequence, tenant_link);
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
    join_line(&sequence->tenant->line, sequence);
    queue->count++;
    sequence->tenant->waiting++;
}

void queue_remove(struct queue *queue, struct sequence *sequence)
{
    TAILQ_REMOVE(&queue->waiting, sequence, link);
    TAILQ_REMOVE(&sequence->tenant->line, sequence, tenant_link);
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
    const struct tenant *own = queue_tenant(queue, tenant_name), *tenant;
    uint32_t longest = (own ? own->waiting : 0) + 1;
    struct sequence *displaced = NULL;
    TAILQ_FOREACH (tenant, &queue->tenant_list, link) {
        struct sequence *last = TAILQ_LAST(&tenant->line, sequence_list);
        if (tenant->waiting > longest && !last->started) {
            longest = tenant->waiting;
            displaced = last;
        }
    }
    return displaced;
}
