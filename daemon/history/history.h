/* history.h - what happened and how long it took, kept across restarts.
 *
 * Recording never waits for the disk: records queue in memory and a thread writes them in batches.
 * The queue and the tables are bounded; the oldest rows go first. Any thread may call in, and the
 * recording functions accept a NULL history. Times named *_ms are clock_wall_ms.
 *
 * The exception is the event of a change, whose caller has just waited for the disk anyway. It gets
 * the thread's actor, goes to the log too, and is written before the call returns.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "adapters/content.h"
#include "adapters/store/store.h"
#include "base/error.h"
#include "base/json/json.h"

struct history;

bool history_open(struct store *store, struct history **out, struct error *err);

/* Writes what is queued. NULL is allowed. */
void history_close(struct history *history);

/* ---- Events */

enum event_kind {
    EVENT_LOAD,    /* up a tier */
    EVENT_EVICT,   /* down a tier */
    EVENT_IMPORT,  /* this and the next three are changes */
    EVENT_PROMOTE, /* a rollback and a canary too */
    EVENT_REMOVE,
    EVENT_CHANGE, /* pin, disable, rebase, a setting, a key */
    EVENT_WORKER, /* started, died, restarted */
    EVENT_DAEMON, /* started, stopped */
    EVENT_FAILURE,
};

/* The message is a sentence with the cause: "Evicted from cuda:0 to make room for sql@2". `content`
 * and `device` may be NULL. */
void history_event(struct history *history, enum event_kind kind, const struct content *content,
                   const char *device, const char *format, ...)
    __attribute__((format(printf, 5, 6)));

/* The same for what concerns a name rather than content. */
void history_name_event(struct history *history, enum event_kind kind, const char *name,
                        const char *format, ...) __attribute__((format(printf, 4, 5)));

/* ---- Swaps, memory and usage */

enum swap_stage {
    SWAP_DISK_TO_HOST, /* the host cache records these itself */
    SWAP_HOST_TO_DEVICE,
    SWAP_STAGE_COUNT,
};

/* "disk_to_host", "host_to_device". */
const char *swap_stage_name(enum swap_stage stage);

void history_swap(struct history *history, enum swap_stage stage, const struct content *content,
                  const char *device, int64_t duration_us);

/* In bytes. At about one a second for each device, the table keeps some hours of them. */
struct memory_sample {
    uint64_t adapters, kv, cached, free;
};

void history_memory(struct history *history, const char *device, struct memory_sample sample);

/* Sums over requests. */
struct usage {
    uint64_t requests;
    uint64_t errors;
    uint64_t prompt_tokens;
    uint64_t output_tokens;
    uint64_t first_token_us;
    uint64_t duration_us;
    int64_t last_used_ms; /* 0 for never; ignored when recording */
};

/* Adds a finished request, with requests = 1, to NAME@NUMBER. Call it for each term of a mix. */
void history_request(struct history *history, const char *name, uint32_t number,
                     struct usage usage);

/* Free what memory holds about something that has left the catalog. The name's sum stays. */
void history_forget_version(struct history *history, const char *name, uint32_t number);
void history_forget_content(struct history *history, const struct digest *content);

/* ---- Queries from memory, cheap enough for every row of a listing */

/* Number 0 gives the sum over the name's versions, past ones included. */
struct usage history_usage(struct history *history, const char *name, uint32_t number);

/* Negative if there has been none. */
int64_t history_last_swap_us(struct history *history, const struct content *content,
                             enum swap_stage stage);

/* ---- Queries that read the database. They see all that was recorded before the call, and they
 * block, so make them off the event loop. Each returns new JSON, or NULL with `err`. */

struct event_filter {
    int64_t after_id;            /* the first events after this one; 0 for the newest */
    const char *name;            /* with a name or a digest, only events that match either */
    const struct digest *digest; /* both may be NULL */
    uint32_t limit;
};

/* Oldest first: [{"id", "time_ms", "kind", "subject", "digest", "device", "actor", "message"}] */
json_t *history_events(struct history *history, struct event_filter filter, struct error *err);

/* One stage over the last `window_ms`, or all that is kept if that is 0; of one version, or of all
 * if NULL. A percentile of no samples is null.
 *   {"count", "bytes", "p50_ms", "p99_ms", "max_ms",
 *    "histogram": [{"le_ms", "count"}],     powers of two, up to the slowest
 *    "trend_p99_ms": [...],                 the window in `slices` parts, oldest first
 *    "slowest": [{"time_ms", "subject", "device", "bytes", "ms"}]} */
json_t *history_swaps(struct history *history, enum swap_stage stage, const struct content *content,
                      int64_t window_ms, uint32_t slices, struct error *err);

/* Oldest first, at most one for each device and `step_ms`:
 * [{"time_ms", "device", "adapters", "kv", "cached", "free"}] */
json_t *history_memory_samples(struct history *history, int64_t window_ms, int64_t step_ms,
                               struct error *err);
