#include "api/http/connections.h"

#include <assert.h>
#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "api/http/http.h"
#include "api/http/tls.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/clock.h"

/* What a connection may hold whatever the others do. */
#define SHARE_BYTES (64 * KIB)

/* What is read of a client's next requests while it waits for a reply. */
#define AHEAD_BYTES (SHARE_BYTES / 2)

/* Left for files, downloads and workers. */
#define SPARE_DESCRIPTORS 256

#define ACCEPT_PAUSE_US 100000

/* A new connection has this long to send its request before another may displace it. */
#define GRACE_US 100000

/* One whose TLS handshake is under way needs round trips too. */
#define HANDSHAKE_GRACE_US 1000000

#define MOST_LISTENERS 2

TAILQ_HEAD(queue, connection);

struct listener {
    struct connections *all;
    struct evconnlistener *socket;
    struct tls *tls; /* or NULL */
};

struct connections {
    struct event_base *events;
    struct connection_hooks hooks;
    struct timeval timeout;
    struct queue idle; /* those without a whole request, oldest first */
    struct queue busy;
    uint64_t count;
    uint64_t most;
    uint64_t held_bytes;
    uint64_t budget_bytes;
    struct event *shedding;
    struct listener listeners[MOST_LISTENERS];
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
    uint64_t size_bytes = connection_unsent_bytes(connection) + connection->request.received_bytes +
                          evbuffer_get_length(bufferevent_get_input(connection->channel));
    all->held_bytes += size_bytes - connection->counted_bytes;
    if (size_bytes > MAX(connection->counted_bytes, SHARE_BYTES) &&
        all->held_bytes > all->budget_bytes)
        event_active(all->shedding, EV_TIMEOUT, 0);
    connection->counted_bytes = size_bytes;
}

static void on_output_change(struct evbuffer *output, const struct evbuffer_cb_info *change,
                             void *connection)
{
    (void)output, (void)change;
    recount(connection);
}

void connections_release_body(struct connections *all, uint64_t size_bytes)
{
    all->held_bytes -= size_bytes;
}

/* ---- States */

static struct queue *queue_of(const struct connection *connection)
{
    bool busy =
        connection->state == CONNECTION_ANSWERING || connection->state == CONNECTION_SENDING;
    return busy ? &connection->all->busy : &connection->all->idle;
}

/* It goes to the end of its queue. Only an idle one has a deadline. */
static void enter(struct connection *connection, enum connection_state state)
{
    TAILQ_REMOVE(queue_of(connection), connection, in_queue);
    connection->state = state;
    TAILQ_INSERT_TAIL(queue_of(connection), connection, in_queue);
    if (queue_of(connection) == &connection->all->idle)
        evtimer_add(connection->deadline, &connection->all->timeout);
    else
        evtimer_del(connection->deadline);
}

int connection_socket(const struct connection *connection)
{
    return bufferevent_getfd(connection->channel);
}

bool connections_owe_replies(const struct connections *all)
{
    return !TAILQ_EMPTY(&all->busy);
}

/* ---- Pausing the listeners. Newcomers wait in the kernel's backlog meanwhile. */

static bool has_unread_input(const struct connection *connection)
{
    int size_bytes = 0;
    return connection->state == CONNECTION_READING &&
           ioctl(connection_socket(connection), FIONREAD, &size_bytes) == 0 && size_bytes > 0;
}

static bool has_had_its_time(const struct connection *connection, int64_t now_us)
{
    int64_t age_us = now_us - connection->opened_us;
    return age_us >= (tls_has_greeted(connection->channel) ? HANDSHAKE_GRACE_US : GRACE_US);
}

static struct connection *next_to_displace(const struct connections *all)
{
    int64_t now_us = clock_now_us();
    struct connection *connection;
    TAILQ_FOREACH (connection, &all->idle, in_queue)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): freeing one takes it out of the queue. */
        if (has_had_its_time(connection, now_us) && !has_unread_input(connection))
            break;
    return connection;
}

