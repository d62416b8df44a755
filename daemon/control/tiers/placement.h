/* placement.h - where a version is and what is happening to it, from the engines and the host
 * cache.
 */
#pragma once

#include "adapters/catalog/catalog.h"
#include "adapters/host_cache/host_cache.h"
#include "base/table.h"
#include "engine/planning/layout.h"
#include "engine/replicas/replicas.h"
#include "history/history.h"

/* The memories that a version can be in, and the history of its moves between them. */
struct tiers {
    const struct layout *layout;
    struct replicas *replicas;
    struct host_cache *host_cache;
    struct history *history;
};

enum tier {
    TIER_DISK,
    TIER_HOST,
    TIER_DEVICE,
    TIER_COUNT,
};

/* In order of precedence, for where there is room to show only one. */
enum adapter_state_bit {
    STATE_FAILED,
    STATE_LOADING,
    STATE_WAITING,
    STATE_EVICTING,
    STATE_NEEDS_REBASE,
    STATE_DISABLED,
    STATE_NOT_LIVE,
    STATE_CANARY,
    STATE_PINNED,
    STATE_COUNT,
};

extern const char *const tier_names[TIER_COUNT];
extern const char *const state_names[STATE_COUNT];

struct placement {
    enum tier tier;
    unsigned states;       /* 1 << enum adapter_state_bit */
    enum swap_stage stage; /* while loading */
    double progress;       /* of a read from disk, from 0 to 1; negative otherwise */
    uint32_t running;
    uint32_t waiting;
    int64_t last_read_us;                    /* from disk to host; negative without any */
    int64_t last_swap_us;                    /* from host to device, likewise */
    int64_t idle_us;                         /* on the device */
    uint64_t replicas[RESIDENT_STATE_COUNT]; /* those with a copy in each state */
};

/* The replicas that have it on their devices. */
static inline uint64_t placement_holders(const struct placement *placement)
{
    return placement->replicas[RESIDENT_READY] | placement->replicas[RESIDENT_DRAINING];
}

/* "cuda:0, cuda:2 and cuda:3". A long list ends with a count. */
struct replica_names {
    char text[400];
};

struct replica_names replica_names(const struct tiers *tiers, uint64_t which);
json_t *replica_names_json(const struct tiers *tiers, uint64_t which);

static inline bool placement_is(const struct placement *placement, enum adapter_state_bit state)
{
    return placement->states & (1u << state);
}

/* Whether a request for the version would be taken under the ceiling and the pins of `memory`. */
bool version_has_room(const struct tiers *tiers, const struct content *content,
                      const struct memory_status *memory);

/* The first of its states, or STATE_COUNT. */
enum adapter_state_bit placement_state(const struct placement *placement);

/* Null, or that state's name. */
json_t *placement_state_json(const struct placement *placement);

/* What the engine and the host cache have, copied once, so that placing many versions never holds
 * up a step. */
struct survey {
    const struct tiers *tiers;
    struct resident_status *residents;
    size_t count;
    struct table by_digest;
    struct host_listing *cached;
    struct table cached_by_digest;
};

struct survey survey_take(const struct tiers *tiers);
void survey_free(struct survey *survey);

struct placement survey_place(const struct survey *survey, const struct adapter_row *row);

/* The same without the last swap, and so without taking any lock. */
struct placement survey_glance(const struct survey *survey, const struct adapter_row *row);

/* Of one version, with only the states that concern its content. */
struct placement placement_of(const struct tiers *tiers, const struct content *content);
