/* state.h - what this folder's files share.
 *
 * Every answer runs on a thread of one of the lanes, so any of it may block. The lanes are apart so
 * that commands which wait never keep a question, or the command that would end the wait, waiting.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "adapters/catalog/catalog.h"
#include "adapters/host_cache/host_cache.h"
#include "api/admin/admin.h"
#include "base/table.h"
#include "engine/replicas/replicas.h"

enum lane {
    LANE_QUICK, /* never waits for the engine or the network */
    LANE_SLOW,
    LANE_LOAD,        /* calls of vLLM's route, which wait for their import */
    LANE_AUTO_IMPORT, /* requests that wait for the hub */
    LANE_IMPORT,      /* imports of files that are on this machine */
    LANE_DOWNLOAD,    /* the operator's imports from the hub or S3 */
    LANE_DEMAND,      /* those that requests asked for */
    LANE_TRENDS,
    LANE_HOUSEKEEPING,
    LANE_COUNT,
};

struct admin {
    const struct service *service;
    struct jobs *lanes[LANE_COUNT];
    atomic_bool stopping;
    struct traffic *traffic;

    pthread_mutex_t lock;        /* for what follows */
    pthread_cond_t changed;      /* any of it, or an outcome */
    struct table claims;         /* names that a command is changing */
    struct table pins;           /* by name, those in force */
    struct table pin_counts;     /* by digest, since names may share content */
    struct table uploads;        /* by id */
    struct import_job **imports; /* oldest first */
    size_t import_count, import_capacity;
    uint64_t last_import;
    struct trends *trends;
    json_t *unkept_pins; /* by name, why start-up could not restore them; never changed later */
};
