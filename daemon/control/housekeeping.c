#include "control/housekeeping.h"

#include "adapters/catalog/upkeep.h"
#include "adapters/merge/blend.h"
#include "base/os/clock.h"
#include "control/imports/uploads.h"
#include "control/waiting.h"

#define ROUND_US 1000000
#define ROUNDS_PER_SWEEP 600

/* False once the daemon stops. */
static bool await_next_round(struct admin *admin)
{
    int64_t deadline_us = clock_now_us() + ROUND_US;
    pthread_mutex_lock(&admin->lock);
    while (wait_for_change(admin, deadline_us))
        continue;
    pthread_mutex_unlock(&admin->lock);
    return !admin->stopping;
}

void housekeeping_run(void *context)
{
    struct admin *admin = context;
    const struct service *service = admin->service;
    uint64_t round = 0;
    do {
        if (round++ % ROUNDS_PER_SWEEP == 0)
            upkeep_sweep(service->catalog);
        upkeep_collect(service->catalog);
        uploads_expire(admin);
        store_measure_if_due(service->store);
        blends_trim(service->blends);
        store_keep_reserve(service->store);
    } while (await_next_round(admin));
}
