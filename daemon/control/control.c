#include "control/control.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/os/jobs.h"
#include "control/canaries/watch.h"
#include "control/imports/imports.h"
#include "control/imports/uploads.h"
#include "control/reports/traffic.h"
#include "control/reports/trends.h"
#include "control/state.h"
#include "control/tiers/pins.h"

struct control *control_new(struct control_config config)
{
    static const struct {
        const char *name;
        unsigned threads;
    } lanes[] = {
        [LANE_QUICK] = {"admin", 3},
        [LANE_SLOW] = {"admin-slow", 16},
        [LANE_LOAD] = {"load-adapter", 16},
        [LANE_AUTO_IMPORT] = {"auto-import", 32},
        [LANE_IMPORT] = {"import", 4},
        [LANE_DOWNLOAD] = {"download", 8}, /* One owner gets half. */
        [LANE_DEMAND] = {"demand", 8},
        [LANE_SCORE] = {"score", 4},
        [LANE_TRENDS] = {"trends", 1},
        [LANE_HOUSEKEEPING] = {"housekeeping", 1},
    };
    struct control *control = xmalloc(sizeof *control);
    *control = (struct control){
        .catalog = config.catalog,
        .store = config.store,
        .blends = config.blends,
        .tiers = config.tiers,
        .lora_modules = config.lora_modules,
        .default_adapter = config.default_adapter,
        .started_ms = config.started_ms,
        .traffic = traffic_new(),
        .watch = watch_open(config.catalog),
        .trends = trends_new(),
    };
    pthread_mutex_init(&control->lock, NULL);
    pthread_cond_init(&control->changed, NULL);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        control->lanes[lane] = jobs_start(lanes[lane].name, lanes[lane].threads);
    return control;
}

struct jobs *control_lane(const struct control *control, enum lane lane)
{
    return control->lanes[lane];
}

struct traffic *control_traffic(const struct control *control)
{
    return control->traffic;
}

struct watch *control_watch(const struct control *control)
{
    return control->watch;
}

bool control_check_running(const struct control *control, struct error *err)
{
    return !control->stopping || fail(err, ERR_UNAVAILABLE, "lorad is shutting down");
}

void control_stop(struct control *control)
{
    if (!control)
        return;
    pthread_mutex_lock(&control->lock);
    control->stopping = true;
    imports_cancel_all(control);
    pthread_cond_broadcast(&control->changed);
    pthread_mutex_unlock(&control->lock);

    /* In this order, because the other lanes give work to those of imports. */
    for (int lane = 0; lane < LANE_COUNT; lane++)
        jobs_stop(control->lanes[lane]);
}

void control_free(struct control *control)
{
    if (!control)
        return;
    imports_free(control);
    uploads_free(control);
    pins_free(control);
    traffic_free(control->traffic);
    watch_close(control->watch);
    free(control->trends);
    table_free(&control->claims);
    pthread_cond_destroy(&control->changed);
    pthread_mutex_destroy(&control->lock);
    free(control);
}
