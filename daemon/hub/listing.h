/* listing.h - the files of one commit, from the hub or from the cache.
 *
 * Every entry is checked as it enters, so its path and digests are safe to use as file names.
 * A zeroed struct is an empty listing; free one after a failure too.
 */
#pragma once

#include "hub/http/client.h"

struct hub_entry {
    char *path; /* from the top of the repository */
    uint64_t size_bytes;
    char git_id[HUB_COMMIT_BYTES];
    char lfs_sha256[65]; /* empty unless the file is stored in LFS */
    char xet_hash[65];   /* only kept for huggingface_hub, which reads our listings */
};

struct hub_listing {
    struct hub_entry *entries; /* sorted by path */
    size_t count, capacity;
};

/* The content's digest, which is also its blob's name. */
const char *hub_entry_etag(const struct hub_entry *entry);

/* Asks the hub which commit the request's revision means now. */
bool hub_resolve_revision(struct hub_client *client, char commit[HUB_COMMIT_BYTES],
                          struct error *err);

bool hub_listing_request(struct hub_listing *listing, struct hub_client *client, const char *commit,
                         struct error *err);

/* huggingface_hub's trees/COMMIT.json. Loading is false if it is absent or damaged. */
bool hub_listing_load(struct hub_listing *listing, const char *path);
bool hub_listing_save(const struct hub_listing *listing, const char *path, struct error *err);

/* What a snapshot folder holds, for one that came without a listing. An entry's digest is the name
 * of the blob that it links to, and empty if it is no such link. */
void hub_listing_scan(struct hub_listing *listing, const char *folder);

void hub_listing_free(struct hub_listing *listing);
