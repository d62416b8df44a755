/* retention.h - rules for how many versions a name keeps, as lorad and loractl both read them.
 *
 * They are an object from names or globs to counts, such as {"policy": 3, "runs-*": 5}. A count of
 * 0 keeps all.
 */
#pragma once

#include "base/json/json.h"

#define MAX_RETENTION_RULES 1024

/* With `as_change`, a count may also be null, which removes that rule. */
bool retention_check(const json_t *rules, bool as_change, struct error *err);

/* New rules: a copy of these, which may be NULL, after the change. */
json_t *retention_changed(const json_t *rules, const json_t *change);

/* The count of the name's own rule, or else of the longest glob that matches, or else `fallback`.
 * Of globs that are equally long, the one that keeps more wins. */
uint32_t retention_of(const json_t *rules, const char *name, uint32_t fallback);
