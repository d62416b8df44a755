/* startup.h - from the options to a service that is ready for requests, and back down. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "api/service.h"
#include "app/options/options.h"
#include "base/error.h"
#include "engine/mailbox.h"
#include "hub/hub.h"

struct startup {
    const struct options *options;
    struct mailbox *mailbox;
    atomic_bool cancel; /* set it from any thread, and start-up soon ends with ERR_CANCELLED */

    struct service service; /* for the routes; whole once startup_run has succeeded */

    /* The daemon's parts, which start-up owns. */
    int64_t started_ms;
    struct device_list devices; /* all that --device offers */
    struct layout layout;
    uint32_t context; /* the most tokens in a prompt and its output */
    struct store *store;
    struct history *history;
    struct meter *meter;
    struct catalog *catalog;
    struct blends *blends;
    struct host_cache *host_cache;
    struct replicas *replicas;
    struct control *control;
    struct keys *keys;
    struct grants *grants;
    struct metrics *metrics;

    /* The base model, and what it points to. */
    struct base_model base;
    struct hub_snapshot snapshot;
    struct model_config model;
    struct tokenizer *tokenizer;
    struct chat *chat;
    struct checkpoint *checkpoint;
};

/* Blocks until the workers are ready, every adapter of --lora-modules is in the catalog, and the
 * pinned ones are on the devices. */
bool startup_run(struct startup *startup, struct error *err);

/* Ends the requests that are left, and tells their listeners. */
void startup_stop_engines(struct startup *startup);

/* Frees what is there, after a failure too. The engines must be stopped and every request gone. */
void startup_free(struct startup *startup);
