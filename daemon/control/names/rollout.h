/* rollout.h - moving a name to another version without making its traffic wait for a load. */
#pragma once

#include "adapters/catalog/catalog.h"
#include "control/state.h"

/* The name's claim is held from before rollout_prepare until after rollout_finish. */
struct rollout {
    struct admin *admin;
    const char *name;
    int64_t timeout_us;
    bool as_canary;         /* it will serve beside the live version, and takes no pin */
    struct content *pinned; /* held on the device until the name's own pin has followed */
    struct selection *kept; /* what --keep-versions spares meanwhile */
    size_t kept_count;
};

/* Refuses an argument "keep" that is not a list of version numbers. */
bool rollout_check_keep(const json_t *arguments, struct error *err);

/* Has --keep-versions spare the versions in the arguments "keep" and "previous", if the name has
 * them, until rollout_finish. A manifest takes several steps to give each its role. */
void rollout_keep(struct rollout *rollout, const json_t *arguments);

/* Brings the version to the tier of the name's live one. Then change the catalog. */
bool rollout_prepare(struct rollout *rollout, struct content *content, struct error *err);

/* Whether or not anything was prepared or changed: the pin goes to the version now live. */
void rollout_finish(struct rollout *rollout);

/* Then frees the memory and the files of what --keep-versions has pruned. `before` is the name's
 * versions from before the change; it is emptied, since it holds them. */
void rollout_free_pruned(const struct rollout *rollout, struct adapter_list *before);
