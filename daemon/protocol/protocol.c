#include "protocol/protocol.h"

#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/socket.h>

#include "base/os/clock.h"
#include "base/size.h"

/* Several times what lorad takes to plan its largest step. */
#define COMMAND_POLL_US 1000

bool protocol_send(int socket, const void *message, size_t size_bytes, struct error *err)
{
    while (send(socket, message, size_bytes, MSG_NOSIGNAL) < 0)
        if (errno != EINTR)
            return fail(err, ERR_UNAVAILABLE, "the worker's socket failed: %s", strerror(errno));
    return true;
}

bool protocol_receive(int socket, void *message, size_t size_bytes, struct error *err)
{
    ssize_t got = 0;
    do
        got = recv(socket, message, size_bytes, MSG_TRUNC);
    while (got < 0 && errno == EINTR);
    if (got <= 0)
        return fail(err, ERR_UNAVAILABLE, "the worker's socket closed");
    if ((size_t)got != size_bytes)
        return fail(err, ERR_INTERNAL, "lorad and its worker are from different builds");
    return true;
}

bool protocol_sleep(struct pollfd *sources, nfds_t count, int64_t until_us)
{
    int64_t now_us = clock_now_us();
    int64_t left_us = MAX(until_us - now_us, 0);
    struct timespec left = {left_us / 1000000, left_us % 1000000 * 1000};
    return ppoll(sources, count, &left, NULL) > 0;
}

bool protocol_poll(struct pollfd *sources, nfds_t count, int64_t until_us)
{
    while (poll(sources, count, 0) <= 0) {
        if (clock_now_us() >= until_us)
            return false;
        sched_yield(); /* The sender may be waiting for this very core. */
    }
    return true;
}

void protocol_expect_command(const struct worker_setup *setup)
{
    struct pollfd command = {.fd = WORKER_STEP_SOCKET, .events = POLLIN};
    if (setup->polls)
        protocol_poll(&command, 1, clock_now_us() + COMMAND_POLL_US);
}
