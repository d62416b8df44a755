#include "api/connections.h"

#include <assert.h>
#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "api/openai.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"

/* What a connection may hold whatever the others do, and so what a client may send ahead while it
 * waits for a reply. */
#define SHARE_BYTES (64 * KIB)

/* With headers and the framing of chunks. libevent sets no limit to a chunk's first line. */
#define MAX_REQUEST_BYTES (HTTP_MAX_BODY_BYTES + HTTP_MAX_BODY_BYTES / 8)

/* Left for files, downloads and workers. */
#define SPARE_DESCRIPTORS 256

#define ACCEPT_PAUSE_US 100000

/* A new connection has this long to send its request before another may displace it. */
#define GRACE_US 100000

#define MOST_LISTENERS 2

TAILQ_HEAD(line, connection);

struct connections {
    struct event_base *events;
    struct evhttp *server;
    struct timeval timeout;
    struct connection **by_socket;
    size_t socket_capacity;
    struct line idle; /* those without a whole request, oldest first */
    struct line busy;
    uint64_t count;
    uint64_t most;
    uint64_t held_bytes;
    uint64_t budget_bytes;
    struct event *shedding;
    struct evconnlistener *listeners[MOST_LISTENERS];
    size_t listener_count;
    struct event *resuming; /* pending while the listeners are paused */
};

/* ---- Memory */

uint64_t connection_unsent_bytes(const struct connection *connection)
{
    return evbuffer_get_length(bufferevent_get_output(connection->channel));
}

static void recount(struct connection *connection)
{
    struct connections *all = connection->all;
    uint64_t size_bytes = connection->received_bytes + connection_unsent_bytes(connection);
    all->held_bytes += size_bytes - connection->counted_bytes;
    if (size_bytes > MAX(connection->counted_bytes, SHARE_BYTES) &&
        all->held_bytes > all->budget_bytes)
        event_active(all->shedding, EV_TIMEOUT, 0);
    connection->counted_bytes = size_bytes;
}

/* Brings the deadline forward. It then runs before the loop next polls. */
static void attend_to(struct connection *connection)
{
    event_active(connection->deadline, EV_TIMEOUT, 0);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context)
{
    (void)input;
    struct connection *connection = context;
    connection->received_bytes += change->n_added;
    recount(connection);
    if (connection->received_bytes > MAX_REQUEST_BYTES)
        attend_to(connection);
}

/* The status of the reply that libevent has made by itself, to a request that we never saw; or 0.
 * It has no hook for these, and they are HTML. */
static int status_of_own_refusal(const struct connection *connection)
{
    char start[sizeof "HTTP/1.1 400"] = "";
    struct evbuffer_iovec first;
    if (connection->request ||
        evbuffer_peek(bufferevent_get_output(connection->channel), -1, NULL, &first, 1) < 1)
        return 0;
    memcpy(start, first.iov_base, MIN(first.iov_len, sizeof start - 1));
    long status = strtol(start + strlen("HTTP/1.1"), NULL, 10);
    return status >= 400 ? (int)status : 0;
}

static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *context)
{
    (void)output;
    struct connection *connection = context;
    recount(connection);
    if (change->n_added && status_of_own_refusal(connection))
        attend_to(connection);
}

/* ---- Pausing the listeners. Newcomers wait in the kernel's backlog meanwhile. */

static bool has_unread_input(const struct connection *connection)
{
    int size_bytes = 0;
    return connection->channel &&
           ioctl(connection_socket(connection), FIONREAD, &size_bytes) == 0 && size_bytes > 0;
}

static struct connection *next_to_displace(const struct connections *all)
{
    int64_t latest_us = clock_now_us() - GRACE_US;
    struct connection *connection;
    TAILQ_FOREACH (connection, &all->idle, in_line)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): freeing one takes it out of the line. */
        if (connection->opened_us <= latest_us && !has_unread_input(connection))
            break;
    return connection;
}

/* With none idle there is nothing to wait for, and a newcomer is told so. */
static void pause_unless_there_is_room(struct connections *all)
{
    if (all->count < all->most || TAILQ_EMPTY(&all->idle) || next_to_displace(all))
        return;
    for (size_t i = 0; i < all->listener_count; i++)
        evconnlistener_disable(all->listeners[i]);
    evtimer_add(all->resuming, &(struct timeval){.tv_usec = GRACE_US / 4});
}

