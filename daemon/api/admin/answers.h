/* answers.h - the functions behind the routes, and what they read their arguments with. */
#pragma once

#include "api/admin/admin.h"
#include "control/imports/imports.h"

#define MAX_LIST_ITEMS 10000

struct call {
    const struct admin *admin;
    json_t *arguments;         /* a POST's body, or else the query; only keys that the route has */
    const struct buffer *body; /* a PUT's */
    int64_t timeout_us;
    struct buffer *reply; /* an answer may write its JSON here instead, and return json_null() */
};

/* Returns new JSON, or NULL with `err`. */
typedef json_t *answer(const struct call *call, struct error *err);

/* Reads a request for a path below /admin/ into the call, and gives what answers it, or NULL. */
answer *admin_read_call(const struct exchange *exchange, struct call *call, struct error *err);

/* overview.c */
answer answer_status, answer_why, answer_requests, answer_cancel;
/* timeline.c */
answer answer_events, answer_swaps, answer_memory, answer_trends;
/* listing.c */
answer answer_adapters;
/* details.c */
answer answer_adapter, answer_export;
/* verify.c */
answer answer_verify;
/* evaluations.c */
answer answer_score, answer_keep_evaluation;
/* names.c */
answer answer_promote, answer_rollback, answer_remove, answer_disable, answer_enable, answer_rebase;
answer answer_retention, answer_set_retention;
/* tiers.c */
answer answer_preload, answer_evict, answer_pin, answer_unpin, answer_fraction, answer_set_fraction;
/* imports.c */
answer answer_start_import, answer_import, answer_imports;
answer answer_start_upload, answer_upload_piece, answer_discard_upload;
/* tenants.c */
answer answer_keys, answer_add_key, answer_change_key, answer_remove_key, answer_usage;
/* storage.c */
answer answer_fsck, answer_gc, answer_backup;

/* ---- imports.c */

/* The order points to the other members, and into the call's arguments. */
struct import_arguments {
    struct import_order order;
    struct digest digest;
    struct sampling_defaults defaults;
};

bool read_import_arguments(const struct call *call, struct import_arguments *out,
                           struct error *err);

/* ---- values.c */

/* NULL with `err` when it is missing or empty. */
const char *required_text(const struct call *call, const char *key, struct error *err);

/* At most MAX_LIST_ITEMS strings with no NUL in them. *out is NULL when the key is unset. */
bool read_texts(const struct call *call, const char *key, json_t **out, struct error *err);
bool read_many_texts(const struct call *call, const char *key, size_t most, json_t **out,
                     struct error *err);

/* ANY_VERSION when unset. */
bool read_expected_version(const struct call *call, uint32_t *out, struct error *err);

/* "keep", an array of version numbers. *out is NULL when it is unset. */
bool read_kept_versions(const struct call *call, const json_t **out, struct error *err);

/* Null for 0, which is no version's number. */
json_t *json_version_number(uint32_t number);

/* verify_head.c: {"prompt", "mean_shift"}, and for a classifier "label" and "score"; or NULL. */
json_t *verify_head(const struct call *call, const struct served_model *model, const char *text,
                    uint32_t most_tokens, struct error *err);
