/* progress.h - how far a long transfer has come, on standard error.
 *
 * A terminal gets a bar that is redrawn in place. Work that ends quickly shows nothing.
 * One thread uses a display at a time.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What to do when standard error is not a terminal. */
enum progress_fallback {
    PROGRESS_SILENT,
    PROGRESS_LOG, /* a log line every few seconds */
};

struct progress {
    const char *label; /* borrowed */
    enum progress_fallback fallback;
    bool on_terminal;
    bool bar_drawn;
    int64_t started_us; /* 0 until the first report */
    int64_t due_us;
    uint64_t started_bytes;
};

struct progress progress_start(const char *label, enum progress_fallback fallback);

/* Cheap enough to call for every chunk. `context` is the struct progress, untyped so that this can
 * be a callback. */
void progress_report(void *context, uint64_t done_bytes, uint64_t total_bytes);

/* Erases the bar. Call it after a failure too. */
void progress_finish(struct progress *progress);
