/* state.h - the inside of struct control, for this layer's own files. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "adapters/catalog/catalog.h"
#include "adapters/host_cache/host_cache.h"
#include "base/table.h"
#include "control/control.h"
#include "engine/replicas/replicas.h"

struct control {
    /* As in struct control_config. */
    struct catalog *catalog;
    struct store *store;
    struct blends *blends;
    struct tiers tiers;
    char *const *lora_modules;
    const char *default_adapter;
    int64_t started_ms;

    struct jobs *lanes[LANE_COUNT];
    atomic_bool stopping;
    struct traffic *traffic;
    struct watch *watch;

    pthread_mutex_t lock;        /* for what follows */
    pthread_cond_t changed;      /* signals a change to any of it, or to an outcome */
    struct table claims;         /* names that a command is changing */
    struct table pins;           /* by name, those in force */
    struct table pin_counts;     /* by digest, since names may share content */
    struct table uploads;        /* by id */
    struct import_job **imports; /* oldest first */
    size_t import_count, import_capacity;
    uint64_t last_import;
    struct trends *trends;
    json_t *unkept_pins; /* by name, why start-up could not restore a pin; fixed afterwards */
};
