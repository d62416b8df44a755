#include "base/cli/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/log.h"
#include "base/os/clock.h"
#include "base/size.h"
#include "base/text/utf8.h"

enum {
    REDRAW_US = 100000,
    LOG_US = 5000000,
    BAR_CELLS = 20,
};

#define ERASE_LINE "\r\x1b[K"

struct progress progress_start(const char *label, enum progress_fallback fallback)
{
    const char *terminal = getenv("TERM");
    bool dumb = terminal && strcmp(terminal, "dumb") == 0;
    return (struct progress){
        .label = label, .fallback = fallback, .on_terminal = isatty(STDERR_FILENO) && !dumb};
}

static size_t terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

static void draw_bar(const char *label, double fraction, const char *figures)
{
    struct buffer line = {0};
    buffer_append_byte(&line, '[');
    for (int cell = 1; cell <= BAR_CELLS; cell++)
        buffer_append_byte(&line, cell <= fraction * BAR_CELLS ? '#' : '.');
    buffer_printf(&line, "] %s  ", figures);
    utf8_append_escaped(&line, label, strlen(label));

    /* A line that wraps cannot be redrawn, so it is cut to the terminal's width. Counting bytes is
     * safe, since no character takes more cells than it has bytes. */
    size_t length = MIN(line.length, terminal_columns() - 1);
    while (!utf8_is_valid(line.data, length))
        length--;
    fprintf(stderr, ERASE_LINE "%.*s", (int)length, line.data);
    buffer_free(&line);
}

void progress_report(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    struct progress *progress = context;
    int64_t now_us = clock_now_us();
    int64_t interval_us = progress->on_terminal ? REDRAW_US : LOG_US;
    if (progress->started_us == 0) {
        progress->started_us = now_us;
        progress->started_bytes = done_bytes;
        progress->due_us = now_us + interval_us;
    }
    if (now_us < progress->due_us)
        return;
    progress->due_us = now_us + interval_us;

    uint64_t moved_bytes = done_bytes - MIN(done_bytes, progress->started_bytes);
    double bytes_per_second = 1e6 * (double)moved_bytes / (double)(now_us - progress->started_us);
    double fraction = done_bytes < total_bytes ? (double)done_bytes / (double)total_bytes : 1;
    char figures[96];
    snprintf(figures, sizeof figures, "%d%% of %s, %s/s", (int)(100 * fraction),
             size_text(total_bytes).text, size_text((uint64_t)bytes_per_second).text);

    if (progress->on_terminal) {
        draw_bar(progress->label, fraction, figures);
        progress->bar_drawn = true;
    } else if (progress->fallback == PROGRESS_LOG) {
        log_info("%s: %s", progress->label, figures);
    }
}

void progress_finish(struct progress *progress)
{
    if (progress->bar_drawn)
        fputs(ERASE_LINE, stderr);
    progress->bar_drawn = false;
}
