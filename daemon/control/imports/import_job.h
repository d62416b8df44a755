/* import_job.h - one import, from the arguments that ask for it to its result. */
#pragma once

#include "adapters/import/import.h"
#include "api/admin/answers.h"
#include "control/names/rollout.h"

struct import_job {
    struct admin *admin;
    char id[32];
    struct digest demand;     /* of all that a request asked for; zeros for an operator's import */
    char owner[TENANT_BYTES]; /* of that request; empty for an operator's import */
    atomic_bool cancel;
    atomic_bool has_begun;

    /* What was asked for. The request points into the rest. */
    struct import_request request;
    json_t *arguments;
    char *source;
    char *token;
    struct upload *upload;
    uint32_t expected_live;
    struct digest expected_digest;
    struct sampling_defaults defaults;
    const char **ignored_keys;

    /* The importing thread's own. */
    struct rollout rollout;
    bool has_claim;
    struct adapter_list before; /* the name's versions when it was claimed */

    /* Under the admin's lock. */
    const char *stage;
    char *notice; /* why the download waits; or NULL */
    uint64_t done_bytes, total_bytes;
    int64_t started_ms;
    int64_t ended_us; /* 0 until then */
    unsigned watchers;
    json_t *result; /* NULL after a failure */
    struct error error;
};

/* From the arguments of POST /admin/imports. */
struct import_job *import_job_new(const struct call *call, struct error *err);
void import_job_free(struct import_job *job);

/* Blocks. It is a void pointer so that this can be a job of base/os/jobs.h. */
void import_job_run(void *job);

/* With the lock held. */
json_t *import_job_json(const struct import_job *job);
