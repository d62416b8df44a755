/* client.h - GET requests to the hub, with redirects, retries and resumption.
 *
 * libcurl follows no redirect by itself. Each hop is a request of our own, which carries the token
 * only if its scheme, host and port are the endpoint's. A client belongs to one thread.
 */
#pragma once

#include <curl/curl.h>

#include "base/json/json.h"
#include "hub/http/refusal.h"
#include "hub/hub.h"

struct hub_client {
    const struct hub_settings *settings;
    const struct hub_request *request;
    uint32_t retries, stall_ms; /* the settings', unless the caller is in a hurry */
    char *origin;
    struct curl_slist *headers; /* of the requests that go to the origin */
    const char *token;          /* the one among them, or NULL */
    struct error rejection;     /* why the settings' token is no longer sent, if it has a code */
    CURL *easy;
    CURLM *multi;

    /* These start out as suits the hub. A caller that talks to another server changes them after
     * opening. */
    bool (*explain)(const struct refusal *refusal, struct error *err);
    const char *endpoint_variable, *ca_variable, *timeout_variable;
    bool refuses_redirects;
    bool keeps_encoding; /* bodies arrive as they are sent, whatever their Content-Encoding */
    struct buffer refusal_body; /* the start of the last response, if that was not content */
};

/* Where a body goes. */
struct hub_sink {
    bool (*append)(void *context, const void *bytes, size_t size_bytes, struct error *err);
    bool (*clear)(void *context, struct error *err);
    void *context;
    bool is_file; /* then it has exactly `limit_bytes`, and is resumed by range */
    uint64_t limit_bytes;
    uint64_t held_bytes; /* the client keeps this current */
};

/* Makes no connection yet. Close the client even if this fails. */
bool hub_client_open(struct hub_client *client, const struct hub_settings *settings,
                     const struct hub_request *request, struct error *err);
void hub_client_close(struct hub_client *client);

bool hub_client_get(struct hub_client *client, const char *url, struct hub_sink *sink,
                    struct error *err);

/* Puts the body in `out`, which starts empty. */
bool hub_client_get_text(struct hub_client *client, const char *url, struct buffer *out,
                         struct error *err);

/* If `next_url` is given it receives the next page's address, to be freed, or NULL. */
json_t *hub_client_get_json(struct hub_client *client, const char *url, char **next_url,
                            struct error *err);

/* For the requests that go to the origin. The value ends at its first line break. */
void hub_client_add_header(struct hub_client *client, const char *name, const char *value);
void hub_client_drop_headers(struct hub_client *client);

/* A header of the last response, to be freed. Empty when absent. */
char *hub_client_header(const struct hub_client *client, const char *name, size_t index);

/* Both fail with ERR_CANCELLED once the request is cancelled. */
bool hub_client_proceed(const struct hub_client *client, struct error *err);
bool hub_client_wait(const struct hub_client *client, int64_t duration_ms, struct error *err);
