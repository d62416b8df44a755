/* keys.h - a manifest's "keys" and "revoked_keys". A key is known by its secret's digest.
 *
 * A revocation is for good, and wins over the file: pods apply an old manifest at every start.
 */
#pragma once

#include "base/error.h"
#include "base/json/json.h"

/* Also gives each digest and each list of globs the form that a daemon exports. */
bool manifest_check_keys(json_t *manifest, struct error *err);

/* Whether it says anything about keys. */
bool manifest_has_keys(const json_t *manifest);

/* Marks the keys of `wanted` that `other`, a daemon's manifest or `wanted` itself, has revoked. */
void manifest_mark_revoked(json_t *wanted, const json_t *other, const char *where);

/* A new array of steps of stage 0, as manifest_steps describes them. */
json_t *manifest_key_steps(const json_t *present, const json_t *wanted, bool prune);

/* A new object with a line about each key, under "key NAME". */
json_t *manifest_key_facts(const json_t *manifest);
