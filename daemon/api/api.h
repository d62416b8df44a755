/* api.h - what every route handler is given, and its way to do slow work off the event loop. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "api/access/access.h"
#include "api/http/http.h"
#include "api/service.h"
#include "base/error.h"
#include "base/json/json.h"

#define WORK_CLASSES 3
#define QUICK_WORK_BYTES (16 * KIB) /* where the first ends */
#define HUNG_UP_MESSAGE "the client hung up"

/* For the event loop's thread. */
struct api {
    struct event_base *events;
    struct http *http;
    struct access_rules access;
    const char *root_path;   /* a prefix that routes may have; or NULL */
    struct service *service; /* NULL until start-up is done */
    atomic_bool stopping;
    struct jobs *jobs[WORK_CLASSES]; /* by the size of the work, smallest first */
    struct jobs *adapter_jobs;       /* for merges, and adapters' own tokenizers and templates */
    size_t tasks;                    /* off the loop, or on their way back */
};

struct api *api_new(struct event_base *events, struct access_rules access,
                    int64_t client_timeout_us);

/* Hangs up on the clients that are left. No task may be. */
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

/* Ends the exchange with an error, in one dialect's form. */
typedef void error_replier(struct exchange *exchange, const struct error *err);

/* Returns new JSON, or NULL with `err`. A GET's `body` is what api_answer was given. */
typedef json_t *json_answerer(const struct service *service, const struct caller *caller,
                              const json_t *body, struct error *err);

/* Parses the body, answers it and writes the reply, all off the loop, and ends the exchange. It
 * takes `body`, which stands in for a GET's and is NULL for a POST. */
void api_answer(struct api *api, struct exchange *exchange, json_t *body, json_answerer *answer,
                error_replier *refuse);
