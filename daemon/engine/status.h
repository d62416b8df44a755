/* status.h - what an engine tells about itself, as plain copies. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/digest.h"
#include "engine/request.h"
#include "kernels/config.h"

#define STATUS_NAME_BYTES 288

enum wait_cause {
    WAIT_NONE,
    WAIT_DISK_TO_HOST,
    WAIT_HOST_TO_DEVICE,
    WAIT_ADAPTER_CEILING,
    WAIT_KV_PAGES,
    WAIT_STEP_ROOM,
    WAIT_KEY_LIMIT,
    WAIT_WORKER_RESTART,
    WAIT_CAUSE_COUNT,
};

enum request_state {
    REQUEST_WAITING,
    REQUEST_PREFILL,
    REQUEST_DECODE,
};

enum resident_state {
    RESIDENT_WANTED,  /* asked for, and waiting for its turn or for room */
    RESIDENT_READING, /* disk to host */
    RESIDENT_COPYING, /* host to device */
    RESIDENT_READY,
    RESIDENT_DRAINING, /* on the device until its running requests end */
    RESIDENT_STATE_COUNT,
};

/* In the operator's words: "KV pages", "decode". */
const char *wait_cause_name(enum wait_cause cause);
const char *request_state_name(enum request_state state);

/* As JSON and the metrics have it: "full", "window" or "state". */
const char *cache_group_name(enum cache_group group);

/* Of all shards together. adapters + kv + cached + free == pool. */
struct memory_status {
    uint64_t pool_bytes;
    uint64_t adapter_bytes;
    uint64_t kv_bytes;
    uint64_t cached_bytes;
    uint64_t free_bytes;
    uint64_t ceiling_bytes;
    uint64_t pinned_bytes;
    uint64_t group_kv_bytes[CACHE_GROUPS]; /* these two divide kv and cached among the groups */
    uint64_t group_cached_bytes[CACHE_GROUPS];
};

struct engine_totals {
    uint64_t steps;
    uint64_t preemptions;
    uint64_t evictions;
    uint64_t cached_tokens;
    uint64_t prompt_tokens; /* cached ones included, and each once however often recomputed */
    uint64_t generated_tokens;
    uint64_t drafted_tokens;
    uint64_t accepted_tokens; /* of those */
    uint32_t max_step_tokens;
    uint32_t max_step_sequences;
    uint32_t max_step_adapters;
};

/* The count is of all time and the percentiles are of the latest thousand or so; 0 without any. */
struct latency_status {
    uint64_t count;
    int64_t p50_us;
    int64_t p99_us;
};

struct wait_status {
    uint32_t count;
    int64_t oldest_us;
};

struct engine_status {
    int pid; /* the first shard's worker, or 0 */
    uint32_t shards;
    int shard_pids[MAX_SHARDS];
    int64_t step_us;     /* all steps' time in the workers */
    int64_t exchange_us; /* the part that shards spent on their sums, where the back end knows it */
    uint32_t restarts;
    double adapter_fraction;
    struct memory_status memory;
    uint32_t running;
    uint32_t waiting;
    struct wait_status waits[WAIT_CAUSE_COUNT];
    struct latency_status swaps; /* both stages together */
    struct latency_status disk_to_host;
    struct latency_status host_to_device;
    struct engine_totals totals;
};

struct resident_status {
    struct digest digest;
    char name[STATUS_NAME_BYTES];
    enum resident_state state;
    bool pinned;
    uint64_t size_bytes;
    uint32_t leases;      /* running requests */
    uint32_t waiting;     /* waiting requests */
    int64_t last_swap_us; /* how long it took to arrive; 0 until it has */
    int64_t idle_us;
    uint64_t replicas[RESIDENT_STATE_COUNT]; /* those with a copy in each state; see replicas.h */
};

static inline bool resident_is_on_device(const struct resident_status *resident)
{
    return resident->state == RESIDENT_READY || resident->state == RESIDENT_DRAINING;
}

struct request_status {
    uint64_t ticket;
    uint32_t replica;
    char id[REQUEST_ID_BYTES];
    char tenant[TENANT_BYTES];
    uint32_t term_count;
    struct digest digest; /* of the first term; it and the name are empty for the base */
    char name[STATUS_NAME_BYTES];
    enum request_state state;
    enum wait_cause cause; /* also set for a running request that got no row in the last step */
    int64_t age_us;
    uint32_t prompt_tokens;
    uint32_t computed_tokens;
    uint32_t generated_tokens;
    uint32_t preemptions;
};

/* Adds all but the pid and the latencies. */
void status_add(struct engine_status *sum, const struct engine_status *status);

/* Orders request_status, for qsort. */
int waiting_first_then_oldest(const void *a, const void *b);
