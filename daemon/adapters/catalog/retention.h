/* retention.h - the stored rules that take the place of --keep-versions for some names.
 *
 * base/text/retention.h says what rules are. All of these block, and return new JSON.
 */
#pragma once

#include "adapters/catalog/catalog.h"

json_t *catalog_retention(struct catalog *catalog);

/* Stores a change that has passed retention_check, unless it is a dry run. It removes nothing.
 *   {"rules": as they are after it, "surplus": {NAME: [the numbers that pruning would remove]}} */
json_t *catalog_change_retention(struct catalog *catalog, const json_t *change, bool dry_run,
                                 struct error *err);

/* Removes the name's surplus versions, if it exists. Their files are the caller's to collect. */
void catalog_prune_name(struct catalog *catalog, const char *name);
