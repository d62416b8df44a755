/* fetch.c - from a source to a complete snapshot: when to trust the cache, and when to ask the hub.
 *
 * A commit never changes, so its cached listing and files are used without asking. A branch is
 * looked up once, and every later request names the commit. Its ref is written last, so a fetch
 * that fails leaves the previous snapshot in use offline.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cstring.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"
#include "hub/download.h"

/* With a complete snapshot at hand, the hub gets one try of this length. */
enum {
    HURRIED_STALL_MS = 3000
};

/* The files wanted from one commit. */
struct choice {
    char commit[41];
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

/* Shows the selector the subfolder's part of the listing, which sorting keeps together. */
static bool choose(const struct hub_request *request, struct choice *choice, struct error *err)
{
    const struct hub_listing *listing = &choice->listing;
    char *prefix = path_join(request->source.subfolder, "");
    struct hub_file *files = xcalloc(listing->count + 1, sizeof *files);
    size_t first = 0, count = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const struct hub_entry *entry = &listing->entries[i];
        if (!text_starts_with(entry->path, prefix))
            continue;
        first = i - count;
        files[count++] = (struct hub_file){entry->path + strlen(prefix), entry->size_bytes, false};
    }

    bool ok = count == 0 && *prefix
                  ? fail(err, ERR_NOT_FOUND, "no such subfolder in the repository; check its name")
                  : request->select(files, count, request->select_context, err);
    choice->wanted = xcalloc(count + 1, sizeof *choice->wanted);
    for (size_t i = 0; ok && i < count; i++)
        if (files[i].wanted)
            choice->wanted[choice->wanted_count++] = &listing->entries[first + i];
    free(files);
    free(prefix);
    return ok;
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
    if (!choose(fetch->request, choice, why))
        return false;
    for (size_t i = 0; i < choice->wanted_count; i++)
        if (!hub_cache_has_file(&fetch->cache, choice->commit, choice->wanted[i]))
            return fail(why, ERR_NOT_FOUND, "%s is missing", choice->wanted[i]->path);
    return true;
}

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

static bool needs_download(const struct fetch *fetch, const struct hub_entry *entry)
{
    return !hub_cache_has_file(&fetch->cache, fetch->current.commit, entry) &&
           !hub_cache_has_blob(&fetch->cache, entry);
}

static bool fill_snapshot(struct fetch *fetch, struct error *err)
{
    const struct choice *choice = &fetch->current;
    const struct hub_cache *cache = &fetch->cache;
    const struct hub_entry **lacking = xcalloc(choice->wanted_count + 1, sizeof *lacking);
    size_t lacking_count = 0;
    uint64_t room_bytes = 0;
    for (size_t i = 0; i < choice->wanted_count; i++) {
        const struct hub_entry *entry = choice->wanted[i];
        if (!needs_download(fetch, entry))
            continue;
        lacking[lacking_count++] = entry;
        fetch->tally.total_bytes += entry->size_bytes;
        room_bytes += entry->size_bytes - hub_cache_partial_bytes(cache, entry);
    }

    bool ok = lacking_count == 0 || hub_cache_prepare(cache, room_bytes, err);
    for (size_t i = 0; ok && i < lacking_count; i++)
        ok = hub_download(&fetch->client, cache, choice->commit, lacking[i], &fetch->tally, err);
    free(lacking);

    /* Links come after all the blobs, so a snapshot that is there is seldom partial. */
    for (size_t i = 0; ok && i < choice->wanted_count; i++)
        ok = hub_cache_has_file(cache, choice->commit, choice->wanted[i]) ||
             hub_cache_link(cache, choice->commit, choice->wanted[i], err);
    return ok;
}

/* A refusal is an answer, and the cache must not override it. */
static bool is_unreachable(const struct error *err)
{
    return err->code == ERR_NETWORK || err->code == ERR_TIMEOUT || err->code == ERR_OVERLOADED;
}

/* Returns the choice whose files are all in the cache, or NULL. */
static const struct choice *obtain(struct fetch *fetch, struct error *err)
{
    struct hub_client *client = &fetch->client;
    const struct hub_settings *settings = client->settings;
    const struct hub_source *source = &fetch->request->source;
    bool names_commit = hub_is_commit(source->revision);

    /* A scanned snapshot may lack optional files unnoticed, so the hub is asked if it can be. */
    struct error why;
    bool complete = choose_cached(fetch, &why);
    if (complete && (settings->offline || (names_commit && !fetch->cached.scanned)))
        return &fetch->cached;
    if (settings->offline) {
        error_set(err, ERR_UNAVAILABLE, "",
                  "HF_HUB_OFFLINE is set and the cache has no complete copy (%s); unset it, or "
                  "copy the files into %s",
                  why.message, settings->cache_folder);
        return NULL;
    }

    if (complete) {
        client->retries = 0;
        client->stall_ms = MIN(settings->stall_ms, HURRIED_STALL_MS);
    }
    if (!list_current(fetch, &why)) {
        if (!complete || !is_unreachable(&why)) {
            *err = why;
            return NULL;
        }
        log_warning("%s: using the cached commit %s: %s", hub_source_text(source).text,
                    fetch->cached.commit, why.message);
        return &fetch->cached;
    }
    client->retries = settings->retries;
    client->stall_ms = settings->stall_ms;

    if (!choose(fetch->request, &fetch->current, err) || !fill_snapshot(fetch, err))
        return NULL;
    if (!names_commit)
        hub_cache_write_ref(&fetch->cache, source->revision, fetch->current.commit);
    return &fetch->current;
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
        .cache = hub_cache_open(settings->cache_folder, request->source.repository),
    };
    const struct choice *choice =
        hub_client_open(&fetch.client, settings, request, err) ? obtain(&fetch, err) : NULL;
    bool ok = choice && describe(&fetch, choice->commit, out, err);
    if (!ok && err->code == ERR_DISK_FULL)
        error_set(err, ERR_DISK_FULL, "", "%s; free some space, or move HF_HUB_CACHE",
                  err->message);

    choice_free(&fetch.cached);
    choice_free(&fetch.current);
    hub_client_close(&fetch.client);
    hub_cache_close(&fetch.cache);
    return ok || fail_context(err, "%s", hub_source_text(&request->source).text);
}
