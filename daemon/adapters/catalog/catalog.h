/* catalog.h - the catalog's names and versions, in memory.
 *
 * Any thread may call in. Reading never touches SQLite or waits for a commit, so the event loop may
 * resolve and list. A change blocks until it is durable, and only then becomes visible.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "adapters/catalog/canary.h"
#include "adapters/content.h"
#include "adapters/store/store.h"
#include "base/error.h"
#include "base/json/json.h"
#include "base/text/name.h"
#include "history/history.h"
#include "model/config/sampling_defaults.h"

#define MAX_MIX_TERMS 16

struct catalog;

struct catalog_limits {
    uint32_t keep_versions;      /* of each name; 0 for all */
    uint64_t store_bytes;        /* of blobs and packed copies; 0 for no bound */
    const char *default_adapter; /* NAME or NAME@VERSION, which is never removed or disabled */
};

/* Records the base as the one being served. The struct is copied; what it points to, the store and
 * the history (which may be NULL) must outlive the catalog. */
bool catalog_open(struct store *store, const struct base_model *base, struct catalog_limits limits,
                  struct history *history, struct catalog **out, struct error *err);

/* All content must have been released. NULL is allowed. */
void catalog_close(struct catalog *catalog);

/* Printable UTF-8 without '@' or a space at either end, and not the base's served name. */
bool catalog_check_name(const struct catalog *catalog, const char *name, struct error *err);

/* ---- Resolving */

struct selected {
    struct content *content; /* held */
    float weight;
    char *name;
    uint32_t number;
    char *label;             /* NAME@NUMBER */
    char *restricted_source; /* if set, serve only callers whose token can read this hub source */
    struct sampling_defaults defaults;
};

/* What a request runs with. Terms are in order of digest, and no content is there twice, so equal
 * mixes are equal lists. A zeroed struct, with no terms, is the base model. --keep-versions spares
 * a version while a selection has it. */
struct selection {
    struct selected *terms;
    uint32_t count;
    char *label;          /* "sql@2", or "sql@2:0.7+terse@1:0.3" */
    struct digest digest; /* the version's if alone with weight 1, else of all the terms */
    struct draw draw;     /* of a name that was asked for alone, and has a canary */
};

/* Takes NAME (the live version, or the canary for its share of calls), NAME@3, NAME@sha256:HEX (8
 * digits or more), or a mix of those such as "sql:0.7+terse@1:0.3". The base's name is not known
 * here. With `visible`, names that don't match that glob don't exist.
 *
 *   ERR_NOT_FOUND  no such name or version; the message suggests a near one
 *   ERR_CONFLICT   disabled, without a live version, or checked against another base
 *   ERR_INVALID    a malformed mix, or versions that can't be mixed */
bool catalog_resolve(struct catalog *catalog, const char *text, const char *visible,
                     struct selection *out, struct error *err);

/* Who asks. */
struct reader {
    /* Whether it may read a restricted source; NULL if any. Called under the catalog's lock. */
    bool (*may_read)(void *context, const char *source);
    void *context;
    uint64_t session; /* which keeps it on one side of a canary; or NO_SESSION */
};

/* The same, and a name whose versions the reader may not read doesn't exist either. */
bool catalog_resolve_for(struct catalog *catalog, const char *text, const char *visible,
                         const struct reader *reader, struct selection *out, struct error *err);

/* The same for the operator's commands: one term, never the canary in place of the live version,
 * and a disabled name is found too. */
bool catalog_find(struct catalog *catalog, const char *text, struct selection *out,
                  struct error *err);

/* The same for a mix. */
bool catalog_find_mix(struct catalog *catalog, const char *text, struct selection *out,
                      struct error *err);

/* Whether requests for the default adapter, which must be set, are served. */
bool catalog_check_default(struct catalog *catalog, struct error *err);

/* Whether --default-adapter is this name, or one of its versions. */
bool catalog_is_default_name(const struct catalog *catalog, const char *name);

/* As content_text, for the heaviest term: a mix has one tokenizer, but may have several templates.
 * The selection must have a term. */
bool selection_text(const struct selection *selection, struct model_text *out, struct error *err);

const struct selected *selection_heaviest(const struct selection *selection);

/* Releases the versions and leaves it zeroed. */
void selection_free(struct selection *selection);

/* ---- Listing */

struct adapter_row {
    char *name;
    uint32_t live;     /* 0 when no version has been promoted */
    uint32_t previous; /* where a rollback goes, or 0 */
    uint32_t canary;   /* or 0 */
    double canary_share;
    bool canary_guarded;
    bool pinned;
    bool disabled;
    uint32_t version_count;

    /* Of the live version, or else the newest. */
    uint32_t number;
    struct content *content; /* held */
    bool needs_rebase;       /* then its pages and size are 0 */
    bool restricted;
    char *source;
    int64_t added_ms;
};

