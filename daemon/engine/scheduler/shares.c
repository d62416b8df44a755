/* The sequence that has run longest is never a victim, so some request always gets to its end. */
#include "engine/scheduler/shares.h"

const struct tenant *shares_busiest(const struct scheduler *scheduler)
{
    const struct tenant *tenant, *busiest = NULL;
    TAILQ_FOREACH (tenant, &scheduler->queue.tenant_list, link)
        if (!busiest || tenant_running(tenant) > tenant_running(busiest))
            busiest = tenant;
    return busiest;
}

struct sequence *shares_victim(const struct scheduler *scheduler, const struct tenant *tenant)
{
    const struct tenant *busiest = shares_busiest(scheduler);
    if (!tenant_is_behind(tenant, busiest))
        return NULL;
    struct sequence *sequence = TAILQ_LAST(&scheduler->running, sequence_list);
    while (sequence->tenant != busiest)
        sequence = TAILQ_PREV(sequence, sequence_list, link);
    return sequence;
}

/* The one tenant whose sequences keep the version on the device, or NULL if it can't be freed. */
static const struct tenant *sole_holder(const struct scheduler *scheduler,
                                        const struct resident *resident)
{
    if (!resident->leases || resident->pinned ||
        resident->claimed_round == scheduler->residency.round ||
        mix_names(TAILQ_FIRST(&scheduler->running)->mix, resident))
        return NULL;
    const struct tenant *holder = NULL;
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (!mix_names(sequence->mix, resident))
            continue;
        if (holder && holder != sequence->tenant)
            return NULL;
        holder = sequence->tenant;
    }
    return holder;
}

const struct resident *shares_victim_content(const struct scheduler *scheduler,
                                             const struct tenant *tenant, uint32_t pages)
{
    const struct resident *resident, *first = NULL;
    uint32_t freed_pages = 0, preempted = 0;
    TAILQ_FOREACH (resident, &scheduler->residency.placed, link) {
        const struct tenant *holder = sole_holder(scheduler, resident);
        if (!holder ||
            tenant_running(tenant) + preempted + resident->leases >= tenant_running(holder))
            continue;
        first = first ? first : resident;
        preempted += resident->leases;
        freed_pages += resident->facts.pages;
        if (freed_pages >= pages)
            return first;
    }
    return NULL;
}

struct sequence *shares_first_prompt(const struct scheduler *scheduler,
                                     const struct tenant *busiest)
{
    struct sequence *sequence, *first = NULL;
    if (scheduler->queue.tenants.count < 2)
        return NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link)
        if (!sequence_is_decoding(sequence) && tenant_is_behind(sequence->tenant, busiest) &&
            (!first || sequence->turn < first->turn))
            first = sequence;
    return first;
}
