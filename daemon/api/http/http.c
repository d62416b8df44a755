#include "api/http/http.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "api/http/connections.h"
#include "api/http/errors.h"
#include "base/memory.h"
#include "base/os/clock.h"

struct http {
    struct connections *connections;
    http_handler *handler;
    http_error_former *error_former; /* or NULL */
    void *context;
    size_t exchanges;
    struct cors_rules cors;
};

/* ---- Requests */

static void choose_id(struct exchange *exchange)
{
    const char *given = exchange_header(exchange, "X-Request-Id");
    if (given && exchange_set_id(exchange, given))
        return;
    unsigned long long random[2];
    arc4random_buf(random, sizeof random);
    snprintf(exchange->id, sizeof exchange->id, "%016llx%016llx", random[0], random[1]);
}

/* It carries no key, and tells nothing about the routes, so none of them sees it. */
static void answer_preflight(struct exchange *exchange, const struct http_reader *request)
{
    if (cors_allows(&exchange->http->cors, request)) {
        exchange_reply(exchange, 200, "text/plain", &(struct buffer){0});
        return;
    }
    struct error err;
    error_set(&err, ERR_FORBIDDEN, "", "the request's origin is not in --allowed-origins");
    exchange_reply_json(exchange, 403, http_error_for(exchange->http, exchange->path, &err, 403));
}

static void answer(struct connection *connection, void *context)
{
    struct http *http = context;
    struct http_reader *request = &connection->request;
    struct exchange *exchange = connection->exchange = xmalloc(sizeof *exchange);
    *exchange = (struct exchange){
        .method = request->method,
        .path = buffer_take(&request->path),
        .query = buffer_take(&request->query),
        .body = request->body,
        .counted_bytes = request->body.length,
        .arrived_us = clock_now_us(),
        .http = http,
        .connection = connection,
    };
    request->body = (struct buffer){0};
    choose_id(exchange);
    http->exchanges++;
    if (cors_is_preflight(request))
        answer_preflight(exchange, request);
    else
        http->handler(exchange, http->context);
}

static void tell_of_hang_up(struct exchange *exchange)
{
    exchange->connection = NULL;
    exchange->hung_up = true;
    if (exchange->on_hang_up)
        exchange->on_hang_up(exchange->hang_up_context);
}

const char *exchange_header(const struct exchange *exchange, const char *name)
{
    return exchange->connection ? http_reader_header(&exchange->connection->request, name) : NULL;
}

int exchange_socket(const struct exchange *exchange)
{
    return exchange->connection ? connection_socket(exchange->connection) : -1;
}

bool exchange_has_allowed_origin(const struct exchange *exchange)
{
    return exchange->connection &&
           cors_allows(&exchange->http->cors, &exchange->connection->request);
}

