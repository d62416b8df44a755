/* tls.h - the certificate, and connections that are encrypted with it, through OpenSSL.
 *
 * A connection keeps the certificate that it began with, so a reload drops none. Everything here
 * belongs to the event loop's thread.
 */
#pragma once

#include <stdbool.h>

#include "base/error.h"

struct bufferevent;
struct event_base;

/* The texts are borrowed. */
struct tls_settings {
    char *certificate_path; /* PEM: the server's certificate, and then its chain */
    char *key_path;         /* NULL if the key is in that file too */
    char *ciphers;          /* for TLS 1.2; NULL leaves OpenSSL's */
    bool follows_files;     /* reloads by itself when they change */
};

struct tls *tls_new(struct event_base *events, struct tls_settings settings, struct error *err);
void tls_free(struct tls *tls);

/* Reads the files again, and logs the outcome. If they are bad, the old certificate stays. */
void tls_reload(struct tls *tls);

/* A bufferevent that starts with the handshake. It reports the end of that as BEV_EVENT_CONNECTED,
 * and holds back until then what is written to it. */
struct bufferevent *tls_accept(struct tls *tls, int socket);

/* The rest take any bufferevent, and do nothing for one without TLS. */

/* Whether the client's first message of the handshake has been answered. */
bool tls_has_greeted(struct bufferevent *channel);

/* Tells the client that nothing was cut off. Not for a channel that has reported an error. */
void tls_end_output(struct bufferevent *channel);

/* Logs why the channel has reported an error. */
void tls_log_failure(struct bufferevent *channel);

/* Before bufferevent_free: leaves the socket for the caller to close. */
void tls_give_up_socket(struct bufferevent *channel);
