/* moves.h - preload, evict, pin and unpin. Each resolves all its names before it moves any. */
#pragma once

#include "control/control.h"

struct move_order {
    const json_t *names; /* an array of strings: names, NAME@VERSION and globs */
    int64_t timeout_us;
    bool to_disk; /* an eviction drops the host cache's copy too */
};

struct moved_version {
    char *name;
    uint32_t number;
    uint64_t size_bytes;
    enum tier tier; /* where it is afterwards */
    char *kept_by;  /* the pinned name because of which an eviction left it; or NULL */
};

struct move_report {
    struct moved_version *versions;
    size_t count;
};

/* They block. After a success the caller frees the report. */
typedef bool tier_command(struct control *control, const struct move_order *order,
                          struct move_report *out, struct error *err);
tier_command tiers_preload, tiers_evict, tiers_pin, tiers_unpin;

void move_report_free(struct move_report *report);
