#include "app/service_manager.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/os/environment.h"

/* At boot the manager's queue can be full for a moment. */
#define SEND_TIMEOUT_S 5

static bool send_state(const char *name, const char *state, struct error *err)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(name);
    if ((*name != '/' && *name != '@') || length >= sizeof address.sun_path)
        return fail(err, ERR_INVALID, "'%s' is not the address of a Unix socket", name);
    memcpy(address.sun_path, name, length);
    if (*name == '@')
        address.sun_path[0] = '\0'; /* an abstract socket */

    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0)
        return fail_errno(err, "create a socket");
    struct timeval limit = {.tv_sec = SEND_TIMEOUT_S};
    setsockopt(sender, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    bool ok = sendto(sender, state, strlen(state), 0, (struct sockaddr *)&address,
                     offsetof(struct sockaddr_un, sun_path) + length) >= 0 ||
              fail_errno(err, "send %s to %s", state, name);
    close(sender);
    return ok;
}

void service_manager_notify(const char *state)
{
    const char *name = variable("NOTIFY_SOCKET");
    struct error err;
    if (name && !send_state(name, state, &err))
        log_warning("NOTIFY_SOCKET: %s", err.message);
}
