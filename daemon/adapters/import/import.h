/* import.h - an adapter's way into the catalog: fetch, copy, check, pack, publish.
 *
 * What is checked is the store's own copy, so the source may change or vanish at any time. Nothing
 * is visible until one commit at the end: a crash leaves the old state or the new.
 * Imports block, and any number of threads may run them at once.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "adapters/catalog/catalog.h"
#include "base/error.h"
#include "base/json/json.h"
#include "hub/hub.h"

enum import_origin {
    IMPORT_PATH_OR_HUB, /* an existing path wins, and what can only be a path is never a hub id */
    IMPORT_PATH,
    IMPORT_HUB,    /* or S3; the only one for a caller who is not an administrator */
    IMPORT_STAGED, /* `staged_folder`, with `source` only for the record */
};

/* What becomes of content that the name has, or had until that version was removed. */
enum import_intent {
    IMPORT_ADD,    /* nothing changes, unless its sampling defaults differ */
    IMPORT_REPEAT, /* the same, and a version from before defaults were read counts as equal */
    IMPORT_FORCE,  /* content that was removed becomes a new version */
    IMPORT_MODULE, /* for --lora-modules: it goes live if the option gave something else last time
                    */
};

enum import_stage {
    IMPORT_DOWNLOAD, /* or the copy from a local folder */
    IMPORT_CHECK,
    IMPORT_PACK,
};

/* "download", "check", "pack". */
const char *import_stage_name(enum import_stage stage);

struct import_request {
    const char *name; /* not needed for a dry run */
    const char
        *source; /* a folder, its weights file, ORG/NAME[/SUBFOLDER][@REVISION] or s3://... */

    /* The rest is optional. */
    enum import_origin origin;
    const char *staged_folder; /* from store_staging_folder; still the caller's to remove */
    bool dry_run;              /* check and measure, and change nothing */
    bool no_promote;
    enum import_intent intent;
    bool on_demand; /* a client's request set it off, so it may leave nothing outside the store */
    bool needs_latest;                    /* as in hub_request */
    uint32_t number;                      /* this version number rather than the next */
    const uint32_t *expected_live;        /* as in catalog.h; 0 for "no live version" */
    const struct digest *expected_digest; /* refuse any other content */
    struct digest files_digest;           /* of the files that had that digest on another base */
    const char *const *ignored_keys;      /* config keys to overlook, ending with NULL */
    const json_t *head_options;           /* a classifier's, as in formats/head/folder.h */
    const char *token; /* the caller's own hub token; makes the version restricted */
    bool restricted;   /* the same without a token; the source must be on the hub */
    const struct sampling_defaults *defaults; /* in place of those in its files */
    uint64_t max_bytes;                       /* refuse a version that would take more of a pool */

    /* On the importing thread. `total_bytes` is 0 when unknown. */
    void (*progress)(void *context, enum import_stage stage, uint64_t done_bytes,
                     uint64_t total_bytes);

    /* As in hub_request: why and how long a download waits, and NULL once it goes on. */
    void (*waiting)(void *context, const char *notice);

    /* These two get `progress_context` too, and no lock is held. The first comes before the catalog
     * is looked at. The second comes before a new version goes live, which can by then be loaded.
     */
    bool (*before_publish)(void *context, struct error *err);
    bool (*before_live)(void *context, struct content *content, struct error *err);
    void *progress_context;
    const atomic_bool *cancel; /* once set, the import soon ends with ERR_CANCELLED */
};

struct import_result {
    struct digest digest;
    uint32_t number; /* 0 after a dry run, unless the name has or had this content */
    bool added;      /* false when it has or had */
    bool removed;    /* it had: that version is gone, and stays so */
    bool repaired;   /* it has, and a stored file of it was damaged */
    bool live;
    uint32_t ended_canary; /* by going live; or 0 */
    struct sampling_defaults defaults;
    enum task task;
    uint32_t rank;
    uint64_t size_bytes;           /* in a pool */
    uint64_t file_bytes;           /* in the store */
    char commit[HUB_COMMIT_BYTES]; /* empty unless from the hub */
    json_t *details;  /* {"alpha", "targets", "declared_base", "ignored_keys", "head"} */
    json_t *warnings; /* an array of sentences */
};

/* On success the caller ends with import_result_free. */
bool import_adapter(struct catalog *catalog, const struct import_request *request,
                    struct import_result *out, struct error *err);
void import_result_free(struct import_result *result);

/* Whether its files come from the hub or S3. */
bool import_is_remote(const struct import_request *request);

/* Whether a file at this path below an adapter's folder can affect inference. Such a path never
 * leaves the folder, so an upload may use it as it is. */
bool import_wants_file(const char *path);
