/* shares.h - tenants' shares of the seats: who is below its share, and who gives way to it.
 *
 * A tenant is below its share while another runs at least two sequences more. Moving a seat from
 * the second to the first ends with equal shares, of which a tenant that wants less leaves the rest
 * to the others. These functions only choose, and admission.c and next_step.c act.
 */
#pragma once

#include "engine/scheduler/scheduler.h"

/* How long a request of a tenant below its share waits for room before it preempts. */
#define SHARE_PATIENCE_US 200000

/* The one with the most sequences running. NULL when there is none. */
const struct tenant *shares_busiest(const struct scheduler *scheduler);

static inline bool tenant_is_behind(const struct tenant *tenant, const struct tenant *other)
{
    return !tenant->background && tenant_running(tenant) + 2 <= tenant_running(other);
}

/* The youngest sequence of the busiest tenant, if this tenant is behind that one. Else NULL. */
struct sequence *shares_victim(const struct scheduler *scheduler, const struct tenant *tenant);

/* The first of some versions that together have `pages`, and fall idle if other tenants' sequences
 * are preempted. Those tenants keep more running than this one has now. NULL if that can't be had.
 */
const struct resident *shares_victim_content(const struct scheduler *scheduler,
                                             const struct tenant *tenant, uint32_t pages);

/* Of the prompts that run for tenants behind the busiest, the one whose turn is first, or NULL. */
struct sequence *shares_first_prompt(const struct scheduler *scheduler,
                                     const struct tenant *busiest);
