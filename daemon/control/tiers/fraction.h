/* fraction.h - the adapter memory fraction, in the engine and in the catalog. */
#pragma once

#include "control/control.h"

#define MOST_NAMED_UNFIT 5

/* What a fraction would do, summed over the replicas. */
struct fraction_preview {
    bool refused; /* the pins would not fit under its ceiling */
    uint64_t ceiling_bytes, in_use_bytes;
    uint64_t evicted, evicted_busy, evicted_bytes;

    /* Live versions and canaries that would not fit beside the pins, and the first few of them. */
    uint64_t unfit_count;
    char unfit[MOST_NAMED_UNFIT][STATUS_NAME_BYTES];
};

struct fraction_preview fraction_preview(const struct control *control, double fraction);

/* Puts it in force on every replica, and records it. That holds after ERR_TIMEOUT too, which says
 * only that the evictions have not finished. */
bool fraction_set(struct control *control, double fraction, int64_t timeout_us, struct error *err);

/* Records the engine's fraction, for the next start. */
bool fraction_save(struct control *control, struct error *err);

/* Gives the engine the recorded one, if there is any. */
bool fraction_restore(struct control *control, struct error *err);
