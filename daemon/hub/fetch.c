/* fetch.c - from a source to a complete snapshot: when to trust the cache, and when to ask the hub.
 *
 * A commit never changes, so its cached listing and files are used without asking. A branch is
 * looked up once, and every later request names the commit. Its ref is written last, so a fetch
 * that fails leaves the previous snapshot in use offline.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "hub/cache/partial.h"
#include "hub/download.h"

/* With a complete snapshot at hand, the hub gets one try of this length. */
enum {
    HURRIED_STALL_MS = 3000
};

/* The files wanted from one commit. */
struct choice {
    char commit[HUB_COMMIT_BYTES];
    struct hub_listing listing;
    bool scanned; /* the listing is only what the snapshot folder holds */
    const struct hub_entry **wanted;
    size_t wanted_count;
};

struct fetch {
    const struct hub_request *request;
    struct hub_client client;
    struct hub_cache cache;
    struct choice cached, current;
    struct hub_tally tally;
};

static void choice_free(struct choice *choice)
{
    hub_listing_free(&choice->listing);
    free(choice->wanted);
}

/* ---- Getting a choice's files */

struct inspection {
    const struct hub_cache *cache;
    const struct choice *choice;
    bool *present;
};

static void inspect(void *context, size_t index)
{
    const struct inspection *inspection = context;
    inspection->present[index] = hub_cache_has_file(inspection->cache, inspection->choice->commit,
                                                    inspection->choice->wanted[index]);
}

/* For each wanted file, whether the snapshot has it. The caller frees the result. Another program's
 * files have to be read once, which takes a while for a large model. */
static bool *find_present(const struct fetch *fetch, const struct choice *choice)
{
    struct inspection inspection = {&fetch->cache, choice,
                                    xcalloc(choice->wanted_count + 1, sizeof(bool))};
    jobs_for_each(jobs_core_count(), choice->wanted_count, inspect, &inspection);
    return inspection.present;
}

static bool check_snapshot(struct fetch *fetch, const struct choice *choice, struct error *why)
{
    bool *present = find_present(fetch, choice), ok = true;
    for (size_t i = 0; ok && i < choice->wanted_count; i++) {
        char *path = hub_cache_file_path(&fetch->cache, choice->commit, choice->wanted[i]);
        ok = present[i] || fail(why, ERR_NOT_FOUND, "%s %s", choice->wanted[i]->path,
                                path_is_file(path) ? "does not match its digest" : "is missing");
        free(path);
    }
    free(present);
    return ok;
}

static uint64_t room_needed(const struct hub_cache *cache, const struct hub_entry *entry)
{
    char *path = hub_cache_blob_path(cache, entry);
    uint64_t paused_bytes = partial_paused_bytes(path);
    free(path);
    return entry->size_bytes - MIN(paused_bytes, entry->size_bytes);
}

static bool fill_snapshot(struct fetch *fetch, const struct choice *choice, struct error *err)
{
    const struct hub_cache *cache = &fetch->cache;
    bool *present = find_present(fetch, choice);
    const struct hub_entry **lacking = xcalloc(choice->wanted_count + 1, sizeof *lacking);
    size_t lacking_count = 0;
    uint64_t room_bytes = 0;
    for (size_t i = 0; i < choice->wanted_count; i++) {
        const struct hub_entry *entry = choice->wanted[i];
        if (present[i] || hub_cache_has_blob(cache, entry))
            continue;
        lacking[lacking_count++] = entry;
        fetch->tally.total_bytes += entry->size_bytes;
        room_bytes += room_needed(cache, entry);
    }

    bool ok = hub_client_proceed(&fetch->client, err) &&
              (lacking_count == 0 || hub_cache_prepare(cache, room_bytes, err));
    for (size_t i = 0; ok && i < lacking_count; i++)
        ok = hub_download(&fetch->client, cache, choice->commit, lacking[i], &fetch->tally, err);
    free(lacking);

    /* Links come after all the blobs, so a snapshot that is there is seldom partial. */
    for (size_t i = 0; ok && i < choice->wanted_count; i++)
        ok = present[i] || hub_cache_link(cache, choice->commit, choice->wanted[i], err);
    free(present);
    return ok;
}

/* ---- Choosing */

