#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "base/text/utf8.h"

/* A reader that takes nothing for this long loses lines, so that it can't stop the writer. */
#define PATIENCE_MS 1000

static enum log_level lowest_level = LEVEL_INFO;
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
static unsigned long dropped_lines; /* since the last that was written whole */

void log_set_level(enum log_level level)
{
    lowest_level = level;
}

/* A pipe that polls as ready takes PIPE_BUF bytes without blocking, but a terminal may not. It is
 * opened anew, because O_NONBLOCK on the inherited descriptor would reach the shell. */
static int log_descriptor(void)
{
    static int descriptor = -1;
    if (descriptor < 0 && isatty(STDERR_FILENO))
        descriptor = open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (descriptor < 0)
        descriptor = STDERR_FILENO;
    return descriptor;
}

static bool send_text(const char *text, size_t length, int patience_ms)
{
    int64_t deadline_us = clock_now_us() + (int64_t)patience_ms * 1000;
    while (length > 0) {
        int ready = poll(&(struct pollfd){log_descriptor(), POLLOUT, 0}, 1, patience_ms);
        ssize_t sent = ready > 0 ? write(log_descriptor(), text, MIN(length, PIPE_BUF)) : ready;
        if (sent < 0 && (errno == EINTR || errno == EAGAIN) && clock_now_us() < deadline_us)
            continue;
        if (sent <= 0)
            return false;
        text += sent;
        length -= sent;
    }
    return true;
}

static void send_line(const struct buffer *line, const char *stamp)
{
    pthread_mutex_lock(&writing);
    if (dropped_lines) {
        char notice[160]; /* The last line may have been cut short. */
        snprintf(notice, sizeof notice,
                 "\n%s warning: dropped %lu lines that the log did not take\n", stamp,
                 dropped_lines);
        if (send_text(notice, strlen(notice), 0))
            dropped_lines = 0;
    }
    if (dropped_lines || !send_text(line->data, line->length, PATIENCE_MS))
        dropped_lines++;
    pthread_mutex_unlock(&writing);
}

void log_write(enum log_level level, const char *format, ...)
{
    static const char *const labels[] = {"debug", "info", "warning", "error"};
    if (level < lowest_level)
        return;

    char message[4096];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    int64_t now_ms = clock_wall_ms();
    time_t seconds = now_ms / 1000;
    struct tm parts;
    char stamp[40];
    size_t length = strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%S", gmtime_r(&seconds, &parts));
    snprintf(stamp + length, sizeof stamp - length, ".%03dZ", (int)(now_ms % 1000));

    struct buffer line = {0};
    buffer_printf(&line, "%s %s: ", stamp, labels[level]);
    utf8_append_escaped(&line, message, strlen(message));
    buffer_append_byte(&line, '\n');
    send_line(&line, stamp);
    buffer_free(&line);
}
