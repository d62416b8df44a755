/* layout.h - how the model is laid over the devices: how many replicas, of how many shards each.
 *
 * A replica is a whole copy of the model with a queue of its own. Its shards each hold a slice, and
 * exchange sums twice in every layer, which costs more than it gains where the model fits one
 * device. So by default there are as few shards as fit, and the other devices are replicas.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/planning/devices.h"
#include "engine/planning/memory_plan.h"

/* The options of the same names. 0 leaves the choice to the layout. */
struct layout_settings {
    uint32_t replicas;
    uint32_t shards;
};

struct replica_plan {
    char name[96];                       /* its device's, or "cuda:0+1" */
    const struct device_choice *devices; /* one for each shard */
    struct memory_plan memory;           /* of each of those */
};

struct layout {
    uint32_t replica_count;
    uint32_t shard_count;
    struct replica_plan *replicas;
    struct device_choice *devices; /* those in use, replica by replica */
    char reason[512];              /* a sentence on the choice; empty when there was none to make */
    char warnings[2][256];         /* each may be empty */
};

/* A layout that can't work is refused with the numbers and the option to change. Call layout_free
 * after a failure too. */
bool layout_choose(const struct model_config *model, struct device_list *devices,
                   struct layout_settings wanted, const struct plan_settings *settings,
                   struct layout *out, struct error *err);

void layout_log_warnings(const struct layout *layout);
void layout_free(struct layout *layout);

static inline uint32_t layout_device_count(const struct layout *layout)
{
    return layout->replica_count * layout->shard_count;
}