/* One of check_snapshot and fill_snapshot. */
typedef bool provider(struct fetch *fetch, const struct choice *choice, struct error *err);

/* Calls the selector until it has had every file that it needs to read. */
static bool run_selector(struct fetch *fetch, struct choice *choice, provider *provide,
                         const struct hub_entry *entries, struct hub_file *files, size_t count,
                         struct error *err)
{
    while (fetch->request->select(files, count, fetch->request->select_context, err)) {
        size_t i = 0;
        while (i < count && (!files[i].needs_copy || files[i].copy))
            i++;
        if (i == count)
            return true;
        choice->wanted[0] = &entries[i];
        choice->wanted_count = 1;
        if (!provide(fetch, choice, err))
            break;
        files[i].copy = hub_cache_file_path(&fetch->cache, choice->commit, &entries[i]);
    }
    return false;
}

/* Shows the selector the subfolder's part of the listing, which sorting keeps together, and has the
 * files that it wants provided. */
static bool choose(struct fetch *fetch, struct choice *choice, provider *provide, struct error *err)
{
    const struct hub_listing *listing = &choice->listing;
    char *prefix = path_join(fetch->request->source.subfolder, "");
    struct hub_file *files = xcalloc(listing->count + 1, sizeof *files);
    const struct hub_entry *entries = NULL;
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const struct hub_entry *entry = &listing->entries[i];
        if (!text_starts_with(entry->path, prefix))
            continue;
        entries = entry - count;
        files[count++] =
            (struct hub_file){entry->path + strlen(prefix), .size_bytes = entry->size_bytes};
    }

    choice->wanted = xcalloc(count + 1, sizeof *choice->wanted);
    bool ok = count == 0 && *prefix
                  ? fail(err, ERR_NOT_FOUND, "no such subfolder in the repository; check its name")
                  : run_selector(fetch, choice, provide, entries, files, count, err);
    choice->wanted_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (files[i].wanted)
            choice->wanted[choice->wanted_count++] = &entries[i];
        free((char *)files[i].copy);
    }
    free(files);
    free(prefix);
    return ok && provide(fetch, choice, err);
}

/* Whether the cache can serve the request by itself. If not, `why` says what it lacks. */
static bool choose_cached(struct fetch *fetch, struct error *why)
{
    struct choice *choice = &fetch->cached;
    const char *revision = fetch->request->source.revision;
    if (hub_is_commit(revision))
        memcpy(choice->commit, revision, sizeof choice->commit);
    else if (!hub_cache_read_ref(&fetch->cache, revision, choice->commit))
        return fail(why, ERR_NOT_FOUND, "this revision was never fetched");

    if (!hub_cache_read_listing(&fetch->cache, choice->commit, &choice->listing)) {
        char *folder = hub_cache_snapshot_path(&fetch->cache, choice->commit);
        hub_listing_scan(&choice->listing, folder);
        choice->scanned = true;
        free(folder);
    }
    if (choice->listing.count == 0)
        return fail(why, ERR_NOT_FOUND, "this commit was never fetched");
    return choose(fetch, choice, check_snapshot, why);
}

/* ---- Asking the hub */

static bool list_current(struct fetch *fetch, struct error *err)
{
    struct choice *choice = &fetch->current;
    const char *revision = fetch->request->source.revision;
    if (hub_is_commit(revision))
        memcpy(choice->commit, revision, sizeof choice->commit);
    else if (!hub_resolve_revision(&fetch->client, choice->commit, err))
        return false;

    if (hub_cache_read_listing(&fetch->cache, choice->commit, &choice->listing))
        return true;
    if (!hub_listing_request(&choice->listing, &fetch->client, choice->commit, err))
        return false;
    hub_cache_write_listing(&fetch->cache, choice->commit, &choice->listing);
    return true;
}

static bool fetch_current(struct fetch *fetch, bool hurried, bool *listed, struct error *err)
{
    struct hub_client *client = &fetch->client;
    const struct hub_settings *settings = client->settings;
    client->retries = hurried ? 0 : settings->retries;
    client->stall_ms = MIN(settings->lookup_stall_ms, hurried ? HURRIED_STALL_MS : UINT32_MAX);
    client->timeout_variable = "HF_HUB_ETAG_TIMEOUT";
    *listed = list_current(fetch, err);
    client->retries = settings->retries;
    client->stall_ms = settings->stall_ms;
    client->timeout_variable = "HF_HUB_DOWNLOAD_TIMEOUT";
    return *listed && choose(fetch, &fetch->current, fill_snapshot, err);
}