static void resume_accepting(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    struct connections *all = context;
    for (size_t i = 0; i < all->listener_count; i++)
        evconnlistener_enable(all->listeners[i]);
    pause_unless_there_is_room(all);
}

static void reconsider_pause(struct connections *all)
{
    if (evtimer_pending(all->resuming, NULL))
        event_active(all->resuming, EV_TIMEOUT, 0);
}

/* ---- Ending */

static void free_connection(struct connection *connection)
{
    struct connections *all = connection->all;
    TAILQ_REMOVE(connection->request ? &all->busy : &all->idle, connection, in_line);
    all->count--;
    all->held_bytes -= connection->counted_bytes;
    event_free(connection->deadline);
    free(connection);
    reconsider_pause(all);
}

static void on_closed(struct evhttp_connection *link, void *context)
{
    (void)link;
    struct connection *connection = context;
    struct exchange *exchange = connection->exchange;
    /* libevent leaves an unanswered request to us when the connection fails under it. */
    if (connection->request && !evhttp_request_get_connection(connection->request))
        evhttp_request_free(connection->request);
    evbuffer_remove_cb(bufferevent_get_input(connection->channel), on_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->channel), on_output, connection);
    connection->all->by_socket[connection_socket(connection)] = NULL;
    free_connection(connection);
    if (exchange) {
        exchange->connection = NULL;
        exchange->hung_up = true;
        if (exchange->on_hang_up)
            exchange->on_hang_up(exchange->hang_up_context);
    }
}

static void hang_up(struct connection *connection)
{
    if (connection->link) {
        evhttp_connection_free(connection->link);
        return;
    }
    int socket = event_get_fd(connection->discarding);
    event_free(connection->discarding);
    close(socket);
    free_connection(connection);
}

void connection_drop(struct connection *connection)
{
    shutdown(connection_socket(connection), SHUT_RDWR);
    attend_to(connection);
}

/* ---- Refusing a request that is not whole */

static struct connection *connection_new(struct connections *all);

static void discard(evutil_socket_t socket, short what, void *connection)
{
    (void)what;
    char unwanted[SHARE_BYTES];
    ssize_t got = recv(socket, unwanted, sizeof unwanted, 0);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
        hang_up(connection);
}

/* Most clients read no reply until they have sent everything, and would lose it to a reset. So the
 * socket outlives libevent's connection and its buffers. */
static void linger(struct connection *connection)
{
    struct connections *all = connection->all;
    int socket = fcntl(connection_socket(connection), F_DUPFD_CLOEXEC, 0);
    bufferevent_disable(connection->channel, EV_READ | EV_WRITE);
    hang_up(connection);
    if (socket < 0)
        return;
    shutdown(socket, SHUT_WR);
    struct connection *refused = connection_new(all);
    refused->discarding = event_new(all->events, socket, EV_READ | EV_PERSIST, discard, refused);
    event_add(refused->discarding, NULL);
    evtimer_add(refused->deadline, &all->timeout);
}

static void refuse(struct connection *connection, int status, const struct error *err)
{
    struct buffer body = {0}, reply = {0};
    json_t *value = openai_error(err, status);
    json_append(&body, value);
    json_decref(value);
    buffer_printf(&reply,
                  "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                  "Connection: close\r\n%s\r\n%s",
                  status, body.length, status == 429 ? "Retry-After: 1\r\n" : "",
                  buffer_text(&body));
    /* It fits the socket's buffer, unless the client has left earlier replies unread. */
    send(connection_socket(connection), reply.data, reply.length, MSG_NOSIGNAL);
    buffer_free(&body);
    buffer_free(&reply);
    linger(connection);
}

static void refuse_unreadable(struct connection *connection, int status)
{
    struct error err;
    if (status == HTTP_ENTITYTOOLARGE)
        error_set(&err, ERR_TOO_LARGE, "",
                  "the request's body is larger than %s, or its chunks are malformed",
                  size_text(HTTP_MAX_BODY_BYTES).text);
    else if (status == HTTP_BADREQUEST)
        error_set(&err, ERR_INVALID, "",
                  "the request is not valid HTTP, or its headers are larger than %s",
                  size_text(HTTP_MAX_HEADER_BYTES).text);
    else
        error_set(&err, ERR_UNSUPPORTED, "", "the request's %s is not supported",
                  status == HTTP_EXPECTATIONFAILED ? "Expect header" : "method");
    refuse(connection, status, &err);
}

