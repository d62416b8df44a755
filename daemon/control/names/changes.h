/* changes.h - the commands that change what a name stands for. Each holds the name's claim. */
#pragma once

#include "control/control.h"

struct name_order {
    const char *target;     /* NAME or NAME@VERSION */
    uint32_t expected_live; /* or ANY_VERSION */
    int64_t timeout_us;
    bool force; /* promote or roll back although the guard has ended a canary */

    /* For a removal. */
    bool even_if_live; /* another version goes live first, or the name goes with its last one */

    /* For a promotion. */
    double share; /* of the name's requests; below 1 makes the version a canary */
    enum guard_order guard;
    bool unless_ended;  /* refuse a version that the guard has ended */
    bool sets_previous; /* the version that a rollback goes to */
    uint32_t previous;  /* 0 for none */
    const json_t *keep; /* as in rollout_keep */
};

/* What a command did, and the name's state afterwards. 0 stands for no version. */
struct name_report {
    char *name;
    uint32_t ended_canary;
    bool restarted_canary; /* one that the guard had ended */
    uint32_t *removed;     /* NULL unless it was a removal */
    size_t removed_count;
    bool returns_at_start; /* the name is gone, but --lora-modules will add it again */
    bool was_term;         /* a stored merge was made from one of those removed */

    bool exists; /* the rest is unset without it */
    uint32_t live, previous, canary;
    double canary_share;
    bool canary_guarded;
    bool disabled;
};

/* They block. `out` may be NULL; otherwise the caller frees it after a success. */
typedef bool name_command(struct control *control, const struct name_order *order,
                          struct name_report *out, struct error *err);
name_command name_promote, name_roll_back, name_remove, name_disable, name_enable;

void name_report_free(struct name_report *report);

/* Runs catalog_rebase, puts the pins of the accepted names in force, and returns its report. */
json_t *names_rebase(struct control *control, const char *glob, int64_t timeout_us,
                     struct error *err);
