/* imports.h - imports as jobs, which belong to the daemon and outlive the client that asked. */
#pragma once

#include "adapters/import/import.h"
#include "control/control.h"

/* What to import. It is copied. import.h describes the members that struct import_request has too.
 */
struct import_order {
    const char *name;

    /* Exactly one of the three. */
    const char *source; /* with `origin` */
    const char *upload_id;
    const json_t *merge_terms; /* as in merge_source */
    enum import_origin origin;

    bool dry_run, no_promote, restricted;
    enum import_intent intent;
    uint32_t number;
    uint32_t expected_live; /* or ANY_VERSION */
    const struct digest *expected_digest;
    struct digest files_digest;
    const struct sampling_defaults *defaults;
    const json_t *ignored_keys; /* an array of strings, or NULL */
    const json_t *labels;       /* likewise */
    bool multi_label;
    const json_t *keep; /* as in rollout_keep */
};

struct import_status {
    char id[32];
    char *name; /* may be NULL in a dry run */
    char *source;
    bool dry_run;
    const char *stage;
    char *notice; /* why the download waits; or NULL */
    uint64_t done_bytes, total_bytes;
    int64_t started_ms;
    int64_t ended_us; /* 0 until then */

    bool succeeded;
    struct import_result result; /* after a success, as is the next */
    uint64_t ceiling_bytes;      /* the adapter ceiling at that time */
    struct error error;          /* after a failure */
};

/* It is called under a lock, so it must not wait, call this layer or keep a reference. */
typedef void import_reader(void *context, const struct import_status *status);

/* Queues the import, and shows the reader its first status. An upload is used up either way. */
bool import_start(struct control *control, const struct import_order *order, import_reader *read,
                  void *context, struct error *err);

/* Waits up to `wait_us` for the import to end, and then shows it. False for an unknown id. */
bool import_watch(struct control *control, const char *id, int64_t wait_us, import_reader *read,
                  void *context);

/* Shows all that are under way and the last `most_ended` of the others, newest first. */
void imports_list(struct control *control, uint32_t most_ended, import_reader *read, void *context);

/* False unless an import with this id is under way. */
bool import_cancel(struct control *control, const char *id);

bool name_is_in_catalog(struct control *control, const char *name);

/* Imports from a path, the hub or S3, and blocks until that version is live. Unless it `replaces`,
 * a name that has a live version is ERR_CONFLICT. *number is the version's; pass 0 in it for the
 * next one. */
bool import_and_promote(struct control *control, const char *name, const char *source,
                        bool replaces, uint32_t *number, struct error *err);

/* With the lock held. */
void imports_cancel_all(struct control *control);

void imports_free(struct control *control);
