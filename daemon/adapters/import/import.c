#include "adapters/import/import.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "adapters/import/state.h"
#include "adapters/own_text.h"
#include "adapters/pack/copy.h"
#include "adapters/registry/state.h"
#include "base/files/file.h"
#include "base/size.h"
#include "formats/peft/peft.h"
#include "hub/s3/s3.h"

const char *import_stage_name(enum import_stage stage)
{
    static const char *const names[] = {
        [IMPORT_DOWNLOAD] = "download",
        [IMPORT_CHECK] = "check",
        [IMPORT_PACK] = "pack",
    };
    return names[stage];
}

char *import_new_folder(const struct import *import, struct error *err)
{
    return import->in_memory ? store_memory_folder(err)
                             : store_staging_folder(import->registry->library.store, err);
}

bool import_advance(const struct import *import, enum import_stage stage, uint64_t done_bytes,
                    uint64_t total_bytes, struct error *err)
{
    const struct import_request *request = import->request;
    if (request->progress)
        request->progress(request->progress_context, stage, done_bytes, total_bytes);
    return !request->cancel || !*request->cancel ||
           fail(err, ERR_CANCELLED, "the import was cancelled; nothing was changed");
}

static uint64_t pool_bytes(const struct import *import)
{
    return (uint64_t)import->content.row.pages * import->registry->library.base.page.bytes;
}

static bool check(struct import *import, struct error *err)
{
    const struct import_request *request = import->request;
    struct library *library = &import->registry->library;
    struct content *content = &import->content;
    json_t *ignored_keys = json_array();
    for (const char *const *key = request->ignored_keys; key && *key; key++)
        json_array_append_new(ignored_keys, json_text(*key));
    bool ok = import_advance(import, IMPORT_CHECK, 0, import->file_bytes, err) &&
              content_open(library, import->staged, ignored_keys, content, err) &&
              own_text_check(library, import->staged, &import->files, content, err);
    json_decref(ignored_keys);
    if (!ok)
        return false;

    if (request->max_bytes && pool_bytes(import) > request->max_bytes)
        return fail(err, ERR_TOO_LARGE,
                    "it takes %s, but adapters may take %s of the pool; raise "
                    "--adapter-memory-fraction or --pool-size",
                    size_text(pool_bytes(import)).text, size_text(request->max_bytes).text);
    content->row.digest = import->plain_digest =
        import_plain_digest(content->peft, &content->row.text);
    return true;
}

static bool read_defaults(struct import *import, struct sampling_defaults *out, struct error *err)
{
    if (import->request->defaults)
        *out = *import->request->defaults;
    else if (!sampling_defaults_read(import->staged, out, import->content.warnings, err))
        return false;
    import->defaults = sampling_defaults_text(out);
    return true;
}

static void compare_with_live(struct import *import)
{
    const char *name = import->request->name;
    struct adapter_list versions = {0};
    if (!name || !registry_versions(import->registry, name, &versions, NULL))
        return;
    const struct adapter_row *live = adapter_list_find(&versions, versions.rows[0].live);
    if (live && !live->needs_rebase)
        own_text_compare(&import->content, live->version, live->number);
    adapter_list_free(&versions);
}

static bool pack(struct import *import, struct error *err)
{
    struct library *library = &import->registry->library;
    uint64_t total_bytes = import->content.used_bytes;
    if (!import_advance(import, IMPORT_PACK, 0, total_bytes, err) ||
        !content_pack(library, &import->content, err))
        return false;

    if (!import->request->dry_run && !import->in_memory) {
        import->packed = path_join(import->staged, STORE_PACKED);
        if (!copy_write(library, &import->content, import->packed, err))
            return false;
        struct stat status;
        import->packed_bytes = stat(import->packed, &status) == 0 ? status.st_size : 0;
    }
    return import_advance(import, IMPORT_PACK, total_bytes, total_bytes, err);
}

/* A message should name the user's files, not the copies that were read. */
static bool blame_source(const struct import *import, struct error *err)
{
    size_t length = strlen(import->staged);
    for (char *at; err->code != ERR_DISK_FULL && (at = strstr(err->message, import->staged));) {
        const char *rest = at + length + (at[length] == '/');
        memmove(at, rest, strlen(rest) + 1);
    }
    return fail_context(err, "%s", import->source);
}

static bool run(struct import *import, struct import_result *out, struct error *err)
{
    const struct import_request *request = import->request;
    if ((request->name || !request->dry_run) &&
        !registry_check_name(import->registry, request->name, err))
        return false;
    if (request->restricted && (request->origin != IMPORT_HUB || s3_is_source(request->source)))
        return fail_field(err, "restricted",
                          "only a version from the hub can be restricted, since the hub decides "
                          "who may use it");
    import->staged = import_new_folder(import, err);
    if (!import->staged || !import_fetch(import, err))
        return false;
    if (!check(import, err) || !read_defaults(import, &out->defaults, err) || !pack(import, err))
        return blame_source(import, err);
    compare_with_live(import);
    if (!import_publish(import, out, err))
        return false;

    out->digest = import->content.row.digest;
    out->rank = import->content.row.rank;
    out->size_bytes = pool_bytes(import);
    out->file_bytes = import->file_bytes;
    snprintf(out->commit, sizeof out->commit, "%s", import->commit);
    out->details = json_incref(import->content.details);
    out->warnings = json_incref(import->content.warnings);
    return true;
}

/* A start has to work on a full disk, or nobody could remove anything. Finding that the option
 * gives what the catalog has takes no room there. */
static bool is_worth_another_try(const struct import_request *request, const struct error *err)
{
    return err->code == ERR_DISK_FULL && request->intent == IMPORT_MODULE;
}

static bool attempt(struct registry *registry, const struct import_request *request, bool in_memory,
                    struct import_result *out, struct error *err)
{
    struct import import = {.registry = registry, .request = request, .in_memory = in_memory};
    *out = (struct import_result){0};
    bool ok = run(&import, out, err);
    bool goes_on = !ok && !in_memory && is_worth_another_try(request, err);
    if (!ok && !goes_on && !request->dry_run && import.staged && err->code != ERR_CANCELLED)
        history_name_event(registry->history, EVENT_FAILURE, request->name, "Could not add %s: %s",
                           request->name, err->message);
    content_close(&import.content);
    store_discard(import.staged);
    free(import.packed);
    free(import.files.items);
    free(import.source);
    return ok;
}

bool import_adapter(struct registry *registry, const struct import_request *request,
                    struct import_result *out, struct error *err)
{
    struct error again;
    return attempt(registry, request, false, out, err) ||
           (is_worth_another_try(request, err) && attempt(registry, request, true, out, &again));
}

void import_result_free(struct import_result *result)
{
    json_decref(result->details);
    json_decref(result->warnings);
    *result = (struct import_result){0};
}
