/* watch.h - the evidence on each running canary, and the guard that acts on it. Any thread may call
 * in.
 */
#pragma once

#include "control/canaries/evidence.h"
#include "control/control.h"

/* Takes up the evidence that the catalog has kept. */
struct watch *watch_open(struct catalog *catalog);

/* Saves the evidence first. */
void watch_close(struct watch *watch);

/* It never waits for the disk. */
void watch_note(struct watch *watch, const struct draw *draw,
                const struct observation *observation);

/* {"since_ms", "live", "canary"}, with each side as in arm_json; or null without a canary. */
json_t *watch_comparison(struct watch *watch, const char *name);

/* Ends the guarded canaries that are clearly worse, and every few seconds saves the evidence. It
 * blocks, and is for one thread. */
void watch_patrol(struct control *control);
