/* http.h - requests and replies in HTTP/1.1.
 *
 * Beneath it, connections.h keeps clients from costing more than their share, and notices a hang-up
 * at any time.
 * Everything here belongs to the event loop's thread.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "api/http/caller.h"
#include "api/http/cors.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/json/json.h"
#include "base/size.h"

#define HTTP_MAX_BODY_BYTES (32 * MIB)
#define HTTP_MAX_HEADER_BYTES (64 * KIB)
#define HTTP_MAX_UNSENT_BYTES (16 * MIB)
#define HTTP_ID_BYTES 96

struct event_base;
struct http;
struct tls;

/* One request and its reply. It lives until exchange_reply or exchange_end_stream, one of which its
 * handler must reach exactly once, even after a hang-up. Writing to a client that is gone does
 * nothing. */
struct exchange {
    const char *method;
    char *path; /* not decoded */
    char *query;
    struct buffer body;
    char id[HTTP_ID_BYTES]; /* the client's X-Request-Id if it is usable, else a random one */
    int64_t arrived_us;
    struct caller caller;   /* filled by access_check */
    uint32_t retry_after_s; /* for a 429 or 503; 0 stands for 1 */

    /* Optional. Called at most once, and never from inside a function of this file. */
    void (*on_hang_up)(void *context);
    void *hang_up_context;

    struct http *http;
    struct connection *connection; /* NULL after a hang-up */
    atomic_bool hung_up;           /* for other threads */
    struct buffer reply_headers;   /* lines, until the reply starts */
    uint64_t counted_bytes;        /* the body's length on arrival */
};

typedef void http_handler(struct exchange *exchange, void *context);

struct http *http_new(struct event_base *events, int64_t client_timeout_us, http_handler *handler,
                      void *context);

/* For all clients together; there is no limit until it is set. */
void http_limit_memory(struct http *http, uint64_t size_bytes);

/* Makes the body of an error that no route answers, as new JSON. The path is "" if it has not been
 * read, and the context is the handler's. Until one is set, errors have the daemon's own form. */
typedef json_t *http_error_former(const char *path, const struct error *err, int status,
                                  void *context);
void http_form_errors(struct http *http, http_error_former *former);
json_t *http_error_for(const struct http *http, const char *path, const struct error *err,
                       int status);

/* The origins are borrowed. None is allowed until this is called. */
void http_allow_origins(struct http *http, struct cors_rules rules);

/* Takes a listening socket. `tls` is borrowed, and NULL for plain HTTP. */
void http_accept_from(struct http *http, int socket, struct tls *tls);

/* Whether any reply is still to be made or to be sent. */
bool http_is_busy(const struct http *http);

/* Stops listening and hangs up on every client. An exchange that is left must end in its
 * on_hang_up. */
void http_free(struct http *http);

/* The request's header, or NULL; and the client's socket, or -1. Both are gone after a hang-up. */
const char *exchange_header(const struct exchange *exchange, const char *name);
int exchange_socket(const struct exchange *exchange);

/* As cors_allows and cors_is_unasked_post. */
bool exchange_has_allowed_origin(const struct exchange *exchange);
bool exchange_is_unasked_post(const struct exchange *exchange);

/* Replaces the id, unless `id` is empty, too long, or more than visible ASCII. */
bool exchange_set_id(struct exchange *exchange, const char *id);

/* Percent-encodes what is not printable ASCII, and the percent sign. */
void exchange_add_header(struct exchange *exchange, const char *name, const char *value);

/* Each ends the exchange. The second takes the caller's reference to the value. */
void exchange_reply(struct exchange *exchange, int status, const char *content_type,
                    const struct buffer *body);
void exchange_reply_json(struct exchange *exchange, int status, json_t *value);

/* As exchange_reply_json, with the headers that an error's status calls for. */
void exchange_refuse(struct exchange *exchange, int status, json_t *value);

/* A reply of status 200 that is sent in pieces. */
void exchange_start_stream(struct exchange *exchange, const char *content_type);

/* False if the client is gone, or is dropped now for leaving too much unread. */
bool exchange_write(struct exchange *exchange, const struct buffer *piece);

void exchange_end_stream(struct exchange *exchange);

int http_status_of(enum error_code code);
