#include "control/housekeeping.h"

#include "adapters/catalog/upkeep.h"
#include "adapters/merge/blend.h"
#include "base/os/clock.h"
#include "control/canaries/watch.h"
#include "control/imports/uploads.h"
#include "control/state.h"
#include "control/waiting.h"

#define ROUND_US 1000000
#define ROUNDS_PER_SWEEP 600

/* False once the daemon stops. */
static bool await_next_round(struct control *control)
{
    int64_t deadline_us = clock_now_us() + ROUND_US;
    pthread_mutex_lock(&control->lock);
    while (wait_for_change(control, deadline_us))
        continue;
    pthread_mutex_unlock(&control->lock);
    return !control->stopping;
}

void housekeeping_run(void *context)
{
    struct control *control = context;
    uint64_t round = 0;
    do {
        if (round++ % ROUNDS_PER_SWEEP == 0)
            upkeep_sweep(control->catalog);
        watch_patrol(control);
        upkeep_collect(control->catalog);
        uploads_expire(control);
        store_measure_if_due(control->store);
        blends_trim(control->blends);
        store_keep_reserve(control->store);
    } while (await_next_round(control));
}
