/* why.h - explanations in sentences: of an adapter, of a request, or of the worst problem. */
#pragma once

#include "control/control.h"

/* The subject is a name, NAME@VERSION, a request's id, or NULL for the daemon. Returns new JSON:
 * {"kind", "subject", "lines"}, with the facts behind the lines as further members. */
json_t *why_explain(struct control *control, const char *subject, struct error *err);
