/* engine.h - one device, or one group of shards, at work: its workers, its pool and its requests.
 *
 * Every function may be called from any thread, and only those that say so block. Listeners are
 * called from mailbox_deliver, never from inside these functions.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/digest.h"
#include "base/error.h"
#include "engine/mailbox.h"
#include "engine/request.h"
#include "engine/status.h"
#include "protocol/protocol.h"

struct engine;
struct history;
struct host_cache;
struct swap_latencies;

/* Copied, but for the three objects, which must outlive the engine, and `device_name`, which must
 * last until the end of its last request has been delivered. */
struct engine_config {
    const char *device_name; /* "cuda:0", for logs and the history */
    const char *worker_path;
    struct worker_setup setup;     /* shard 0's, whose device.shards is the number of workers */
    uint32_t ordinals[MAX_SHARDS]; /* each shard's device, when there are several shards */
    bool context_adjustable; /* lower setup's context to what the pool holds, rather than fail */
    struct mailbox *mailbox;
    struct host_cache *host_cache;
    struct history *history;
    double adapter_fraction;
    uint32_t prompt_tokens; /* as in struct memory_plan */
    int64_t step_timeout_us;
    uint32_t max_waiting;
    int64_t max_queue_us;  /* 0 for no limit */
    uint32_t draft_tokens; /* the most that a sequence guesses ahead in a step; 0 for none */

    /* Optional, and called through the mailbox. With it, the requests of a failed engine are not
     * ended, but left to handover.h. */
    command_listener *on_state_change;
    void *state_context;
};

enum engine_state {
    ENGINE_STARTING,
    ENGINE_READY,
    ENGINE_RESTARTING, /* requests are taken, and wait */
    ENGINE_FAILED,     /* no worker starts; if one ever did, the engine keeps trying */
    ENGINE_DRAINING,
};

/* ---- Life */

/* Returns at once, while the worker loads. */
struct engine *engine_start(const struct engine_config *config, struct error *err);

/* Blocks until the first worker is ready, or gives the reason why it never will be. A loop that
 * must not block watches engine_state leave ENGINE_STARTING instead. */
bool engine_wait_ready(struct engine *engine, struct error *err);

/* `reason` may be NULL. It is filled for every state but ENGINE_READY. */
enum engine_state engine_state(struct engine *engine, struct error *reason);

/* The most tokens in a prompt and its output. Final once the engine has been ready. */
uint32_t engine_context_length(struct engine *engine);

/* Refuses new requests from now on. Those already taken go on. */
void engine_drain(struct engine *engine);

/* Ends what is left with ERR_UNAVAILABLE, stops the worker and frees the engine. Blocks, and no
 * other call may be in progress. The last events are in the mailbox afterwards. NULL is allowed. */
void engine_stop(struct engine *engine);

/* ---- Requests */

/* Returns a ticket that is unique in the process, or 0 with no event to follow: ERR_INVALID with
 * the field, ERR_TOO_LARGE when it can never fit, ERR_OVERLOADED or ERR_UNAVAILABLE. */
uint64_t engine_submit(struct engine *engine, const struct request *request,
                       request_listener *listener, void *context, struct error *err);

/* The request still gets its one end, perhaps after more tokens. A stale ticket does nothing. */
void engine_cancel(struct engine *engine, uint64_t ticket);

/* On an operator's behalf. Returns how many requests had this id. */
uint32_t engine_cancel_id(struct engine *engine, const char *id);

/* ---- Commands */

enum engine_command_kind {
    ENGINE_PRELOAD,      /* done when the version is on the device */
    ENGINE_EVICT,        /* done when it is off, after its running requests; refused if pinned */
    ENGINE_PIN,          /* preload and keep; refused if a full-length request would not fit */
    ENGINE_UNPIN,        /* pins are not counted: one unpin undoes any number */
    ENGINE_SET_FRACTION, /* done when adapters are within it; refused below what is pinned */
};

struct engine_command {
    enum engine_command_kind kind;
    struct content *content; /* the engine takes its own reference */
    double fraction;
    int64_t timeout_us; /* then ERR_TIMEOUT: a pin is undone, an eviction or a fraction goes on */
};

/* The listener, unless NULL, is called exactly once. Commands given while the engine starts wait
 * for it, and their time runs from then. */
void engine_command(struct engine *engine, const struct engine_command *command,
                    command_listener *listener, void *context);

/* ---- Snapshots. None waits for a step. */

void engine_status(struct engine *engine, struct engine_status *out);

/* The same, with the samples in place of their percentiles. */
void engine_raw_status(struct engine *engine, struct engine_status *out,
                       struct swap_latencies *latencies);

struct memory_status engine_memory(struct engine *engine);

/* What idle versions with no role take of the pools of all shards. */
uint64_t engine_no_role_bytes(struct engine *engine);

/* False when the version is neither on the device nor on its way. */
bool engine_find_resident(struct engine *engine, const struct digest *digest,
                          struct resident_status *out);

/* The caller frees the arrays. Waiting requests come first, oldest first. */
struct resident_status *engine_list_residents(struct engine *engine, size_t *count);
struct request_status *engine_list_requests(struct engine *engine, size_t *count);
