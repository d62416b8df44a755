/* control.h - the operator's policy: what keeps the catalog, the host cache and the engines in
 * step.
 *
 *   canaries/  how a canary compares with the live version, and the guard
 *   imports/   import jobs, and the uploads and merges that feed them
 *   names/     promote, roll back, remove and disable, with the roll-out that each needs
 *   tiers/     where versions are: preload, evict, pins and the adapter memory fraction
 *   reports/   recent traffic, trends, the worst problem and `why`
 *
 * The admin routes read a command's arguments and spell its reply. This layer decides, and knows
 * nothing of HTTP. A request for text needs only requests.h.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "adapters/catalog/catalog.h"
#include "base/error.h"
#include "control/tiers/placement.h"

#define DEFAULT_TIMEOUT_US 60000000

struct control;

/* All of it is borrowed. */
struct control_config {
    struct catalog *catalog;
    struct store *store;
    struct blends *blends;
    struct tiers tiers;
    char *const *lora_modules;   /* each NAME=SOURCE; ends with NULL, or is NULL */
    const char *default_adapter; /* or NULL */
    int64_t started_ms;
};

struct control *control_new(struct control_config config);

/* Call it once the engines are ready. It records the fraction if the option was given, and
 * otherwise restores it. It blocks until the pinned adapters are on the device, and then warms the
 * recently used ones in the background. */
bool control_restore(struct control *control, bool fraction_given, struct error *err);

/* Cancels imports, ends all waits, and blocks until nothing here calls an engine. NULL is allowed.
 */
void control_stop(struct control *control);

/* ERR_UNAVAILABLE once control_stop has begun. */
bool control_check_running(const struct control *control, struct error *err);

/* Call it after the engines' last events and the host cache's end, and before the catalog's. */
void control_free(struct control *control);

/* A lane is a pool of threads. Any command may block, so it runs on one. There are several so that
 * commands which wait never delay a question, or the command that would end their wait. */
enum lane {
    LANE_QUICK, /* never waits for the engine or the network */
    LANE_SLOW,
    LANE_LOAD,        /* commands that wait for their own import */
    LANE_AUTO_IMPORT, /* requests that wait for the hub */
    LANE_IMPORT,      /* imports of files that are on this machine */
    LANE_DOWNLOAD,    /* the operator's imports from the hub or S3 */
    LANE_DEMAND,      /* imports that requests asked for */
    LANE_SCORE,       /* evaluations, which wait for as long as live traffic makes them */
    LANE_TRENDS,
    LANE_HOUSEKEEPING,
    LANE_COUNT,
};

struct jobs *control_lane(const struct control *control, enum lane lane);
struct traffic *control_traffic(const struct control *control);
struct watch *control_watch(const struct control *control);
