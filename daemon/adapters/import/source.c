/* source.c - finds an adapter's files in a folder, on the hub or in S3, and copies them. */
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "adapters/catalog/state.h"
#include "adapters/import/files.h"
#include "adapters/import/state.h"
#include "base/files/file.h"
#include "base/files/other_formats.h"
#include "base/memory.h"
#include "base/size.h"
#include "hub/hub.h"
#include "hub/s3/s3.h"

#define MAX_SOURCE_BYTES (64 * GIB)

/* Stands for a folder that holds a whole adapter and the file `path`. */
static bool adapter_with(void *path, const char *name)
{
    return strcmp(name, path) == 0 || strcmp(name, PEFT_CONFIG_FILE) == 0 ||
           strcmp(name, "adapter_model.bin") == 0;
}

bool import_wants_file(const char *path)
{
    struct adapter_files chosen = {0};
    struct error ignored;
    adapter_choose_files(path, adapter_with, (void *)path, &chosen, &ignored);
    for (size_t i = 0; i < chosen.count; i++)
        if (strcmp(chosen.names[i], path) == 0)
            return true;
    return false;
}

static bool check_size(uint64_t file_bytes, struct error *err)
{
    return file_bytes <= MAX_SOURCE_BYTES ||
           fail(err, ERR_TOO_LARGE, "its files have %s, and the limit for an adapter is %s",
                size_text(file_bytes).text, size_text(MAX_SOURCE_BYTES).text);
}

/* ---- From a folder */

static bool count_copied(void *context, uint64_t size_bytes, struct error *err)
{
    struct import *import = context;
    import->copied_bytes += size_bytes;
    return import_advance(import, IMPORT_DOWNLOAD, import->copied_bytes, import->file_bytes, err);
}

static bool list_files(struct import *import, const char *folder, struct error *err)
{
    struct adapter_files chosen;
    if (!adapter_choose_local_files(import->source, folder, &chosen, err))
        return false;
    for (size_t i = 0; i < chosen.count; i++) {
        file_list_add(&import->files, chosen.names[i]);
        char *path = path_join(folder, chosen.names[i]);
        struct stat status;
        import->file_bytes += stat(path, &status) == 0 ? status.st_size : 0;
        free(path);
    }
    return check_size(import->file_bytes, err) || fail_context(err, "%s", import->source);
}

static bool copy_folder(struct import *import, const char *folder, struct error *err)
{
    struct blob_meter meter = {count_copied, import};
    bool ok = list_files(import, folder, err);
    for (size_t i = 0; ok && i < import->files.count; i++) {
        struct file_row *file = &import->files.items[i];
        char *from = path_join(folder, file->name);
        char *to = blob_place(import->staged, file->name, err);
        ok = to && (file_is_weights(file) ? blob_copy : blob_read)(from, to, &meter, file, err);
        free(from);
        free(to);
    }
    return ok;
}

static bool fetch_path(struct import *import, struct error *err)
{
    char *folder = peft_find_folder(import->request->source, err);
    if (!folder && err->code == ERR_NOT_FOUND && import->request->origin == IMPORT_PATH_OR_HUB)
        return fail(err, ERR_NOT_FOUND,
                    "%s: no such file or folder; for the hub, write ORG/NAME@REVISION",
                    import->request->source);
    if (!folder)
        return false;
    import->source = realpath(folder, NULL);
    bool ok = (import->source || fail_errno(err, "%s", folder)) && copy_folder(import, folder, err);
    free(folder);
    return ok;
}

/* ---- From the hub */

struct listing {
    struct hub_file *files;
    size_t count;
};

static bool listing_has(void *context, const char *name)
{
    const struct listing *listing = context;
    for (size_t i = 0; i < listing->count; i++)
        if (fnmatch(name, listing->files[i].path, FNM_PATHNAME) == 0)
            return true;
    return false;
}

