/* download.h - one file, from the hub to a verified blob in the cache. */
#pragma once

#include "hub/cache/cache.h"

/* Running totals over the files of one fetch. */
struct hub_tally {
    uint64_t total_bytes;
    uint64_t finished_bytes;   /* of the files before the present one */
    uint64_t downloaded_bytes; /* by us, as opposed to another process or an earlier try */
};

/* If another thread or process is downloading the same blob, waits and takes theirs. */
bool hub_download(struct hub_client *client, const struct hub_cache *cache, const char *commit,
                  const struct hub_entry *entry, struct hub_tally *tally, struct error *err);
