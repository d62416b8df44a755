/* importing.h - from a SOURCE as a user writes it to an import in the daemon. */
#pragma once

#include "tui/client/client.h"

/* `stage` is "upload", or the daemon's. `total_bytes` is 0 when unknown. */
struct import_watch {
    void (*progress)(void *context, const char *stage, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
};

/* Uploads the source if it is a path here, and starts the import. Takes the reference to the other
 * arguments of POST /admin/imports, and returns the job. The source is NULL for a merge, and
 * `watch.progress` may be. */
json_t *import_start(struct client *client, const char *source, json_t *arguments,
                     struct import_watch watch, struct error *err);

/* Starts it, waits with a progress bar on a terminal, and returns its result. */
json_t *import_run(struct client *client, const char *source, json_t *arguments, struct error *err);
