/* requests.h - all that a request for text needs of this layer: an import on demand before it runs,
 * and a record once it has finished.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "adapters/catalog/catalog.h"
#include "base/error.h"
#include "engine/planning/devices.h"
#include "engine/status.h"

struct control;

/* ---- Before */

/* The threads on which requests may wait for an import or the hub. NULL once the daemon stops. */
struct jobs *control_hub_jobs(struct control *control);

struct import_demand {
    const char *name;
    const char *source;
    bool is_local;
    const char *token; /* the caller's own for the hub, or "" */
    const char *owner; /* shares the importing threads with others: see jobs_add_for */

    /* Once set, the wait ends. So does the import, if it has not begun and nobody else waits. */
    const atomic_bool *given_up;
};

/* Imports a name that a request asked for, or joins the import that is doing so. It blocks. */
bool control_import_on_demand(struct control *control, const struct import_demand *demand,
                              struct error *err);

/* ---- After. These are for the event loop. */

/* With several sequences, each time is the longest of theirs. */
struct request_times {
    int64_t first_token_us; /* from the request's arrival; 0 without one */
    int64_t queue_us;
    int64_t load_us;
    bool load_failed;
    int64_t prefill_us;
    int64_t decode_us;
    const char *replicas[MAX_DEVICES]; /* where they ended, each once */
    uint32_t replica_count;
};

struct token_usage {
    uint64_t prompt_tokens; /* each prompt once, however many samples it has */
    uint64_t cached_tokens; /* of those; known when the request ends */
    uint64_t generated_tokens;
    uint64_t reasoning_tokens; /* of those */
};

struct finished_request {
    char id[REQUEST_ID_BYTES];
    char adapter[STATUS_NAME_BYTES]; /* empty for the base */
    char error[256];                 /* or empty */
    int status;                      /* as its client was told; only shown here */
    bool overloaded;
    bool out_of_tokens; /* its key was, which says nothing about the daemon or the adapter */
    bool over_ceiling;
    int64_t ended_us;
    int64_t total_us;
    struct request_times times;
    struct token_usage usage;
};

/* Whether a request was refused because an adapter has no room under the ceiling. That is reported
 * as the client's mistake, but only the operator can put it right. `err` is NULL for a success. */
bool control_was_over_ceiling(const struct control *control, const struct selection *selection,
                              const struct error *err);

/* Keeps a copy for `why`, and counts it in the rates of the selected names. */
void control_note_request(struct control *control, const struct finished_request *request,
                          const struct selection *selection);

/* How a request ended that a canary could have had. With `failed`, the members from `cut_off` on
 * are unused. */
struct observation {
    int64_t time_ms;
    uint64_t tenant; /* a hash of its key's name, or 0 */
    bool failed;
    bool unloadable; /* it failed because the version can't be loaded, which no client can cause */
    bool cut_off;
    double output_tokens; /* of each choice, on average */
    uint32_t asked_limit; /* the client's own limit on those, or 0 */
    int64_t first_token_us, total_us;

    /* The total without the queue, the load and the prefill. Those depend on what is cached, and a
     * canary's caches are the colder ones however good it is. */
    int64_t generating_us;
};

/* Counts it in the comparison of a canary with the live version. */
void control_note_draw(struct control *control, const struct draw *draw,
                       const struct observation *observation);
