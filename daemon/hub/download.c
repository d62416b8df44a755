#include "hub/download.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "hub/cache/partial.h"
#include "hub/http/url.h"

enum {
    LOCK_POLL_MS = 50
};

struct download {
    struct hub_client *client;
    const struct hub_cache *cache;
    const struct hub_entry *entry;
    struct hub_tally *tally;
    char *url;
    char *blob_path;
    struct partial partial;
    struct hub_sink sink;
};

static void report(const struct download *download, uint64_t file_bytes)
{
    const struct hub_request *request = download->client->request;
    if (request->progress)
        request->progress(request->progress_context, download->tally->finished_bytes + file_bytes,
                          download->tally->total_bytes);
}

static bool append(void *context, const void *bytes, size_t size_bytes, struct error *err)
{
    struct download *download = context;
    if (!file_write_all(download->partial.fd, download->blob_path, bytes, size_bytes, err))
        return false;
    download->tally->downloaded_bytes += size_bytes;
    report(download, download->sink.held_bytes);
    return true;
}

static bool clear(void *context, struct error *err)
{
    struct download *download = context;
    download->sink.held_bytes = 0;
    return ftruncate(download->partial.fd, 0) == 0 ||
           fail_errno(err, "truncate %s", download->partial.path);
}

/* The digest is of the file as it is read back, not of the bytes that arrived. A wrong one gets one
 * fresh start, since the fault may lie in the bytes we resumed from. */
static bool receive_verified(struct download *download, struct error *err)
{
    struct hub_sink *sink = &download->sink;
    for (int tries = 0; tries < 2; tries++) {
        if (sink->held_bytes < sink->limit_bytes &&
            !hub_client_get(download->client, download->url, sink, err))
            return false;
        if (fsync(download->partial.fd) < 0)
            return fail_errno(err, "write %s", download->blob_path);
        if (hub_cache_check(download->cache, download->entry, download->partial.fd))
            return true;
        if (!hub_client_proceed(download->client, err) || !clear(download, err))
            return false;
    }
    return fail(err, ERR_CORRUPT,
                "two downloads did not match the hub's digest; check any mirror or proxy");
}

static bool download_locked(struct download *download, struct error *err)
{
    const struct hub_request *request = download->client->request;
    if (!hub_client_proceed(download->client, err))
        return false;
    if (path_exists(download->blob_path))
        log_warning("%s: the cached %s does not match its digest, and is downloaded again",
                    request->source.repository, download->entry->path);
    if (!partial_open(&download->partial, download->blob_path, download->entry->size_bytes,
                      request->cancel, &download->sink.held_bytes, err))
        return false;
    bool ok = receive_verified(download, err) && partial_publish(&download->partial, err);
    partial_close(&download->partial);

    /* Where locks are ignored, another machine may have finished first and removed our file. */
    return ok || hub_cache_has_blob(download->cache, download->entry);
}

/* Shows the holder's progress meanwhile. */
static bool wait_for_lock(const struct download *download, int *lock, struct error *err)
{
    for (bool first = true; hub_cache_try_lock(download->cache, download->entry, lock, err);
         first = false) {
        if (*lock >= 0)
            return true;
        if (first)
            log_info("%s: waiting for another download of %s",
                     download->client->request->source.repository, download->entry->path);
        report(download, partial_furthest_bytes(download->blob_path));
        if (!hub_client_wait(download->client, LOCK_POLL_MS, err))
            break;
    }
    return false;
}

bool hub_download(struct hub_client *client, const struct hub_cache *cache, const char *commit,
                  const struct hub_entry *entry, struct hub_tally *tally, struct error *err)
{
    char *escaped_path = url_escape(entry->path, true);
    struct download download = {
        .client = client,
        .cache = cache,
        .entry = entry,
        .tally = tally,
        .url = xasprintf("%s/%s/resolve/%s/%s", client->settings->endpoint,
                         client->request->source.repository, commit, escaped_path),
        .blob_path = hub_cache_blob_path(cache, entry),
        .sink = {.append = append,
                 .clear = clear,
                 .context = &download,
                 .is_file = true,
                 .limit_bytes = entry->size_bytes},
    };
    int lock = -1;
    bool ok = wait_for_lock(&download, &lock, err) &&
              (hub_cache_has_blob(cache, entry) || download_locked(&download, err));
    if (lock >= 0)
        close(lock);
    if (ok) {
        report(&download, entry->size_bytes);
        tally->finished_bytes += entry->size_bytes;
    }
    free(download.blob_path);
    free(download.url);
    free(escaped_path);
    return ok || fail_context(err, "%s", entry->path);
}
