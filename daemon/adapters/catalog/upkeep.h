/* upkeep.h - fsck, gc and backup of the state folder.
 *
 * They block, and run one at a time beside requests, imports and other changes. A report is new
 * JSON, or NULL with `err`.
 */
#pragma once

#include "adapters/catalog/catalog.h"
#include "base/error.h"
#include "base/json/json.h"

/* Checks the database, and reads every blob against its digest. A packed copy that fails its
 * checksums is listed and removed, since the next load makes it again.
 *   {"clean", "blobs", "bytes", "problems": [{"error", "adapters": ["sql@2"]}]} */
json_t *upkeep_fsck(struct catalog *catalog, struct error *err);

/* Removes the files that no version needs. Content that is held keeps its files, and the host cache
 * and the pools hold what they have: evict a removed version to disk first.
 *   {"removed_files", "freed_bytes"} */
json_t *upkeep_gc(struct catalog *catalog, struct error *err);

/* The quick part of gc: the files of versions that were removed, and have ended since the last
 * call. While one of the others is running, it leaves them for the next call. */
void upkeep_collect(struct catalog *catalog);

/* The same for what a crash or a failed import left, except blobs that the catalog never had. */
void upkeep_sweep(struct catalog *catalog);

/* --store-size, or 0. */
uint64_t upkeep_store_bound(const struct catalog *catalog);

/* Copies the catalog and its blobs, verified, to a folder that is new or empty. catalog.db appears
 * last, so a folder that has it is whole and can be given as --state.
 *   {"blobs", "bytes"} */
json_t *upkeep_backup(struct catalog *catalog, const char *folder, struct error *err);
