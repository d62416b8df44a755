/* import_job.h - one import, from its order to its result. imports.c keeps the list of them. */
#pragma once

#include "control/imports/imports.h"
#include "control/names/rollout.h"
#include "db/key_table.h"

struct import_job {
    struct control *control;
    struct digest demand;     /* of all that a request asked for; zeros for an operator's import */
    char owner[TENANT_BYTES]; /* of that request; empty for an operator's import */
    atomic_bool cancel;
    atomic_bool has_begun;

    /* The order. `request` points into the other members, and to the status's name and source. */
    struct import_request request;
    char *token;
    struct upload *upload;
    uint32_t expected_live;
    struct digest expected_digest;
    struct sampling_defaults defaults;
    char **ignored_keys;
    json_t *head_options;
    json_t *keep;

    /* The importing thread's own. */
    struct rollout rollout;
    bool has_claim;
    struct adapter_list before; /* the name's versions when it was claimed */

    /* Under the control's lock. */
    struct import_status status;
    unsigned watchers;
};

struct import_job *import_job_new(struct control *control, const struct import_order *order,
                                  struct error *err);
void import_job_free(struct import_job *job);

/* Blocks. It takes a void pointer so that it can be a job of base/os/jobs.h. */
void import_job_run(void *job);
