/* sockets.h - the listening sockets. Both kinds are non-blocking and closed on exec. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

#define NO_GROUP ((gid_t)-1)

/* Mode 0660, owned by `group` unless that is NO_GROUP. A socket that a dead process left at the
 * path is replaced; a live one, or any other kind of file, is ERR_CONFLICT. */
bool socket_listen_unix(const char *path, gid_t group, int *out, struct error *err);

/* HOST:PORT or [IPV6]:PORT; port 0 picks a free one. With `loopback_only`, any other address is
 * ERR_FORBIDDEN. */
bool socket_listen_tcp(const char *address, bool loopback_only, int *out, struct error *err);

/* The HOST:PORT that a TCP socket is bound to; the caller frees it. */
char *socket_address(int socket);