static struct connection *largest_of(const struct line *line, struct connection *largest)
{
    struct connection *connection;
    TAILQ_FOREACH (connection, line, in_line)
        if (connection->counted_bytes > (largest ? largest->counted_bytes : SHARE_BYTES))
            largest = connection;
    return largest;
}

static void shed(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    struct connections *all = context;
    if (all->held_bytes <= all->budget_bytes)
        return;
    struct connection *largest = largest_of(&all->busy, largest_of(&all->idle, NULL));
    if (!largest)
        return;
    struct error err;
    error_set(&err, ERR_OVERLOADED, "",
              "requests and unread replies take more than %s (--client-memory), and this client "
              "has the most under way, %s; retry later",
              size_text(all->budget_bytes).text, size_text(largest->counted_bytes).text);
    log_warning("turned a client away: %s", err.message);
    if (largest->request)
        hang_up(largest);
    else
        refuse(largest, http_status_of(err.code), &err);
    event_active(all->shedding, EV_TIMEOUT, 0); /* One may not be enough. */
}

/* ---- Accepting */

/* libevent 2.1 announces a connection only by asking for its channel. Once it has set the channel
 * up, the argument of the channel's callbacks is the connection. False if it has given up. */
static bool adopt(struct connection *connection)
{
    struct connections *all = connection->all;
    void *link = NULL;
    bufferevent_getcb(connection->channel, NULL, NULL, NULL, &link);
    bufferevent_decref(connection->channel);
    if (!link) {
        free_connection(connection);
        return false;
    }
    connection->link = link;
    size_t socket = connection_socket(connection);
    all->by_socket =
        array_reserve(all->by_socket, &all->socket_capacity, socket + 1, sizeof *all->by_socket);
    all->by_socket[socket] = connection;
    evhttp_connection_set_closecb(link, on_closed, connection);
    evbuffer_add_cb(bufferevent_get_input(connection->channel), on_input, connection);
    evbuffer_add_cb(bufferevent_get_output(connection->channel), on_output, connection);
    bufferevent_set_timeouts(connection->channel, NULL, &all->timeout);
    /* libevent's own 16 KiB for each turn is less than a turn may add to a stream. */
    bufferevent_set_max_single_write(connection->channel, HTTP_MAX_UNSENT_BYTES);
    evtimer_add(connection->deadline, &all->timeout);
    return true;
}

static bool is_new(const struct connection *connection)
{
    return connection->channel && !connection->link;
}

static void welcome(struct connection *connection)
{
    struct connections *all = connection->all;
    if (!adopt(connection) || all->count <= all->most)
        return;
    struct error err;
    error_set(&err, ERR_OVERLOADED, "",
              "%llu connections have a request under way, which is all that --client-memory and "
              "the limit on open files allow; retry later",
              (unsigned long long)all->most);
    refuse(connection, http_status_of(err.code), &err);
}

static void on_deadline(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    struct connection *connection = context;
    int status = connection->link ? status_of_own_refusal(connection) : 0;
    if (connection->received_bytes > MAX_REQUEST_BYTES)
        status = HTTP_ENTITYTOOLARGE;
    if (is_new(connection))
        welcome(connection);
    else if (status)
        refuse_unreadable(connection, status);
    else
        hang_up(connection);
}

static struct connection *connection_new(struct connections *all)
{
    struct connection *connection = xcalloc(1, sizeof *connection);
    connection->all = all;
    connection->opened_us = clock_now_us();
    connection->deadline = evtimer_new(all->events, on_deadline, connection);
    TAILQ_INSERT_TAIL(&all->idle, connection, in_line);
    all->count++;
    return connection;
}

static struct bufferevent *on_accept(struct event_base *events, void *context)
{
    struct connections *all = context;
    for (struct connection *oldest; all->count >= all->most && (oldest = next_to_displace(all));) {
        if (!is_new(oldest) || adopt(oldest))
            hang_up(oldest);
    }
    struct connection *connection = connection_new(all);
    connection->channel = bufferevent_socket_new(events, -1, 0);
    bufferevent_incref(connection->channel);
    attend_to(connection); /* and so before its first request */
    pause_unless_there_is_room(all);
    return connection->channel;
}

static void resume_listener(evutil_socket_t unused, short what, void *listener)
{
    (void)unused, (void)what;
    evconnlistener_enable(listener);
}

/* Out of descriptors, the socket stays readable, and the loop would spin on it. */
static void on_accept_error(struct evconnlistener *listener, void *context)
{
    (void)context;
    log_warning("cannot accept a connection: %s", strerror(errno));
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_listener, listener,
                    &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
}

