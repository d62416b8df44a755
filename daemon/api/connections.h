/* connections.h - the clients' connections, and the time and memory that they may take.
 *
 * One budget covers all of them: the bytes of requests until they are answered, and of replies
 * until they are sent. Past it, the client that has the most half sent or unread is turned away, so
 * one that stalls costs the others nothing. Small requests always pass, and for that the number of
 * connections is bounded: a newcomer displaces the one that has gone longest without a request,
 * once that has had a moment to send one.
 *
 * This is http.c's lower half. Everything here belongs to the event loop's thread.
 */
#pragma once

#include <stdint.h>
#include <sys/queue.h>

#include "api/http.h"

struct evhttp;
struct evhttp_request;

struct connection {
    struct connections *all;
    struct evhttp_request *request; /* from its arrival until its reply has been sent */
    struct exchange *exchange;      /* http.c's, which is told of a hang-up */

    struct bufferevent *channel;    /* NULL once refused */
    struct evhttp_connection *link; /* NULL until adopted, and once refused */
    int64_t opened_us;
    struct event *deadline;
    struct event *discarding; /* of what a refused client still sends */
    uint64_t received_bytes;  /* since the last whole request */
    uint64_t counted_bytes;   /* its part of the budget */
    TAILQ_ENTRY(connection) in_line;
};

struct connections *connections_new(struct event_base *events, struct evhttp *server,
                                    int64_t timeout_us);
void connections_limit_memory(struct connections *all, uint64_t size_bytes);

/* After evhttp_free, which hangs up on the clients. */
void connections_free(struct connections *all);

/* Takes a listening socket. */
void connections_accept_from(struct connections *all, int socket);

bool connections_owe_replies(const struct connections *all);

/* For a request that has just arrived whole. Its body counts until it is released. */
struct connection *connections_take_request(struct connections *all,
                                            struct evhttp_request *request);
void connections_release_body(struct connections *all, uint64_t size_bytes);

uint64_t connection_unsent_bytes(const struct connection *connection);
int connection_socket(const struct connection *connection);

/* Sends nothing more, and closes the connection once the caller has returned to the loop. */
void connection_drop(struct connection *connection);
