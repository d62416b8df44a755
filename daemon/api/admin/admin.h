/* admin.h - the operator's side of the daemon: the /admin routes, and what they keep up between the
 * catalog, the host cache and the engine. docs/admin-api.md describes the routes.
 */
#pragma once

#include <stdbool.h>

#include "api/api.h"
#include "api/generation/log.h"

struct admin;

/* The service is borrowed. */
struct admin *admin_new(const struct service *service);

/* Once the engine is ready: records the fraction if the option was given, and otherwise restores
 * it. Blocks until the pinned adapters are on the device, and warms the recently used afterwards.
 */
bool admin_restore(struct admin *admin, bool fraction_given, struct error *err);

/* Cancels imports and waits, and blocks until nothing here calls the engine. NULL is allowed. */
void admin_stop(struct admin *admin);

/* After the engine's last events and the host cache's end, before the catalog's. */
void admin_free(struct admin *admin);

/* ---- For the event loop */

/* Answers any path below /admin/, for a caller who has the right. */
void admin_dispatch(struct api *api, struct exchange *exchange);

/* Whether a request was refused because an adapter has no room under the ceiling. Its client gets
 * a 400, and yet it is the operator's to put right. `err` is NULL for a success. */
bool admin_was_over_ceiling(const struct admin *admin, const struct selection *selection,
                            const struct error *err);

/* Keeps a finished request for `why` and the rates. `err` is NULL for a success. */
void admin_note_request(struct admin *admin, const struct exchange *exchange,
                        const struct generation *generation, const struct request_times *times,
                        const struct error *err);

/* vLLM's /v1/load_lora_adapter and /v1/unload_lora_adapter, for a caller who has the right. */
void handle_load_adapter(struct api *api, struct exchange *exchange);
void handle_unload_adapter(struct api *api, struct exchange *exchange);

/* Threads for requests that wait for an import or the hub. NULL once the daemon stops. */
struct jobs *admin_waiting_room(struct admin *admin);

/* ---- For those threads */

struct demand {
    const char *name;
    const char *source;
    bool is_local;
    const char *token; /* the caller's own for the hub, or "" */
    const char *owner; /* shares the importing threads with others: see jobs_add_for */
    const atomic_bool
        *given_up; /* ends the wait, and an import that nobody else wants and that has not begun */
};

/* Imports a name that a request asked for, or joins the import that is doing so. */
bool admin_import_on_demand(struct admin *admin, const struct demand *demand, struct error *err);
