/* retention.h - changes how many versions names keep, and removes what is then too many. */
#pragma once

#include "control/control.h"

struct retention_order {
    const json_t *change; /* see base/text/retention.h */
    bool prunes;          /* now; otherwise a name is pruned when it next changes */
    bool dry_run;
    int64_t timeout_us;
};

/* It blocks. Returns {"rules", "removed": {NAME: [NUMBER]}}, as new JSON. */
json_t *retention_change(struct control *control, const struct retention_order *order,
                         struct error *err);