void connections_accept_from(struct connections *all, int socket)
{
    struct evconnlistener *listener = evconnlistener_new(
        all->events, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, socket);
    evconnlistener_set_error_cb(listener, on_accept_error);
    evhttp_bind_listener(all->server, listener);
    assert(all->listener_count < MOST_LISTENERS);
    all->listeners[all->listener_count++] = listener;
}

/* ---- Requests */

int connection_socket(const struct connection *connection)
{
    return bufferevent_getfd(connection->channel);
}

/* libevent stops reading until the reply starts, and would miss a hang-up. Reading on with no
 * callback for the data, as it does itself during a reply, shows both an end and a reset. */
static void watch_for_hang_up(struct bufferevent *channel)
{
    bufferevent_data_cb on_written;
    bufferevent_event_cb on_event;
    void *link;
    bufferevent_getcb(channel, NULL, &on_written, &on_event, &link);
    bufferevent_setcb(channel, NULL, on_written, on_event, link);
    bufferevent_setwatermark(channel, EV_READ, 0, SHARE_BYTES);
    bufferevent_enable(channel, EV_READ);
}

static void on_reply_sent(struct evhttp_request *request, void *context)
{
    (void)request;
    struct connection *connection = context;
    struct connections *all = connection->all;
    connection->request = NULL;
    TAILQ_REMOVE(&all->busy, connection, in_line);
    TAILQ_INSERT_TAIL(&all->idle, connection, in_line);
    bufferevent_setwatermark(connection->channel, EV_READ, 0, 0);
    evtimer_add(connection->deadline, &all->timeout);
}

struct connection *connections_take_request(struct connections *all, struct evhttp_request *request)
{
    struct bufferevent *channel =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    struct connection *connection = all->by_socket[bufferevent_getfd(channel)];
    connection->request = request;
    TAILQ_REMOVE(&all->idle, connection, in_line);
    TAILQ_INSERT_TAIL(&all->busy, connection, in_line);
    evtimer_del(connection->deadline);
    reconsider_pause(all);
    watch_for_hang_up(channel);
    /* Kept open, it could be displaced just as its client sends more. */
    if (all->count >= all->most)
        evhttp_add_header(evhttp_request_get_output_headers(request), "Connection", "close");
    evhttp_request_set_on_complete_cb(request, on_reply_sent, connection);

    connection->received_bytes = evbuffer_get_length(bufferevent_get_input(channel));
    recount(connection);
    all->held_bytes += evbuffer_get_length(evhttp_request_get_input_buffer(request));
    return connection;
}

void connections_release_body(struct connections *all, uint64_t size_bytes)
{
    all->held_bytes -= size_bytes;
}

bool connections_owe_replies(const struct connections *all)
{
    return !TAILQ_EMPTY(&all->busy);
}

/* ---- All of them */

void connections_limit_memory(struct connections *all, uint64_t size_bytes)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    uint64_t descriptors = limit.rlim_cur - MIN(SPARE_DESCRIPTORS, limit.rlim_cur / 2);
    all->most = MIN(descriptors, size_bytes / SHARE_BYTES);
    all->budget_bytes = size_bytes;
}

struct connections *connections_new(struct event_base *events, struct evhttp *server,
                                    int64_t timeout_us)
{
    struct connections *all = xmalloc(sizeof *all);
    *all = (struct connections){
        .events = events,
        .server = server,
        .timeout = {timeout_us / 1000000, timeout_us % 1000000},
        .shedding = evtimer_new(events, shed, all),
        .resuming = evtimer_new(events, resume_accepting, all),
    };
    connections_limit_memory(all, UINT64_MAX);
    TAILQ_INIT(&all->idle);
    TAILQ_INIT(&all->busy);
    evhttp_set_bevcb(server, on_accept, all);
    evhttp_set_max_body_size(server, HTTP_MAX_BODY_BYTES);
    evhttp_set_max_headers_size(server, HTTP_MAX_HEADER_BYTES);
    return all;
}

void connections_free(struct connections *all)
{
    for (struct connection *left = TAILQ_FIRST(&all->idle), *next; left; left = next) {
        next = TAILQ_NEXT(left, in_line);
        if (!is_new(left) || adopt(left))
            hang_up(left);
    }
    event_free(all->shedding);
    event_free(all->resuming);
    free(all->by_socket);
    free(all);
}
