/* generation.h - one request for text, from its body to its last byte, in any dialect.
 *
 *   off the loop   parse, resolve the model, render and tokenize     (preparation.c)
 *   on the loop    submit a sequence for each choice, and take the engine's events
 *   then           frames as tokens come, or one reply that is written off the loop
 *
 * A dialect only reads a body and spells a reply. Nothing is sent before the first token, so that a
 * request that fails earlier gets a real status, streamed or not.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "api/api.h"
#include "api/generation/choice.h"
#include "api/generation/inference.h"
#include "api/generation/request.h"
#include "api/http/errors.h"
#include "control/requests.h"

struct generation;

struct dialect {
    /* Off the loop. The request comes with one sample, plain sampling, special tokens skipped
     * and the rest of the context to fill. */
    bool (*parse)(const json_t *body, struct generation_request *request, struct error *err);

    /* Off the loop. `pieces` has one for each choice. */
    json_t *(*whole_reply)(const struct generation *generation, const struct piece *pieces);

    /* These append server-sent events. `err` is NULL unless the stream ends with a failure. */
    void (*write_piece)(const struct generation *generation, const struct piece *piece,
                        struct buffer *out);
    void (*write_end)(const struct generation *generation, const struct error *err,
                      struct buffer *out);

    error_replier *refuse;

    /* Optional, for a whole reply. */
    void (*add_headers)(struct exchange *exchange, const struct models *models,
                        const struct generation *generation, const struct request_times *times);
    bool takes_defaults;   /* input/defaults.h fills the fields that the body leaves unset */
    bool streams_refusals; /* a stream that fails before its first token is a 200 all the same */

    /* Optional. `generation->state` is this many bytes, zeroed before `parse`, which finds them in
     * `request->dialect_state`. `free_state` releases what they hold, however far the request came.
     */
    size_t state_bytes;
    void (*start_state)(void *state, const struct inference *inference); /* before `parse` */
    void (*free_state)(void *state);

    /* For a dialect that gives numbers in place of text, and never streams: a bit for each enum
     * task that it serves, and what completes the request once its model is loaded, off the loop.
     */
    unsigned tasks;
    bool (*fit_model)(struct generation *generation, const struct inference *inference,
                      struct error *err);
};

/* What a dialect may read. */
struct generation {
    char id[HTTP_ID_BYTES];
    int64_t created_s;
    json_t *body;
    const struct caller *caller; /* the exchange's */
    const atomic_bool *hung_up;  /* likewise */
    struct generation_request request;
    const char *model_name; /* as the client wrote it, or the base's first served name */
    struct served_model model;
    uint32_t longest_reply; /* in tokens, as the server's defaults limit it */
    struct prompt *prompts;
    size_t prompt_count;
    struct choice *choices;
    size_t choice_count;
    struct token_list stop_tokens; /* the model's end tokens and the request's own */
    struct token_list allowed_tokens;
    struct constraints constraints;
    struct reply_syntax syntax;
    struct token_usage usage;
    void *state; /* the dialect's own, which it may change; or NULL */
};

/* Takes over the exchange. */
void generation_start(struct api *api, const struct inference *inference, struct exchange *exchange,
                      const struct dialect *dialect);

/* Appends one event with this data, and takes the caller's reference to it. */
void generation_write_frame(struct buffer *out, json_t *data);
