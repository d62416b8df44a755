/* admin.c - the life of the operator's side. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/os/jobs.h"
#include "control/imports/imports.h"
#include "control/imports/uploads.h"
#include "control/reports/traffic.h"
#include "control/reports/trends.h"
#include "control/tiers/pins.h"

struct admin *admin_new(const struct service *service)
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
        [LANE_TRENDS] = {"trends", 1},
        [LANE_HOUSEKEEPING] = {"housekeeping", 1},
    };
    struct admin *admin = xcalloc(1, sizeof *admin);
    admin->service = service;
    admin->traffic = traffic_new();
    admin->trends = trends_new();
    pthread_mutex_init(&admin->lock, NULL);
    pthread_cond_init(&admin->changed, NULL);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        admin->lanes[lane] = jobs_start(lanes[lane].name, lanes[lane].threads);
    return admin;
}

struct jobs *admin_waiting_room(struct admin *admin)
{
    return admin->stopping ? NULL : admin->lanes[LANE_AUTO_IMPORT];
}

void admin_stop(struct admin *admin)
{
    if (!admin)
        return;
    pthread_mutex_lock(&admin->lock);
    admin->stopping = true;
    imports_cancel_all(admin);
    pthread_cond_broadcast(&admin->changed);
    pthread_mutex_unlock(&admin->lock);

    /* In this order, because the other lanes give work to those of imports. */
    for (int lane = 0; lane < LANE_COUNT; lane++)
        jobs_stop(admin->lanes[lane]);
}

void admin_free(struct admin *admin)
{
    if (!admin)
        return;
    imports_free(admin);
    uploads_free(admin);
    pins_free(admin);
    traffic_free(admin->traffic);
    free(admin->trends);
    table_free(&admin->claims);
    pthread_cond_destroy(&admin->changed);
    pthread_mutex_destroy(&admin->lock);
    free(admin);
}
