/* api.h - what all routes share: whether the daemon is ready, and threads for slow work. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "api/access/access.h"
#include "api/http/http.h"
#include "base/error.h"
#include "base/json/json.h"

#define WORK_CLASSES 3
#define QUICK_WORK_BYTES (16 * KIB) /* the largest work of the first class */
#define HUNG_UP_MESSAGE "the client hung up"

/* For the event loop's thread. */
struct api {
    struct event_base *events;
    struct http *http;
    struct access_rules access;
    struct replicas *replicas; /* NULL until start-up is done, and again once they are stopped */
    atomic_bool stopping;
    struct jobs *jobs[WORK_CLASSES]; /* by the size of the work, smallest first */
    struct jobs *adapter_jobs;       /* for merges, and adapters' own tokenizers and templates */
    uint64_t prefix_resets;          /* a part of every salt, so that each hides what is cached */
    size_t tasks;                    /* off the loop, or on their way back */
};

struct api *api_new(struct event_base *events, struct access_rules access,
                    int64_t client_timeout_us, http_handler *handler, void *context);

/* Hangs up on the clients that are left. All tasks must have ended. */
void api_free(struct api *api);

/* ERR_UNAVAILABLE, with the reason, while the daemon starts or stops or has no worker. */
bool api_check_ready(const struct api *api, struct error *err);

/* The threads for work that takes about as long as tokenizing `size_bytes`. */
struct jobs *api_jobs_for_size(const struct api *api, uint64_t size_bytes);

/* Runs `work` on one of the threads, and then `done` on the loop. See jobs_add_for for the owner.
 */
void api_run_for(struct api *api, struct jobs *jobs, const char *owner, void (*work)(void *context),
                 void (*done)(void *context), void *context);

/* The same for work that has no owner. */
void api_run_on(struct api *api, struct jobs *jobs, void (*work)(void *context),
                void (*done)(void *context), void *context);
void api_run_sized(struct api *api, uint64_t size_bytes, void (*work)(void *context),
                   void (*done)(void *context), void *context);

/* False, from any thread, once the client has gone or the daemon is stopping. */
bool api_check_wanted(const struct api *api, const struct exchange *exchange, struct error *err);

/* The request's body, which has to be a JSON object. Any thread may call it. */
json_t *api_parse_body(const struct exchange *exchange, struct error *err);

/* Takes out of the message what the exchange's caller may not read: see access/redaction.h. */
void api_redact_error(const struct api *api, const struct exchange *exchange, struct error *err);