/* For a download, which a client can set off and which lands outside the store. */
static bool check_download_size(const struct import *import, uint64_t file_bytes,
                                uint64_t unwritten_bytes, struct error *err)
{
    uint64_t store_bytes = import->catalog->limits.store_bytes;
    if (store_bytes && file_bytes > store_bytes)
        return fail(err, ERR_TOO_LARGE, "its files have %s%s, but --store-size is %s",
                    unwritten_bytes ? "" : "at least ", size_text(file_bytes).text,
                    size_text(store_bytes).text);
    return check_size(file_bytes, err) &&
           (!import->request->on_demand ||
            catalog_check_disk(import->catalog, file_bytes, unwritten_bytes, true, err));
}

/* Trainers leave a config.json beside any adapter, and only one with a head needs it. The others
 * must still come from a cache that lacks it, so it is fetched in a second round. */
struct hub_visit {
    struct import *import;
    bool wants_config;
    bool lacks_config; /* the repository has one, and it was left out */
};

static bool select_adapter(struct hub_file *files, size_t count, void *context, struct error *err)
{
    struct hub_visit *visit = context;
    struct adapter_files chosen;
    if (!adapter_choose_files("the repository", listing_has, &(struct listing){files, count},
                              &chosen, err))
        return false;
    visit->lacks_config = false;
    for (size_t i = 0; i < chosen.count; i++) {
        if (visit->wants_config || strcmp(chosen.names[i], "config.json") != 0)
            hub_want(files, count, chosen.names[i]);
        else
            visit->lacks_config = true;
    }
    uint64_t file_bytes = 0;
    for (size_t i = 0; i < count; i++)
        file_bytes += files[i].wanted ? files[i].size_bytes : 0;
    return check_download_size(visit->import, file_bytes, file_bytes, err);
}

static void report_download(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
    struct error ignored; /* The hub client watches for cancellation itself. */
    import_advance(context, IMPORT_DOWNLOAD, done_bytes, total_bytes, &ignored);
}

static void report_wait(void *context, const char *notice)
{
    const struct import_request *request = ((struct import *)context)->request;
    if (request->waiting)
        request->waiting(request->progress_context, notice);
}

static struct hub_request request_for(struct import *import)
{
    return (struct hub_request){
        .needs_latest = import->request->needs_latest,
        .is_urgent = import->request->on_demand,
        .progress = report_download,
        .waiting = report_wait,
        .progress_context = import,
        .cancel = import->request->cancel,
    };
}

/* Nothing bounds the shared cache, so a client's import only reads it, when the hub is away. */
static bool fetch_for_client(const struct hub_settings *shared, const char *scratch,
                             const struct hub_request *request, struct hub_snapshot *snapshot,
                             struct error *err)
{
    struct hub_settings settings = *shared;
    if (shared->offline)
        return hub_fetch(shared, request, snapshot, err);
    snprintf(settings.cache_folder, sizeof settings.cache_folder, "%s", scratch);
    if (hub_fetch(&settings, request, snapshot, err))
        return true;
    settings = *shared;
    settings.offline = true;
    struct error uncached;
    return (err->code == ERR_NETWORK || err->code == ERR_TIMEOUT || err->code == ERR_OVERLOADED ||
            err->code == ERR_UNAVAILABLE) &&
           hub_fetch(&settings, request, snapshot, &uncached);
}

/* What a caller's token fetches stays out of the shared cache, which anyone's import can read. */
static bool fetch_hub(struct import *import, const char *scratch, struct error *err)
{
    struct hub_request request = request_for(import);
    request.select = select_adapter;
    struct hub_visit visit = {.import = import};
    request.select_context = &visit;
    request.token = import->request->token;
    struct hub_settings settings;
    struct hub_snapshot snapshot;
    if (!hub_source_parse(import->request->source, false, &request.source, err) ||
        !hub_settings_from_environment(&settings, err))
        return false;
    if (import->request->restricted || (request.token && *request.token))
        snprintf(settings.cache_folder, sizeof settings.cache_folder, "%s", scratch);
    do {
        if (import->request->on_demand
                ? !fetch_for_client(&settings, scratch, &request, &snapshot, err)
                : !hub_fetch(&settings, &request, &snapshot, err))
            return false;
        visit.wants_config = true;
    } while (visit.lacks_config && peft_folder_task(snapshot.folder) != TASK_GENERATE);
    import->source = xstrdup(hub_source_text(&request.source).text);
    snprintf(import->commit, sizeof import->commit, "%s", snapshot.commit);
    return copy_folder(import, snapshot.folder, err);
}

