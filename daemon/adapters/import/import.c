#include "adapters/import/import.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "adapters/import/state.h"
#include "adapters/own_text.h"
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

static uint64_t pool_bytes(const struct import *import)
{
    return (uint64_t)import->binding.row.pages * import->catalog->contents.base.page.bytes;
}

static bool check(struct import *import, struct error *err)
{
    const struct import_request *request = import->request;
    struct content_table *contents = &import->catalog->contents;
    struct binding *binding = &import->binding;
    json_t *ignored_keys = json_array();
    for (const char *const *key = request->ignored_keys; key && *key; key++)
        json_array_append_new(ignored_keys, json_text(*key));
    bool ok = import_advance(import, IMPORT_CHECK, 0, import->file_bytes, err) &&
              import_offer_head_options(import, err) &&
              binding_open(contents, import->staged, ignored_keys, binding, err) &&
              import_settle_head_options(import, err) &&
              own_text_check(contents, import->staged, &import->files, binding, err);
    json_decref(ignored_keys);
    if (!ok)
        return false;

    if (request->max_bytes && pool_bytes(import) > request->max_bytes)
        return fail(err, ERR_TOO_LARGE,
                    "it takes %s, but adapters may take %s of the pool; raise "
                    "--adapter-memory-fraction or --pool-size",
                    size_text(pool_bytes(import)).text, size_text(request->max_bytes).text);
    return true;
}

static bool read_defaults(struct import *import, struct sampling_defaults *out, struct error *err)
{
    if (import->request->defaults)
        *out = *import->request->defaults;
    else if (!sampling_defaults_read(import->staged, out, import->binding.warnings, err))
        return false;
    import->defaults = sampling_defaults_text(out);
    return true;
}

static void compare_with_live(struct import *import)
{
    const char *name = import->request->name;
    struct adapter_list versions = {0};
    if (!name || !catalog_versions(import->catalog, name, &versions, NULL))
        return;
    const struct adapter_row *live = adapter_list_find(&versions, versions.rows[0].live);
    enum task task = peft_summary(import->binding.peft)->task;
    if (live && live->content->head.task != task)
        json_array_append_new(
            import->binding.warnings,
            json_sprintf("it %s, but version %u %s, so clients must change routes",
                         task_description(task), live->number,
                         task_description(live->content->head.task)));
    if (live && !live->needs_rebase)
        own_text_compare(&import->binding, live->content, live->number);
    adapter_list_free(&versions);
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
        !catalog_check_name(import->catalog, request->name, err))
        return false;
    if (request->restricted && (request->origin != IMPORT_HUB || s3_is_source(request->source)))
        return fail_field(err, "restricted",
                          "only a version from the hub can be restricted, since the hub decides "
                          "who may use it");
    import->staged = import_new_folder(import, err);
    if (!import->staged || !import_fetch(import, err))
        return false;
    if (!check(import, err) || !read_defaults(import, &out->defaults, err) ||
        !import_pack(import, err))
        return blame_source(import, err);
    compare_with_live(import);
    if (!import_publish(import, out, err))
        return false;

    out->digest = import->binding.row.digest;
    out->task = peft_summary(import->binding.peft)->task;
    out->rank = import->binding.row.rank;
    out->size_bytes = pool_bytes(import);
    out->file_bytes = import->file_bytes;
    snprintf(out->commit, sizeof out->commit, "%s", import->commit);
    out->details = json_incref(import->binding.details);
    out->warnings = json_incref(import->binding.warnings);
    return true;
}

/* A start has to work on a full disk, or nobody could remove anything. Finding that the option
 * gives what the catalog has takes no room there. */
static bool is_worth_another_try(const struct import_request *request, const struct error *err)
{
    return err->code == ERR_DISK_FULL && request->intent == IMPORT_MODULE;
}

static bool attempt(struct catalog *catalog, const struct import_request *request, bool in_memory,
                    struct import_result *out, struct error *err)
{
    struct import import = {.catalog = catalog, .request = request, .in_memory = in_memory};
    *out = (struct import_result){0};
    bool ok = run(&import, out, err);
    bool goes_on = !ok && !in_memory && is_worth_another_try(request, err);
    if (!ok && !goes_on && !request->dry_run && import.staged && err->code != ERR_CANCELLED)
        history_name_event(catalog->history, EVENT_FAILURE, request->name, "Could not add %s: %s",
                           request->name, err->message);
    binding_close(&import.binding);
    store_discard(import.staged);
    free(import.packed);
    free(import.files.items);
    free(import.source);
    return ok;
}

bool import_adapter(struct catalog *catalog, const struct import_request *request,
                    struct import_result *out, struct error *err)
{
    struct error again;
    return attempt(catalog, request, false, out, err) ||
           (is_worth_another_try(request, err) && attempt(catalog, request, true, out, &again));
}

void import_result_free(struct import_result *result)
{
    json_decref(result->details);
    json_decref(result->warnings);
    *result = (struct import_result){0};
}