static void pause_accepting(struct connections *all, int duration_us)
{
    for (size_t i = 0; i < all->listener_count; i++)
        evconnlistener_disable(all->listeners[i].socket);
    evtimer_add(all->resuming, &(struct timeval){.tv_usec = duration_us});
}

/* When no connection is idle, none can be displaced, so newcomers are accepted and refused. */
static void pause_unless_there_is_room(struct connections *all)
{
    if (all->count >= all->most && !TAILQ_EMPTY(&all->idle) && !next_to_displace(all))
        pause_accepting(all, GRACE_US / 4);
}

static void resume_accepting(evutil_socket_t unused, short what, void *context)
{
    (void)unused, (void)what;
    struct connections *all = context;
    for (size_t i = 0; i < all->listener_count; i++)
        evconnlistener_enable(all->listeners[i].socket);
    pause_unless_there_is_room(all);
}

static void reconsider_pause(struct connections *all)
{
    if (evtimer_pending(all->resuming, NULL))
        event_active(all->resuming, EV_TIMEOUT, 0);
}

/* ---- Ending */

static void end_output(struct connection *connection)
{
    tls_end_output(connection->channel);
    shutdown(connection_socket(connection), SHUT_WR);
}

/* Otherwise a stream that ends with its connection would look whole to the client. */
static bool has_cut_nothing_off(const struct connection *connection)
{
    return !connection->has_failed && connection->state != CONNECTION_ANSWERING &&
           connection_unsent_bytes(connection) == 0;
}

static void hang_up(struct connection *connection)
{
    struct connections *all = connection->all;
    struct exchange *exchange = connection->exchange;
    TAILQ_REMOVE(queue_of(connection), connection, in_queue);
    all->count--;
    all->held_bytes -= connection->counted_bytes;
    evbuffer_remove_cb(bufferevent_get_output(connection->channel), on_output_change, connection);
    if (has_cut_nothing_off(connection))
        tls_end_output(connection->channel);
    /* libevent would close it later, and a burst of newcomers could use up the descriptors first.
     */
    int socket = connection_socket(connection);
    bufferevent_disable(connection->channel, EV_READ | EV_WRITE);
    tls_give_up_socket(connection->channel);
    bufferevent_free(connection->channel);
    close(socket);
    event_free(connection->deadline);
    http_reader_reset(&connection->request);
    free(connection);
    reconsider_pause(all);
    if (exchange)
        all->hooks.hung_up(exchange);
}

static void on_deadline(evutil_socket_t unused, short what, void *connection)
{
    (void)unused, (void)what;
    hang_up(connection);
}

void connection_drop(struct connection *connection)
{
    bufferevent_disable(connection->channel, EV_READ | EV_WRITE);
    event_active(connection->deadline, EV_TIMEOUT, 0);
}

static void discard_input(struct connection *connection)
{
    struct evbuffer *input = bufferevent_get_input(connection->channel);
    evbuffer_drain(input, evbuffer_get_length(input));
    recount(connection);
}

/* Most clients read no reply until they have sent everything, and would lose it to a reset. So the
 * connection stays until the client closes it, its time is up or another needs its place. */
static void leave(struct connection *connection)
{
    connection->opened_us = clock_now_us();
    enter(connection, CONNECTION_LEAVING);
    http_reader_reset(&connection->request);
    discard_input(connection);
    bufferevent_enable(connection->channel, EV_READ);
}

static void refuse(struct connection *connection, int status, const struct error *err)
{
    connection->closes = true;
    connection->all->hooks.refuse(connection, status, err, connection->all->hooks.context);
    leave(connection);
}

static struct connection *largest_of(const struct queue *queue, struct connection *largest)
{
    struct connection *connection;
    TAILQ_FOREACH (connection, queue, in_queue)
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
    if (largest->state != CONNECTION_READING)
        hang_up(largest);
    else
        refuse(largest, http_status_of(err.code), &err);
    event_active(all->shedding, EV_TIMEOUT, 0); /* One may not be enough. */
}

