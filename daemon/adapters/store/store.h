/* store.h - the state folder: the catalog, blobs by digest, packed copies and staging space.
 *
 * Open in this order, and close in the reverse:
 *   store_open, (find and load the base), history_open, catalog_open, host_cache_new
 * Any thread may call in.
 */
#pragma once

#include <stdbool.h>

#include "base/digest.h"
#include "base/error.h"
#include "db/catalog_tables.h"
#include "hub/hub.h"

struct store;

/* Creates the folder if need be, locks it against other daemons (ERR_CONFLICT), and clears what an
 * interrupted import left. These are refused untouched: a catalog that is newer than this build or
 * another program's, one that lacks the folder's last import, and files in the store's areas
 * without a catalog to go with them. */
bool store_open(const char *folder, struct store **out, struct error *err);

/* NULL is allowed. */
void store_close(struct store *store);

const char *store_folder(const struct store *store);

/* The hub commit that the base had when it was last served from this source, so that a restart
 * needs no network and follows no branch. False when there is none. */
bool store_base_commit(struct store *store, const char *source, char commit[HUB_COMMIT_BYTES]);

/* After a version's commit, so that a start can tell when an older catalog has taken its place. */
void store_note_import(struct store *store, const char *name, const struct digest *content);

/* A new empty folder on the store's file system, for an upload to fill. The caller ends with
 * store_discard; the next start removes it otherwise. */
char *store_staging_folder(struct store *store, struct error *err);

/* The same in /dev/shm, for when the disk takes no writes. No start removes it. */
char *store_memory_folder(struct error *err);

/* Removes a staging folder and frees the path. NULL is allowed. */
void store_discard(char *staging_folder);

/* Its commits are durable when they return. */
struct database *store_database(struct store *store);

/* ---- Space */

struct store_space {
    uint64_t stored_bytes; /* of blobs and versions' packed copies, when last measured */
    uint64_t disk_bytes;
    uint64_t free_bytes;
    uint64_t usable_bytes; /* the free bytes, less a margin that is left to the catalog */
};

/* Quick enough for the event loop. */
struct store_space store_space(const struct store *store);

/* Both block. The second keeps a large store from being measured too often. */
uint64_t store_measure(struct store *store);
void store_measure_if_due(struct store *store);

/* Sets room aside for the catalog again, if that was spent and the disk now has some. */
void store_keep_reserve(struct store *store);

/* ---- For this folder's other files */

#define STORE_CATALOG "catalog.db"
#define STORE_BLOBS "blobs"
#define STORE_PACKED "packed"
#define STORE_STAGING "staging"

/* STATE/AREA/HEX, for STORE_BLOBS or STORE_PACKED. The caller frees it. */
char *store_path(const struct store *store, const char *area, const struct digest *digest);

/* Where a merge that a request asked for has its packed copy, until the next start at most. */
char *store_merge_path(const struct store *store, const struct digest *digest);

/* The digests that name the area's files. The caller frees `items`. */
struct digest_list store_list(const struct store *store, const char *area);

/* 0 when there is no such file. */
uint64_t store_file_bytes(const struct store *store, const char *area, const struct digest *digest);
