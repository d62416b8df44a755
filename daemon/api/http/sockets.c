#include "api/http/sockets.h"

#include <errno.h>
#include <libgen.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/memory.h"

#define STREAM (SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC)
#define BACKLOG 65535 /* the kernel lowers it to net.core.somaxconn */

/* ---- Unix */

static bool remove_if_stale(const struct sockaddr_un *address, struct error *err)
{
    const char *path = address->sun_path;
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    if (!S_ISSOCK(status.st_mode))
        return fail(err, ERR_CONFLICT, "%s exists and is not a socket", path);

    int probe = socket(AF_UNIX, STREAM, 0);
    if (probe < 0)
        return fail_errno(err, "create a socket");
    bool stale = connect(probe, (const struct sockaddr *)address, sizeof *address) != 0 &&
                 errno == ECONNREFUSED;
    close(probe);
    if (!stale)
        return fail(err, ERR_CONFLICT, "%s is in use by another process", path);
    return unlink(path) == 0 || fail_errno(err, "remove the stale socket %s", path);
}

/* Others may pass through it to the socket, whose own mode decides who connects. */
static bool create_socket_folder(const char *path, struct error *err)
{
    mode_t before = umask(S_IRGRP | S_IWGRP | S_IROTH | S_IWOTH);
    bool ok = folder_create(path, err);
    umask(before);
    return ok;
}

bool socket_listen_unix(const char *path, gid_t group, int *out, struct error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return fail(err, ERR_INVALID, "a socket's path can have at most %zu bytes, and %s has %zu",
                    sizeof address.sun_path - 1, path, strlen(path));
    memcpy(address.sun_path, path, strlen(path));
    struct sockaddr_un scratch = address;
    if (!create_socket_folder(dirname(scratch.sun_path), err) || !remove_if_stale(&address, err))
        return false;

    int listener = socket(AF_UNIX, STREAM, 0);
    if (listener < 0)
        return fail_errno(err, "create a socket");
    /* Nobody can connect before listen(), so the mode is right from the first moment. */
    if (bind(listener, (struct sockaddr *)&address, sizeof address) != 0 ||
        chown(path, (uid_t)-1, group) != 0 || chmod(path, 0660) != 0 ||
        listen(listener, BACKLOG) != 0) {
        error_set_errno(err, "listen on %s", path);
        close(listener);
        return false;
    }
    *out = listener;
    return true;
}

/* ---- TCP */

static bool resolve(const char *address, struct addrinfo **out, struct error *err)
{
    const char *colon = strrchr(address, ':');
    const char *port = colon ? colon + 1 : "";
    if (colon == address || !*port || port[strspn(port, "0123456789")] ||
        strtoul(port, NULL, 10) > 65535)
        return fail(err, ERR_INVALID, "'%s' is not HOST:PORT, such as 127.0.0.1:8000", address);

    bool bracketed = address[0] == '[' && colon[-1] == ']';
    char *host = xmemdup(address + bracketed, colon - address - (bracketed ? 2 : 0));
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int status = getaddrinfo(host, port, &hints, out);
    free(host);
    return status == 0 || fail(err, ERR_INVALID, "%s: %s", address, gai_strerror(status));
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

static bool listen_at(const struct addrinfo *found, const char *address, int *out,
                      struct error *err)
{
    int listener = socket(found->ai_family, STREAM, 0), on = 1;
    if (listener < 0)
        return fail_errno(err, "create a socket for %s", address);
    /* Connections inherit TCP_NODELAY, without which a token could wait for the next. */
    if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        bind(listener, found->ai_addr, found->ai_addrlen) != 0 || listen(listener, BACKLOG) != 0) {
        error_set_errno(err, "listen on %s", address);
        close(listener);
        return false;
    }
    *out = listener;
    return true;
}

bool socket_listen_tcp(const char *address, bool loopback_only, int *out, struct error *err)
{
    struct addrinfo *found;
    if (!resolve(address, &found, err))
        return false;
    bool ok = loopback_only && !is_loopback(found->ai_addr)
                  ? fail(err, ERR_FORBIDDEN, "%s can be reached from other machines", address)
                  : listen_at(found, address, out, err);
    freeaddrinfo(found);
    return ok;
}

char *socket_address(int socket)
{
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    char host[NI_MAXHOST] = "?", port[NI_MAXSERV] = "?";
    if (getsockname(socket, (struct sockaddr *)&address, &length) == 0)
        getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    return xasprintf(address.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
}