bool exchange_is_unasked_post(const struct exchange *exchange)
{
    return exchange->connection &&
           cors_is_unasked_post(&exchange->http->cors, &exchange->connection->request);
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
    buffer_printf(&exchange->reply_headers, "%s: %s\r\n", name, value);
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

/* `headers` are whole lines. */
static void send_head(const struct http *http, struct connection *connection, int status,
                      const struct buffer *headers)
{
    time_t now = time(NULL);
    struct tm parts;
    char date[32];
    strftime(date, sizeof date, "%a, %d %b %Y %H:%M:%S GMT", gmtime_r(&now, &parts));
    const char *persistence = connection->closes                ? "Connection: close\r\n"
                              : connection->request.is_http_1_0 ? "Connection: keep-alive\r\n"
                                                                : "";
    struct buffer head = {0};
    buffer_printf(&head, "HTTP/1.1 %d %s\r\nDate: %s\r\n%s%s", status, http_status_str(status),
                  date, buffer_text(headers), persistence);
    cors_append_headers(&head, &http->cors, &connection->request, headers);
    buffer_append_text(&head, "\r\n");
    connection_send(connection, head.data, head.length);
    buffer_free(&head);
}

json_t *http_error_for(const struct http *http, const char *path, const struct error *err,
                       int status)
{
    return http->error_former ? http->error_former(path, err, status, http->context)
                              : http_error_json(err, status);
}

static void refuse_unread(struct connection *connection, int status, const struct error *err,
                          void *context)
{
    struct buffer body = {0}, headers = {0};
    json_t *value = http_error_for(context, buffer_text(&connection->request.path), err, status);
    json_append(&body, value);
    json_decref(value);
    buffer_printf(&headers, "Content-Type: application/json\r\nContent-Length: %zu\r\n%s",
                  body.length, status == 429 ? "Retry-After: 1\r\n" : "");
    send_head(context, connection, status, &headers);
    connection_send(connection, body.data, body.length);
    buffer_free(&headers);
    buffer_free(&body);
}

static void end_exchange(struct exchange *exchange)
{
    if (exchange->connection) {
        exchange->connection->exchange = NULL;
        connection_end_reply(exchange->connection);
    }
    exchange->http->exchanges--;
    connections_release_body(exchange->http->connections, exchange->counted_bytes);
    free(exchange->path);
    free(exchange->query);
    buffer_free(&exchange->body);
    buffer_free(&exchange->reply_headers);
    free(exchange);
}

void exchange_reply(struct exchange *exchange, int status, const char *content_type,
                    const struct buffer *body)
{
    add_raw_header(exchange, "X-Request-Id", exchange->id);
    add_raw_header(exchange, "Content-Type", content_type);
    buffer_printf(&exchange->reply_headers, "Content-Length: %zu\r\n", body->length);
    if (exchange->connection) {
        send_head(exchange->http, exchange->connection, status, &exchange->reply_headers);
        if (strcmp(exchange->method, "HEAD") != 0)
            connection_send(exchange->connection, buffer_text(body), body->length);
    }
    end_exchange(exchange);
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
    char seconds[16];
    snprintf(seconds, sizeof seconds, "%u", MAX(exchange->retry_after_s, 1));
    if (status == 429 || status == 503)
        add_raw_header(exchange, "Retry-After", seconds);
    if (status == 401)
        add_raw_header(exchange, "WWW-Authenticate", "Bearer");
    exchange_reply_json(exchange, status, value);
}

/* HTTP/1.0 has no chunks, so there a stream ends with its connection. */
static void send_chunk(struct connection *connection, const char *bytes, size_t size_bytes)
{
    char line[24];
    bool framed = !connection->request.is_http_1_0;
    if (framed)
        connection_send(connection, line, snprintf(line, sizeof line, "%zx\r\n", size_bytes));
    connection_send(connection, bytes, size_bytes);
    if (framed)
        connection_send(connection, "\r\n", strlen("\r\n"));
}

void exchange_start_stream(struct exchange *exchange, const char *content_type)
{
    add_raw_header(exchange, "X-Request-Id", exchange->id);
    add_raw_header(exchange, "Content-Type", content_type);
    add_raw_header(exchange, "Cache-Control", "no-cache");
    add_raw_header(exchange, "X-Accel-Buffering", "no"); /* or nginx holds tokens back */
    struct connection *connection = exchange->connection;
    if (!connection)
        return;
    if (connection->request.is_http_1_0)
        connection->closes = true;
    else
        add_raw_header(exchange, "Transfer-Encoding", "chunked");
    send_head(exchange->http, connection, 200, &exchange->reply_headers);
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
    send_chunk(connection, piece->data, piece->length);
    return true;
}

void exchange_end_stream(struct exchange *exchange)
{
    if (exchange->connection)
        send_chunk(exchange->connection, "", 0);
    end_exchange(exchange);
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
    struct connection_hooks hooks = {answer, refuse_unread, tell_of_hang_up, http};
    *http = (struct http){connections_new(events, client_timeout_us, hooks), handler,
                          .context = context};
    return http;
}

void http_limit_memory(struct http *http, uint64_t size_bytes)
{
    connections_limit_memory(http->connections, size_bytes);
}

void http_form_errors(struct http *http, http_error_former *former)
{
    http->error_former = former;
}

void http_allow_origins(struct http *http, struct cors_rules rules)
{
    http->cors = rules;
}

void http_accept_from(struct http *http, int socket, struct tls *tls)
{
    connections_accept_from(http->connections, socket, tls);
}

bool http_is_busy(const struct http *http)
{
    return http->exchanges > 0 || connections_owe_replies(http->connections);
}

void http_free(struct http *http)
{
    connections_free(http->connections);
    free(http);
}