struct adapter_list {
    struct adapter_row *rows; /* by name */
    size_t count;
};

/* Globs are fnmatch's, with '*' matching '/' too. A name also matches itself, and NULL all.
 * Several globs can stand on a line each, since no name has a newline. */
bool catalog_name_matches(const char *glob, const char *name);
struct adapter_list catalog_list(struct catalog *catalog, const char *glob);
void adapter_list_free(struct adapter_list *list);

/* Every row, for those who ask often. The list is made once after each change and shared, so it
 * must not be altered. Release it soon: it holds its versions. */
const struct adapter_list *catalog_share_list(struct catalog *catalog);
void shared_list_release(const struct adapter_list *list);

/* The name that is a spelling of this hub repository or S3 prefix, or NULL. The caller frees it.
 * A final slash and "s3://" don't count, and on the hub the case of ORG/NAME doesn't either. */
char *catalog_name_of_repository(struct catalog *catalog, const char *source);

size_t catalog_count(struct catalog *catalog);
struct catalog_limits catalog_limits(const struct catalog *catalog);

/* The enabled names whose live version is not served until a rebase. */
size_t catalog_count_needing_rebase(struct catalog *catalog);

/* Whether the name exists, and its newest version was not imported with a caller's token. */
bool catalog_is_listed(struct catalog *catalog, const char *name);

/* One name's row for each of its versions, oldest first. ERR_NOT_FOUND suggests a near name, for
 * which it reads them all: where an unknown name is no mistake, pass NULL for `err`. */
bool catalog_versions(struct catalog *catalog, const char *name, struct adapter_list *out,
                      struct error *err);

/* The row of that version, or NULL. */
const struct adapter_row *adapter_list_find(const struct adapter_list *versions, uint32_t number);

/* Whether any name has this content. It looks at them all. */
bool catalog_has_content(struct catalog *catalog, const struct content *content);

/* One name with all its versions, oldest first. It reads the database, so it blocks.
 *   {"name", "version", "previous", "canary": {"version", "share", "guard" if so} | null,
 *    "pinned", "disabled", "ended_by_guard": [{"version", "time_ms", "reason"}],
 *    "versions": [{"version", "digest", "rank", "bytes", "source", "commit", "added_ms",
 *                  "needs_rebase", "restricted", "defaults", "warnings": [...], "alpha", "targets",
 *                  "declared_base", "ignored_keys", "files": [{"name", "digest", "bytes"}]}]} */
json_t *catalog_show(struct catalog *catalog, const char *name, struct error *err);

/* ---- Changing. Versions are added by import.h.
 *
 * `expected_live` is the live version that the caller last saw, or ANY_VERSION. If it is no longer
 * so, the change is refused with ERR_CONFLICT. Moving versions between tiers is the caller's. */

#define ANY_VERSION UINT32_MAX

enum guard_order {
    GUARD_AS_IS, /* a new canary has none */
    GUARD_ON,
    GUARD_OFF,
};

/* A share of 1 makes the version live. A smaller one makes it the canary, and 0 ends its canary. */
bool catalog_promote(struct catalog *catalog, const char *name, uint32_t number, double share,
                     enum guard_order guard, uint32_t expected_live, struct error *err);

/* Ends the canary if there is one. Otherwise the live version and the one before change places. */
bool catalog_rollback(struct catalog *catalog, const char *name, uint32_t expected_live,
                      struct error *err);

/* Chooses where a rollback goes; 0 is nowhere. */
bool catalog_set_previous(struct catalog *catalog, const char *name, uint32_t number,
                          struct error *err);

/* Number 0 removes the name with all its versions. The live version can't be removed alone. */
bool catalog_remove(struct catalog *catalog, const char *name, uint32_t number,
                    uint32_t expected_live, struct error *err);

/* Whether a stored merge was made from that version, which may be gone. It looks at every name. */
bool catalog_is_term(struct catalog *catalog, const char *name, uint32_t number);

bool catalog_set_disabled(struct catalog *catalog, const char *name, bool disabled,
                          uint32_t expected_live, struct error *err);
bool catalog_set_pinned(struct catalog *catalog, const char *name, bool pinned,
                        uint32_t expected_live, struct error *err);

/* Checks the matching names' versions against the base being served, and accepts those that fit.
 *   {"rebased": ["sql@2"], "failed": [{"adapter": "old@1", "error": "..."}]} */
json_t *catalog_rebase(struct catalog *catalog, const char *glob, struct error *err);

/* ---- Settings that outlive a restart. Both block. */

#define SETTING_ADAPTER_MEMORY_FRACTION "adapter-memory-fraction"

/* The caller frees it. NULL when unset. */
char *catalog_setting(struct catalog *catalog, const char *key);
bool catalog_set_setting(struct catalog *catalog, const char *key, const char *value,
                         struct error *err);
