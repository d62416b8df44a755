/* manifest.h - an exported catalog: reading one, and the steps from a daemon's to it. */
#pragma once

#include "base/error.h"
#include "base/json/json.h"

#define DIGEST_LABEL "sha256:"

/* Reads and checks all of it, so that a mistake is found before anything changes. "-" is standard
 * input. A source that starts with "." is made relative to the file. */
json_t *manifest_read(const char *path, struct error *err);

/* Refuses a member that is not in `keys`, which ends with NULL. Its first `required` must be there.
 */
bool manifest_check_members(json_t *object, const char *const *keys, size_t required,
                            struct error *err);

/* A new array of steps, in an order that keeps every name serving. It is empty when they agree.
 * Each has "action", "adapter" and a "stage", which never falls and means the same in every list
 * for one `wanted`. Then it has one of:
 *   "import": the version in `wanted` itself, not a copy; and perhaps "keep", an argument for it
 *   "route" and "arguments", with "serves" if that NAME@V gets requests by it
 *   "error", for a difference that no step can mend
 *   "withheld", the reason why a difference is meant to stay; that is no failure
 * A step that adds a version, or can't, has that NAME@V as "lacks". One that ends a canary on the
 * way has that action as "also".
 *
 * Beyond a manifest's keys, it reads "keep_versions" in `present`, "needs_rebase" on its adapters,
 * on a wanted version "like": the daemon from which its digest was taken; and on a wanted canary
 * "ended": why it is withheld. */
json_t *manifest_steps(const json_t *present, const json_t *wanted, bool prune);

/* New arguments of POST /admin/imports for a version. The caller frees *source, which is NULL for a
 * merge. */
json_t *manifest_import(const char *name, const json_t *version, char **source);

/* A new object of its adapters, in their order. */
json_t *manifest_by_name(const json_t *manifest);

/* The entry of `adapter`'s versions with that number, or NULL. */
const json_t *manifest_version(const json_t *adapter, long long number);