/* ---- Requests and replies */

void connection_send(struct connection *connection, const void *bytes, size_t size_bytes)
{
    bufferevent_write(connection->channel, bytes, size_bytes);
}

static void take_request(struct connection *connection)
{
    struct connections *all = connection->all;
    enter(connection, CONNECTION_ANSWERING);
    reconsider_pause(all);
    /* At the limit, a kept connection could be displaced just as its client sends more. */
    connection->closes = !connection->request.keeps_alive || all->count >= all->most;
    connection->request.received_bytes = 0;
    recount(connection);
    all->held_bytes += connection->request.body.length;
    all->hooks.answer(connection, all->hooks.context);
}

static void read_request(struct connection *connection)
{
    static const char go_on[] = "HTTP/1.1 100 Continue\r\n\r\n";
    struct http_reader *request = &connection->request;
    struct evbuffer *input = bufferevent_get_input(connection->channel);
    for (size_t length;
         request->state == READING_GOES_ON && (length = evbuffer_get_length(input));) {
        const char *bytes = (const char *)evbuffer_pullup(input, -1);
        evbuffer_drain(input, http_reader_feed(request, bytes, length));
    }
    recount(connection);
    if (request->state == READING_IS_WHOLE) {
        take_request(connection);
    } else if (request->state == READING_REFUSED) {
        refuse(connection, request->status, &request->error);
    } else if (request->awaits_continue) {
        request->awaits_continue = false;
        connection_send(connection, go_on, strlen(go_on));
    }
}

/* Reading goes on during a reply, because that is what shows a hang-up. */
static void on_readable(struct bufferevent *channel, void *context)
{
    struct connection *connection = context;
    if (connection->state == CONNECTION_READING) {
        read_request(connection);
    } else if (connection->state == CONNECTION_LEAVING) {
        discard_input(connection);
    } else {
        recount(connection);
        if (evbuffer_get_length(bufferevent_get_input(channel)) >= AHEAD_BYTES)
            bufferevent_disable(channel, EV_READ);
    }
}

static void after_reply(struct connection *connection)
{
    bool has_input = evbuffer_get_length(bufferevent_get_input(connection->channel)) > 0;
    if (connection->has_ended_input || (connection->closes && !has_input)) {
        hang_up(connection);
    } else if (connection->closes) {
        leave(connection);
        end_output(connection);
    } else {
        enter(connection, CONNECTION_READING);
        http_reader_reset(&connection->request);
        bufferevent_enable(connection->channel, EV_READ);
        read_request(connection);
    }
}

static void on_sent(struct bufferevent *channel, void *context)
{
    (void)channel;
    struct connection *connection = context;
    if (connection_unsent_bytes(connection) > 0)
        return;
    if (connection->state == CONNECTION_SENDING)
        after_reply(connection);
    else if (connection->state == CONNECTION_LEAVING && connection->has_ended_input)
        hang_up(connection);
    else if (connection->state == CONNECTION_LEAVING)
        end_output(connection);
}

void connection_end_reply(struct connection *connection)
{
    connection->state = CONNECTION_SENDING;
    if (connection_unsent_bytes(connection) == 0)
        bufferevent_trigger(connection->channel, EV_WRITE, BEV_TRIG_DEFER_CALLBACKS);
}

/* A client that closes its side gives up a reply that is still being made, but gets a finished one.
 */
static void on_trouble(struct bufferevent *channel, short what, void *context)
{
    struct connection *connection = context;
    if (what == BEV_EVENT_CONNECTED) /* the end of a handshake */
        return;
    tls_log_failure(channel);
    bool is_finished =
        connection->state == CONNECTION_SENDING || connection->state == CONNECTION_LEAVING;
    connection->has_ended_input = what == (BEV_EVENT_READING | BEV_EVENT_EOF);
    connection->has_failed = !connection->has_ended_input;
    if (connection->has_failed || !is_finished || connection_unsent_bytes(connection) == 0)
        hang_up(connection);
    else
        bufferevent_enable(channel, EV_WRITE); /* Under TLS, the input's end stops the output. */
}

