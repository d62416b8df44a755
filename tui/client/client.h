/* client.h - calls to a daemon, over its Unix socket or TCP.
 *
 * Calls block, and one thread uses a client at a time; open one for each thread. ERR_NETWORK always
 * means that no daemon answered. A certificate that can't be verified is ERR_FORBIDDEN, and any
 * other error is the daemon's, in its words.
 */
#pragma once

#include <curl/curl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "base/json/json.h"

/* All of it is borrowed, and may be NULL. With neither a socket nor a URL, the user's socket is
 * tried and then the system's. */
struct address {
    const char *socket;
    const char *url;
    const char *key;
    const char *ca_file; /* whom an https URL's certificate must be from; else the system's CAs */
};

struct client;

/* Connects only at the first call. Open the first client before starting threads. */
struct client *client_open(const struct address *address);
void client_close(struct client *client);

/* The socket's path or the URL. */
const char *client_target(const struct client *client);

/* The longest a call may take; 0, the default, is no limit. */
void client_set_timeout(struct client *client, int64_t timeout_ms);

/* Once the flag is set, from any thread or a signal handler, calls soon end with ERR_CANCELLED. */
void client_set_cancel(struct client *client, const atomic_bool *cancel);

/* For many calls at once: a libcurl handle with the address and the key set. The caller cleans it
 * up before closing the client. */
CURL *client_new_handle(const struct client *client, const char *path);

/* Each takes the reference to its arguments, an object or NULL, and returns new JSON or NULL with
 * `err`. The path is whole: "/admin/status". A POST is never sent twice. */
json_t *client_get(struct client *client, const char *path, json_t *query, struct error *err);
json_t *client_post(struct client *client, const char *path, json_t *body, struct error *err);
json_t *client_put(struct client *client, const char *path, json_t *query, const void *bytes,
                   size_t size_bytes, struct error *err);

/* A GET whose reply is appended to `out` as it came. */
bool client_get_text(struct client *client, const char *path, json_t *query, struct buffer *out,
                     struct error *err);

/* A GET that does not block: `multi` carries it, with the transfer as its CURLINFO_PRIVATE. The
 * client makes no other call until it is ended, with libcurl's result or to abandon it. */
struct transfer *client_begin_get(struct client *client, CURLM *multi, const char *path,
                                  json_t *query);
json_t *client_end_get(struct transfer *transfer, CURLM *multi, CURLcode result, struct error *err);

/* A POST whose reply is server-sent events. The listener gets the JSON of each. */
typedef void frame_listener(void *context, const json_t *frame);
bool client_stream(struct client *client, const char *path, json_t *body, frame_listener *listener,
                   void *context, struct error *err);
