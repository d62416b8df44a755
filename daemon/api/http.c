#include "api/http.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <stdlib.h>
#include <string.h>

#include "api/connections.h"
#include "base/clock.h"
#include "base/memory.h"

struct http {
    struct evhttp *server;
    struct connections *connections;
    http_handler *handler;
    void *context;
    size_t exchanges;
};

/* ---- Requests */

static const char *method_name(enum evhttp_cmd_type method)
{
    static const struct {
        enum evhttp_cmd_type method;
        const char *name;
    } names[] = {
        {EVHTTP_REQ_GET, "GET"}, {EVHTTP_REQ_POST, "POST"},     {EVHTTP_REQ_HEAD, "HEAD"},
        {EVHTTP_REQ_PUT, "PUT"}, {EVHTTP_REQ_DELETE, "DELETE"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (names[i].method == method)
            return names[i].name;
    return "";
}

static void choose_id(struct exchange *exchange)
{
    const char *given = exchange_header(exchange, "X-Request-Id");
    if (given && exchange_set_id(exchange, given))
        return;
    unsigned long long random[2];
    evutil_secure_rng_get_bytes(random, sizeof random);
    snprintf(exchange->id, sizeof exchange->id, "%016llx%016llx", random[0], random[1]);
}

static struct exchange *exchange_new(struct http *http, struct connection *connection)
{
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(connection->request);
    const char *path = evhttp_uri_get_path(uri), *query = evhttp_uri_get_query(uri);
    struct exchange *exchange = xmalloc(sizeof *exchange);
    *exchange = (struct exchange){
        .method = method_name(evhttp_request_get_command(connection->request)),
        .path = xstrdup(path ? path : ""),
        .query = xstrdup(query ? query : ""),
        .arrived_us = clock_now_us(),
        .http = http,
        .connection = connection,
    };
    struct evbuffer *input = evhttp_request_get_input_buffer(connection->request);
    for (size_t length; (length = evbuffer_get_contiguous_space(input)) > 0;) {
        buffer_append(&exchange->body, evbuffer_pullup(input, length), length);
        evbuffer_drain(input, length);
    }
    exchange->counted_bytes = exchange->body.length;
    choose_id(exchange);
    http->exchanges++;
    return exchange;
}

static void on_request(struct evhttp_request *request, void *context)
{
    struct http *http = context;
    struct connection *connection = connections_take_request(http->connections, request);
    connection->exchange = exchange_new(http, connection);
    http->handler(connection->exchange, http->context);
}

const char *exchange_header(const struct exchange *exchange, const char *name)
{
    if (!exchange->connection)
        return NULL;
    return evhttp_find_header(evhttp_request_get_input_headers(exchange->connection->request),
                              name);
}

int exchange_socket(const struct exchange *exchange)
{
    return exchange->connection ? connection_socket(exchange->connection) : -1;
}

bool exchange_set_id(struct exchange *exchange, const char *id)
{
    size_t length = 0;
    while (id[length] > ' ' && id[length] <= '~')
        length++;
    if (length == 0 || id[length] || length >= sizeof exchange->id)
        return false;
    memcpy(exchange->id, id, length + 1);
    return true;
}

/* ---- Replies */

static void add_raw_header(struct exchange *exchange, const char *name, const char *value)
{
    if (exchange->connection)
        evhttp_add_header(evhttp_request_get_output_headers(exchange->connection->request), name,
                          value);
}

void exchange_add_header(struct exchange *exchange, const char *name, const char *value)
{
    struct buffer encoded = {0};
    for (const unsigned char *byte = (const unsigned char *)value; *byte; byte++)
        buffer_printf(&encoded, *byte <= ' ' || *byte > '~' || *byte == '%' ? "%%%02X" : "%c",
                      *byte);
    add_raw_header(exchange, name, buffer_text(&encoded));
    buffer_free(&encoded);
}

/* Frees the exchange, and returns the request that is now to be finished, if the client is there.
 */
static struct evhttp_request *end_exchange(struct exchange *exchange)
{
    struct connection *connection = exchange->connection;
    exchange->http->exchanges--;
    connections_release_body(exchange->http->connections, exchange->counted_bytes);
    free(exchange->path);
    free(exchange->query);
    buffer_free(&exchange->body);
    free(exchange);
    if (!connection)
        return NULL;
    connection->exchange = NULL;
    return connection->request;
}

void exchange_reply(struct exchange *exchange, int status, const char *content_type,
                    const struct buffer *body)
{
    bool with_body = strcmp(exchange->method, "HEAD") != 0;
    add_raw_header(exchange, "X-Request-Id", exchange->id);
    add_raw_header(exchange, "Content-Type", content_type);
    struct evhttp_request *request = end_exchange(exchange);
    if (!request)
        return;
    if (with_body)
        evbuffer_add(evhttp_request_get_output_buffer(request), buffer_text(body), body->length);
    evhttp_send_reply(request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
}

void exchange_reply_json(struct exchange *exchange, int status, json_t *value)
{
    struct buffer body = {0};
    json_append(&body, value);
    json_decref(value);
    exchange_reply(exchange, status, "application/json", &body);
    buffer_free(&body);
}

void exchange_refuse(struct exchange *exchange, int status, json_t *value)
{
    if (status == 429 || status == 503)
        add_raw_header(exchange, "Retry-After", "1");
    if (status == 401)
        add_raw_header(exchange, "WWW-Authenticate", "Bearer");
    exchange_reply_json(exchange, status, value);
}

void exchange_start_stream(struct exchange *exchange, const char *content_type)
{
    add_raw_header(exchange, "X-Request-Id", exchange->id);
    add_raw_header(exchange, "Content-Type", content_type);
    add_raw_header(exchange, "Cache-Control", "no-cache");
    add_raw_header(exchange, "X-Accel-Buffering", "no"); /* or nginx holds tokens back */
    if (exchange->connection)
        evhttp_send_reply_start(exchange->connection->request, 200, NULL);
}

bool exchange_write(struct exchange *exchange, const struct buffer *piece)
{
    struct connection *connection = exchange->connection;
    if (!connection || piece->length == 0)
        return connection != NULL;
    if (connection_unsent_bytes(connection) > HTTP_MAX_UNSENT_BYTES) {
        /* Nothing more may leave, or the client could see a stream with a gap in it. */
        connection_drop(connection);
        return false;
    }
    struct evbuffer *chunk = evhttp_request_get_output_buffer(connection->request);
    evbuffer_add(chunk, piece->data, piece->length);
    evhttp_send_reply_chunk(connection->request, chunk);
    return true;
}

void exchange_end_stream(struct exchange *exchange)
{
    struct evhttp_request *request = end_exchange(exchange);
    if (request)
        evhttp_send_reply_end(request);
}

int http_status_of(enum error_code code)
{
    static const int statuses[] = {
        [ERR_INVALID] = 400,      [ERR_UNSUPPORTED] = 400, [ERR_TOO_LARGE] = 400,
        [ERR_UNAUTHORIZED] = 401, [ERR_FORBIDDEN] = 403,   [ERR_NOT_FOUND] = 404,
        [ERR_CONFLICT] = 409,     [ERR_OVERLOADED] = 429,  [ERR_CANCELLED] = 499,
        [ERR_NETWORK] = 502,      [ERR_UNAVAILABLE] = 503, [ERR_TIMEOUT] = 504,
        [ERR_DISK_FULL] = 507,
    };
    return code < COUNT_OF(statuses) && statuses[code] ? statuses[code] : 500;
}

/* ---- The server */

struct http *http_new(struct event_base *events, int64_t client_timeout_us, http_handler *handler,
                      void *context)
{
    struct http *http = xmalloc(sizeof *http);
    *http = (struct http){.server = evhttp_new(events), .handler = handler, .context = context};
    http->connections = connections_new(events, http->server, client_timeout_us);
    evhttp_set_gencb(http->server, on_request, http);
    return http;
}

void http_limit_memory(struct http *http, uint64_t size_bytes)
{
    connections_limit_memory(http->connections, size_bytes);
}

void http_accept_from(struct http *http, int socket)
{
    connections_accept_from(http->connections, socket);
}

bool http_is_busy(const struct http *http)
{
    return http->exchanges > 0 || connections_owe_replies(http->connections);
}

void http_free(struct http *http)
{
    evhttp_free(http->server);
    connections_free(http->connections);
    free(http);
}
