/* admin.h - the operator's routes, which docs/admin-api.md describes.
 *
 * They read arguments and spell replies. What a command does is decided in daemon/control.
 */
#pragma once

#include "api/api.h"
#include "api/generation/inference.h"
#include "control/control.h"
#include "history/meter.h"

/* What the routes ask and report on. All of it is borrowed. */
struct admin {
    struct control *control;
    const struct models *models;       /* the base, and what `verify` runs */
    const struct inference *inference; /* how `score` reads messages */
    struct catalog *catalog;
    struct store *store;
    struct tiers tiers;
    struct keys *keys;
    struct meter *meter;
};

/* Any path below /admin/. It is for the event loop and for a caller who has the right, and it ends
 * the exchange. */
void admin_dispatch(struct api *api, const struct admin *admin, struct exchange *exchange);
