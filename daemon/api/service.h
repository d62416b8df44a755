/* service.h - a started daemon, in the parts that routes.c hands to each kind of route.
 *
 * Start-up fills it, and it never changes afterwards. Nothing else knows the whole.
 */
#pragma once

#include "api/admin/admin.h"
#include "api/generation/inference.h"
#include "api/metrics/metrics.h"

struct service {
    struct inference inference;
    struct admin admin;
    struct metric_sources metric_sources;
};
