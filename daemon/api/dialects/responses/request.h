/* request.h - reads the body of /v1/responses.
 *
 * Unknown fields are ignored. A known one that would change the answer and that lorad can't honour
 * is refused by name.
 */
#pragma once

#include "api/dialects/responses/store.h"
#include "api/dialects/translation.h"
#include "api/generation/request.h"

/* Of a conversation and settings that are to be stored, as JSON, before the reply joins them. */
#define MAX_STORED_BYTES (16 * MIB)

#define RESPONSE_TOKEN_DIGITS 32

/* The dialect's state for one request. */
struct response {
    struct response_store *store;

    /* Random, unlike the request's id, which a client may choose and the log shows. Among callers
     * without a key, only this keeps a conversation private. */
    char token[RESPONSE_TOKEN_DIGITS + 1];

    bool is_stored;
    struct buffer conversation; /* if so, its items so far, with a comma after each */

    json_t *settings;            /* the request's fields that every response object repeats */
    struct buffer settings_text; /* the same for a stream or the store, written off the loop */
    json_int_t events;           /* sent so far */
};

/* Fills the `struct response` in request->dialect_state, of which only the store is set. */
bool responses_parse(const json_t *body, struct generation_request *request, struct error *err);

/* Its first half, which rewrites the body as a chat's. */
bool responses_translate(const json_t *body, const struct caller *caller, struct response *response,
                         struct translation *translation, struct error *err);
