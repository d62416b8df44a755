/* group.h - an engine's workers, one for each shard. They start together and end together,
 * since a shard can't finish a step without the others. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/engine.h"
#include "engine/workers/process.h"

struct worker_group {
    uint32_t count;
    struct worker_process shards[MAX_SHARDS];
    uint32_t culprit; /* the shard last found at fault */

    /* What has come so far in answer to the start or the step. */
    uint32_t replied; /* a bit for each shard */
    struct worker_reply reply;
};

void worker_group_init(struct worker_group *group, uint32_t count);

/* Spawns them all, and gives each the setup as its own. After a failure, kill and reap. */
bool worker_group_start(struct worker_group *group, const struct engine_config *config,
                        struct worker_setup setup, int step_memory, struct error *err);

/* These return false when a shard is lost. */
bool worker_group_command(struct worker_group *group, enum worker_command command,
                          struct error *err);
bool worker_group_order(struct worker_group *group, const struct copy_order *each_shard,
                        struct error *err);
bool worker_group_receive_copy(struct worker_group *group, uint32_t shard,
                               struct worker_reply *reply, struct error *err);
bool worker_group_receive_step(struct worker_group *group, uint32_t shard, struct error *err);

/* True once, when every shard has answered the start or the step: with the smallest pool, the
 * longest duration, and the least time in exchanges, which is the slowest shard's. */
bool worker_group_take_reply(struct worker_group *group, struct worker_reply *out);

/* With several shards, starts the message with the number of the one that was lost. The functions
 * above do that themselves. */
void worker_group_name_culprit(const struct worker_group *group, struct error *err);

/* As for one process; `out` is about the culprit. */
void worker_group_kill(struct worker_group *group);
bool worker_group_reap(struct worker_group *group, struct worker_exit *out);

/* Gives them a moment to exit by themselves, then kills them. Blocks until they are gone. */
void worker_group_stop(struct worker_group *group);

static inline bool all_shards(const struct worker_group *group, uint32_t bits)
{
    return bits == (1U << group->count) - 1;
}
