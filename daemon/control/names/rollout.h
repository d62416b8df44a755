/* rollout.h - moving a name to another version without making its traffic wait for a load. */
#pragma once

#include "adapters/catalog/catalog.h"
#include "control/control.h"

/* The name's claim is held from before rollout_prepare until after rollout_finish. */
struct rollout {
    struct control *control;
    const char *name;
    int64_t timeout_us;
    bool as_canary;         /* it will serve beside the live version, and takes no pin */
    struct content *pinned; /* held on the device until the name's own pin has followed */
    struct selection *kept; /* what --keep-versions spares meanwhile */
    size_t kept_count;
};

/* Has --keep-versions spare some of the name's versions until rollout_finish, because a manifest
 * takes several steps to give each its role. `numbers` is an array or NULL, and `one_more` may be
 * 0.
 */
void rollout_keep(struct rollout *rollout, const json_t *numbers, uint32_t one_more);

/* Brings the version to the tier of the name's live one. Call it before the catalog changes. */
bool rollout_prepare(struct rollout *rollout, struct content *content, struct error *err);

/* Moves the name's pin to the version that is now live. Call it after a failure too. */
void rollout_finish(struct rollout *rollout);

/* After rollout_finish, frees the memory and the files of what --keep-versions has pruned. `before`
 * is the name's versions from before the change. It is emptied, since it holds them. */
void rollout_free_pruned(const struct rollout *rollout, struct adapter_list *before);

/* Only the memory. Returns whether there are files for upkeep_collect. */
bool rollout_retire_pruned(const struct rollout *rollout, struct adapter_list *before);

/* Frees the memory of content that no version has any more: now, or after its requests. */
void rollout_retire(const struct rollout *rollout, struct content *content);
