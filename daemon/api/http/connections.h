/* connections.h - the clients' connections, and the time and memory that they may take.
 *
 * One budget covers all of them: the bytes of requests until they are answered, and of replies
 * until they are sent. Past it, the client that has the most half sent or unread is turned away, so
 * one that stalls costs the others nothing. Small requests always pass, so the number of
 * connections has a limit too: a newcomer displaces the one that has gone longest without a
 * request, once that has had a moment to send one.
 *
 * This is http.c's lower half. Every byte passes through the connection's bufferevent, which under
 * TLS is tls.h's. A handshake is then the start of the first request, and has the same deadline.
 * Everything here belongs to the event loop's thread.
 */
#pragma once

#include <stdint.h>
#include <sys/queue.h>

#include "api/http/reader.h"

struct event_base;
struct tls;

enum connection_state {
    CONNECTION_READING,   /* a request, or waiting for one */
    CONNECTION_ANSWERING, /* the request is whole, and its reply is being made */
    CONNECTION_SENDING,   /* the rest of a reply that has ended */
    CONNECTION_LEAVING,   /* it takes no more requests, and what arrives is discarded */
};

struct connection {
    struct http_reader request;
    bool closes;               /* after this reply; http.c may set it before the reply starts */
    struct exchange *exchange; /* http.c's */

    /* The rest is private. */
    struct connections *all;
    enum connection_state state;
    struct bufferevent *channel;
    struct event *deadline; /* the connection is closed when it fires */
    int64_t opened_us;
    uint64_t counted_bytes; /* its part of the budget */
    bool has_ended_input;
    bool has_failed;
    TAILQ_ENTRY(connection) in_queue;
};

/* What http.c does for a connection. None is called from inside a function of this file, other than
 * connections_free. */
struct connection_hooks {
    /* The request is whole. Its body counts until it is released. */
    void (*answer)(struct connection *connection, void *context);

    /* Sends the whole reply to a request that never became whole. */
    void (*refuse)(struct connection *connection, int status, const struct error *err,
                   void *context);

    /* The connection is gone, and this was its exchange. */
    void (*hung_up)(struct exchange *exchange);
    void *context;
};

struct connections *connections_new(struct event_base *events, int64_t timeout_us,
                                    struct connection_hooks hooks);
void connections_limit_memory(struct connections *all, uint64_t size_bytes);

/* Stops listening, and hangs up on the clients. */
void connections_free(struct connections *all);

/* Takes a listening socket. `tls` is borrowed, and NULL for plain HTTP. */
void connections_accept_from(struct connections *all, int socket, struct tls *tls);

bool connections_owe_replies(const struct connections *all);
void connections_release_body(struct connections *all, uint64_t size_bytes);

/* Queues the bytes. */
void connection_send(struct connection *connection, const void *bytes, size_t size_bytes);

/* Once what is queued has been sent, the connection reads the next request or closes. */
void connection_end_reply(struct connection *connection);

uint64_t connection_unsent_bytes(const struct connection *connection);
int connection_socket(const struct connection *connection);

/* Sends nothing more, and closes the connection once the caller has returned to the loop. */
void connection_drop(struct connection *connection);