/* ---- Accepting */

/* Takes the channel and its socket. */
static struct connection *connection_new(struct connections *all, struct bufferevent *channel)
{
    struct connection *connection = xmalloc(sizeof *connection);
    *connection = (struct connection){
        .all = all,
        .channel = channel,
        .deadline = evtimer_new(all->events, on_deadline, connection),
        .opened_us = clock_now_us(),
    };
    http_reader_reset(&connection->request);
    TAILQ_INSERT_TAIL(&all->idle, connection, in_queue);
    all->count++;
    evtimer_add(connection->deadline, &all->timeout);

    evbuffer_add_cb(bufferevent_get_output(channel), on_output_change, connection);
    bufferevent_setcb(channel, on_readable, on_sent, on_trouble, connection);
    bufferevent_set_timeouts(channel, NULL, &all->timeout);
    /* libevent's own 16 KiB for each turn is less than a turn may add to a stream. */
    bufferevent_set_max_single_write(channel, HTTP_MAX_UNSENT_BYTES);
    bufferevent_enable(channel, EV_READ);
    return connection;
}

static void on_accept(struct evconnlistener *source, evutil_socket_t socket,
                      struct sockaddr *address, int address_bytes, void *context)
{
    (void)source, (void)address, (void)address_bytes;
    const struct listener *listener = context;
    struct connections *all = listener->all;
    for (struct connection *oldest; all->count >= all->most && (oldest = next_to_displace(all));)
        hang_up(oldest);
    struct connection *connection =
        connection_new(all, listener->tls ? tls_accept(listener->tls, socket)
                                          : bufferevent_socket_new(all->events, socket, 0));
    if (all->count > all->most) {
        struct error err;
        error_set(&err, ERR_OVERLOADED, "",
                  "%llu connections have a request under way, which is all that --client-memory "
                  "and the limit on open files allow; retry later",
                  (unsigned long long)all->most);
        refuse(connection, http_status_of(err.code), &err);
    }
    pause_unless_there_is_room(all);
}

/* Out of descriptors, the socket stays readable, and the loop would spin on it. */
static void on_accept_error(struct evconnlistener *source, void *context)
{
    (void)source;
    const struct listener *listener = context;
    log_warning("cannot accept a connection: %s", strerror(errno));
    pause_accepting(listener->all, ACCEPT_PAUSE_US);
}

void connections_accept_from(struct connections *all, int socket, struct tls *tls)
{
    assert(all->listener_count < MOST_LISTENERS);
    struct listener *listener = &all->listeners[all->listener_count++];
    *listener = (struct listener){all, .tls = tls};
    listener->socket = evconnlistener_new(all->events, on_accept, listener,
                                          LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, socket);
    evconnlistener_set_error_cb(listener->socket, on_accept_error);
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

struct connections *connections_new(struct event_base *events, int64_t timeout_us,
                                    struct connection_hooks hooks)
{
    struct connections *all = xmalloc(sizeof *all);
    *all = (struct connections){
        .events = events,
        .hooks = hooks,
        .timeout = {timeout_us / 1000000, timeout_us % 1000000},
        .shedding = evtimer_new(events, shed, all),
        .resuming = evtimer_new(events, resume_accepting, all),
    };
    connections_limit_memory(all, UINT64_MAX);
    TAILQ_INIT(&all->idle);
    TAILQ_INIT(&all->busy);
    return all;
}

static void hang_up_on_all(struct queue *queue)
{
    for (struct connection *left = TAILQ_FIRST(queue), *next; left; left = next) {
        next = TAILQ_NEXT(left, in_queue);
        hang_up(left);
    }
}

void connections_free(struct connections *all)
{
    for (size_t i = 0; i < all->listener_count; i++)
        evconnlistener_free(all->listeners[i].socket);
    hang_up_on_all(&all->busy);
    hang_up_on_all(&all->idle);
    event_free(all->shedding);
    event_free(all->resuming);
    free(all);
}
