/* answers.h - the functions behind the routes, and what they read their arguments with. */
#pragma once

#include "control/state.h"

#define DEFAULT_TIMEOUT_US 60000000
#define MAX_LIST_ITEMS 10000

struct call {
    struct admin *admin;
    const struct service *service;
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
answer answer_status, answer_requests, answer_cancel;
/* timeline.c */
answer answer_events, answer_swaps, answer_memory;
/* trends.c */
answer answer_trends;
/* listing.c */
answer answer_adapters;
/* details.c */
answer answer_adapter, answer_export;
/* why.c, verify.c */
answer answer_why, answer_verify;
/* rollout.c */
answer answer_promote, answer_rollback, answer_remove, answer_disable, answer_enable, answer_rebase;
/* tiers.c */
answer answer_preload, answer_evict, answer_pin, answer_unpin;
/* fraction.c */
answer answer_fraction, answer_set_fraction;
/* imports.c, uploads.c */
answer answer_start_import, answer_import, answer_imports;
answer answer_start_upload, answer_upload_piece, answer_discard_upload;
/* tenants.c */
answer answer_keys, answer_add_key, answer_remove_key;
/* storage.c */
answer answer_fsck, answer_gc, answer_backup;

/* ---- values.c */

/* NULL with `err` when it is missing or empty. */
const char *required_text(const struct call *call, const char *key, struct error *err);

/* At most MAX_LIST_ITEMS strings with no NUL in them. *out is NULL when the key is unset. */
bool read_texts(const struct call *call, const char *key, json_t **out, struct error *err);
bool read_many_texts(const struct call *call, const char *key, size_t most, json_t **out,
                     struct error *err);

/* ANY_VERSION when unset. */
bool read_expected_version(const struct call *call, uint32_t *out, struct error *err);

void put(json_t *object, const char *key, json_t *value); /* takes the reference */
void put_count(json_t *object, const char *key, uint64_t count);

/* Null for a negative duration. */
json_t *json_milliseconds(int64_t duration_us);

/* Null for 0, which is no version's number. */
json_t *json_version_number(uint32_t number);
