/* cache.h - one repository's part of the Hugging Face cache.
 *
 *   models--ORG--NAME/blobs/ETAG              content, renamed into place once verified
 *                    /blobs/ETAG.*.incomplete downloads that have not ended; see partial.h
 *                    /snapshots/COMMIT/PATH   a relative link to a blob
 *                    /trees/COMMIT.json       the commit's listing
 *                    /refs/REVISION           the commit that a branch or tag last meant
 *   .locks/models--ORG--NAME/ETAG.lock        held with flock
 *                           /ETAG.checked     the size and time of the file that matched its digest
 */
#pragma once

#include "hub/listing.h"

struct hub_cache {
    char *folder;
    char *lock_folder;
    struct hub_checks *checks;
};

/* Once `cancel` is set, files whose digests are still to be checked count as missing. */
struct hub_cache hub_cache_open(const char *root, const char *repository,
                                const atomic_bool *cancel);
void hub_cache_close(struct hub_cache *cache);

/* The caller frees these. */
char *hub_cache_blob_path(const struct hub_cache *cache, const struct hub_entry *entry);
char *hub_cache_file_path(const struct hub_cache *cache, const char *commit,
                          const struct hub_entry *entry);
char *hub_cache_snapshot_path(const struct hub_cache *cache, const char *commit);

/* Whether the file is there and matches its digest. It is read only if it has changed since it last
 * matched. Several threads may ask at once. */
bool hub_cache_has_blob(const struct hub_cache *cache, const struct hub_entry *entry);
bool hub_cache_has_file(const struct hub_cache *cache, const char *commit,
                        const struct hub_entry *entry);

/* Reads an open file that is to become the entry's blob, and compares its size and digest. */
bool hub_cache_check(const struct hub_cache *cache, const struct hub_entry *entry, int fd);

/* Creates the folders for downloads, and checks that the disk can take this much more. */
bool hub_cache_prepare(const struct hub_cache *cache, uint64_t size_bytes, struct error *err);

/* Doesn't wait: *fd is -1 while another has the blob's lock. Closing it unlocks. The lock only
 * saves a second download: on some file systems everyone gets it. */
bool hub_cache_try_lock(const struct hub_cache *cache, const struct hub_entry *entry, int *fd,
                        struct error *err);

bool hub_cache_link(const struct hub_cache *cache, const char *commit,
                    const struct hub_entry *entry, struct error *err);

bool hub_cache_read_ref(const struct hub_cache *cache, const char *revision,
                        char commit[HUB_COMMIT_BYTES]);
bool hub_cache_read_listing(const struct hub_cache *cache, const char *commit,
                            struct hub_listing *listing);

/* These only warn when they fail, so that a complete cache can be read-only. */
void hub_cache_write_ref(const struct hub_cache *cache, const char *revision, const char *commit);
void hub_cache_write_listing(const struct hub_cache *cache, const char *commit,
                             const struct hub_listing *listing);