/* Only a hub that can't be reached lets us fall back on the cache. If the hub refuses access, the
 * cache must not override that. */
static bool is_unreachable(const struct error *err)
{
    return err->code == ERR_NETWORK || err->code == ERR_TIMEOUT || err->code == ERR_OVERLOADED ||
           err->code == ERR_UNAVAILABLE;
}

/* Returns the choice whose files are all in the cache, or NULL. */
static const struct choice *obtain(struct fetch *fetch, struct error *err)
{
    const struct hub_client *client = &fetch->client;
    const struct hub_settings *settings = client->settings;
    const struct hub_source *source = &fetch->request->source;
    bool names_commit = hub_is_commit(source->revision);

    /* A scanned snapshot may lack optional files unnoticed, so the hub is asked if it can be. */
    struct error why;
    bool complete = choose_cached(fetch, &why);
    if (!hub_client_proceed(client, err))
        return NULL;
    if (complete && (settings->offline || (names_commit && !fetch->cached.scanned)))
        return &fetch->cached;
    if (settings->offline) {
        error_set(err, ERR_UNAVAILABLE, "",
                  "HF_HUB_OFFLINE is set and the cache has no complete copy (%s); unset it, or "
                  "copy the files into %s",
                  why.message, settings->cache_folder);
        return NULL;
    }

    bool cache_serves = complete && (names_commit || !fetch->request->needs_latest), listed;
    if (fetch_current(fetch, cache_serves, &listed, err)) {
        if (!names_commit)
            hub_cache_write_ref(&fetch->cache, source->revision, fetch->current.commit);
        return &fetch->current;
    }

    /* After the hub rejected our token we went on anonymously. If that is refused too, the rejected
     * token is the error to report. */
    bool lacks_token =
        client->rejection.code && (err->code == ERR_UNAUTHORIZED || err->code == ERR_FORBIDDEN);
    if (lacks_token)
        *err = client->rejection;
    if (!complete || !(lacks_token || (!listed && is_unreachable(err))))
        return NULL;
    if (!cache_serves) {
        error_set(err, err->code, "", "%s; to take the cached commit, which may be old, name @%s",
                  err->message, fetch->cached.commit);
        return NULL;
    }
    log_warning("%s: using the cached commit %s: %s", hub_source_text(source).text,
                fetch->cached.commit, err->message);
    return &fetch->cached;
}

static bool describe(const struct fetch *fetch, const char *commit, struct hub_snapshot *out,
                     struct error *err)
{
    const char *subfolder = fetch->request->source.subfolder;
    char *top = hub_cache_snapshot_path(&fetch->cache, commit);
    int length =
        snprintf(out->folder, sizeof out->folder, "%s%s%s", top, *subfolder ? "/" : "", subfolder);
    free(top);
    memcpy(out->commit, commit, sizeof out->commit);
    out->downloaded_bytes = fetch->tally.downloaded_bytes;
    return (size_t)length < sizeof out->folder ||
           fail(err, ERR_INVALID, "the snapshot's path is too long; shorten HF_HUB_CACHE");
}

bool hub_fetch(const struct hub_settings *settings, const struct hub_request *request,
               struct hub_snapshot *out, struct error *err)
{
    struct fetch fetch = {
        .request = request,
        .cache =
            hub_cache_open(settings->cache_folder, request->source.repository, request->cancel),
    };
    const struct choice *choice =
        hub_client_open(&fetch.client, settings, request, err) ? obtain(&fetch, err) : NULL;
    bool ok = choice && describe(&fetch, choice->commit, out, err);
    if (!ok && err->code == ERR_DISK_FULL && !request->is_urgent) /* Clients fill no cache. */
        error_set(err, ERR_DISK_FULL, "", "%s; free some space, or move HF_HUB_CACHE",
                  err->message);

    choice_free(&fetch.cached);
    choice_free(&fetch.current);
    hub_client_close(&fetch.client);
    hub_cache_close(&fetch.cache);
    return ok || fail_context(err, "%s", hub_source_text(&request->source).text);
}
