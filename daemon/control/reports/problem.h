/* problem.h - the worst thing that is wrong at present. */
#pragma once

#include "control/control.h"

/* New JSON: null, or {"kind", "severity", "summary", "advice"}. */
json_t *worst_problem(struct control *control, const struct engine_status *status);

/* What an operator can do about a wait, as a sentence; NULL when it passes by itself. */
const char *wait_remedy(enum wait_cause cause);