/* ---- From S3 */

struct bucket_visit {
    struct import *import;
    struct s3 *s3;
    const char *folder;
    uint64_t earlier_bytes; /* of the objects before the one under way */
    uint64_t done_bytes;
    struct error failure; /* the first that is not a missing object */
};

/* No listing gives the sizes beforehand, so the bounds are checked as the bytes arrive. */
static bool count_downloaded(void *context, uint64_t file_bytes, struct error *err)
{
    struct bucket_visit *visit = context;
    visit->done_bytes = visit->earlier_bytes + file_bytes;
    report_download(visit->import, visit->done_bytes, 0);
    return check_download_size(visit->import, visit->done_bytes, 0, err);
}

/* Asking for an object is downloading it, so the bucket need not be listed. */
static bool download_object(void *context, const char *name)
{
    struct bucket_visit *visit = context;
    name += *name == '*'; /* Without a listing, only a pattern's shortest match is found. */
    if (visit->failure.code)
        return false;
    visit->earlier_bytes = visit->done_bytes;
    struct error err;
    char *path = blob_place(visit->folder, name, &err);
    bool found = path && (path_is_file(path) ||
                          s3_download(visit->s3, name, path, count_downloaded, visit, &err));
    if (!found && err.code != ERR_NOT_FOUND)
        visit->failure = err;
    free(path);
    return found;
}

static bool fetch_s3(struct import *import, const char *scratch, struct error *err)
{
    const char *source = import->source = xstrdup(import->request->source);
    struct bucket_visit visit = {import, s3_open(source, request_for(import), err),
                                 .folder = scratch};
    if (!visit.s3)
        return fail_context(err, "%s", source);
    struct adapter_files chosen;
    bool exists = download_object(&visit, PEFT_CONFIG_FILE);
    bool whole = exists && adapter_choose_files(source, download_object, &visit, &chosen, err);
    if (whole && !visit.failure.code && !s3_check_unchanged(visit.s3, err))
        visit.failure = *err;
    s3_close(visit.s3);
    if (visit.failure.code)
        return fail(err, visit.failure.code, "%s: %s", source, visit.failure.message);
    if (!exists && other_format_advice(source))
        return fail(err, ERR_UNSUPPORTED, "%s: %s", source, other_format_advice(source));
    if (!exists)
        return fail(err, ERR_NOT_FOUND,
                    "%s has no " PEFT_CONFIG_FILE "; check the bucket and the prefix, and that "
                    "the adapter is in PEFT's format and not GGUF",
                    source);
    return whole && copy_folder(import, scratch, err);
}

static bool fetch_remote(struct import *import, struct error *err)
{
    char *scratch = import_new_folder(import, err);
    bool ok = scratch &&
              (s3_is_source(import->request->source) ? fetch_s3 : fetch_hub)(import, scratch, err);
    store_discard(scratch);
    return ok;
}

/* ---- Choosing */

/* A mistyped "adapters/sql" is a path if there is a folder "adapters": sending it to the hub would
 * leak the name, and could import a stranger's adapter. */
static bool means_hub(const char *source)
{
    struct hub_source parsed;
    struct error ignored;
    if (path_exists(source) || !hub_source_parse(source, false, &parsed, &ignored))
        return false;
    char *first = xmemdup(source, strcspn(source, "/"));
    bool local = path_is_folder(first) && !strchr(source, '@');
    free(first);
    return !local;
}

bool import_is_remote(const struct import_request *request)
{
    return request->origin == IMPORT_HUB ||
           (request->origin == IMPORT_PATH_OR_HUB &&
            (s3_is_source(request->source) || means_hub(request->source)));
}

bool import_fetch(struct import *import, struct error *err)
{
    const struct import_request *request = import->request;
    if (request->origin == IMPORT_STAGED) {
        import->source = xstrdup(request->source ? request->source : "an upload");
        return copy_folder(import, request->staged_folder, err);
    }
    if (!request->source || !*request->source)
        return fail(err, ERR_INVALID, "the source is empty; give a folder or ORG/NAME");
    return import_is_remote(request) ? fetch_remote(import, err) : fetch_path(import, err);
}
