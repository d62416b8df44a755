#include "hub/listing.h"

#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "hub/http/refusal.h"
#include "hub/http/url.h"
#include "hub/names.h"

enum {
    PAGE_LIMIT = 1000,
    FILE_LIMIT = 250000,
    PATH_LIMIT = 1024,
    FORMAT_VERSION = 1,
};

/* Small enough that FILE_LIMIT sizes add up without wrapping. */
#define SIZE_LIMIT_BYTES ((int64_t)1 << 45)

const char *hub_entry_etag(const struct hub_entry *entry)
{
    return *entry->lfs_sha256 ? entry->lfs_sha256 : entry->git_id;
}

void hub_listing_free(struct hub_listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->entries[i].path);
    free(listing->entries);
    *listing = (struct hub_listing){0};
}

static void append(struct hub_listing *listing, const char *path, struct hub_entry entry)
{
    listing->entries = array_reserve(listing->entries, &listing->capacity, listing->count + 1,
                                     sizeof *listing->entries);
    entry.path = xstrdup(path);
    listing->entries[listing->count++] = entry;
}

static int compare_paths(const void *a, const void *b)
{
    return strcmp(((const struct hub_entry *)a)->path, ((const struct hub_entry *)b)->path);
}

static void sort(struct hub_listing *listing)
{
    if (listing->count > 0)
        qsort(listing->entries, listing->count, sizeof *listing->entries, compare_paths);
}

/* Empty for anything but a string without NUL. */
static const char *text_of(const json_t *value)
{
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : "";
}

static bool copy_digest(const json_t *value, char *out, size_t digits)
{
    if (!hub_is_hex(text_of(value), digits))
        return false;
    memcpy(out, text_of(value), digits + 1);
    return true;
}

static bool copy_git_id(const json_t *value, char out[HUB_COMMIT_BYTES])
{
    return copy_digest(value, out, 40) || copy_digest(value, out, 64);
}

/* The hub and the cache give the same facts under different keys. */
struct entry_fields {
    const char *path;
    const json_t *size, *git_id, *lfs_sha256, *xet_hash;
};

static bool add_checked(struct hub_listing *listing, struct entry_fields fields, struct error *err)
{
    struct hub_entry entry = {0};
    int64_t size_bytes = -1;
    if (strlen(fields.path) > PATH_LIMIT || !hub_is_inner_path(fields.path))
        return fail(err, ERR_INVALID, "the hub lists the unsafe file name '%.200s'", fields.path);
    if (!fields.size || !json_as_integer(fields.size, &size_bytes) || size_bytes < 0 ||
        size_bytes > SIZE_LIMIT_BYTES)
        return fail(err, ERR_INVALID, "the hub lists an invalid size for %.200s", fields.path);
    if (!copy_git_id(fields.git_id, entry.git_id) ||
        (fields.lfs_sha256 && !copy_digest(fields.lfs_sha256, entry.lfs_sha256, 64)))
        return fail(err, ERR_INVALID, "the hub lists an invalid digest for %.200s", fields.path);
    if (listing->count == FILE_LIMIT)
        return fail(err, ERR_TOO_LARGE, "the repository has more than %d files", FILE_LIMIT);
    copy_digest(fields.xet_hash, entry.xet_hash, 64);
    entry.size_bytes = (uint64_t)size_bytes;
    append(listing, fields.path, entry);
    return true;
}

/* ---- From the hub */

bool hub_resolve_revision(struct hub_client *client, char commit[HUB_COMMIT_BYTES],
                          struct error *err)
{
    const struct hub_source *source = &client->request->source;
    char *revision = url_escape(source->revision, false);
    char *url = xasprintf("%s/api/models/%s/revision/%s", client->settings->endpoint,
                          source->repository, revision);
    json_t *model = hub_client_get_json(client, url, NULL, err);
    bool ok = model && (copy_git_id(json_field(model, "sha"), commit) ||
                        fail(err, ERR_INVALID, "the hub gave an invalid commit for the revision"));
    json_decref(model);
    free(url);
    free(revision);
    return ok;
}

static bool add_page(struct hub_listing *listing, const json_t *page, bool sent_token,
                     struct error *err)
{
    if (!json_is_array(page))
        return fail(err, ERR_INVALID, "the hub's answer is not a list of files");
    for (size_t i = 0; i < json_array_size(page); i++) {
        const json_t *item = json_array_get(page, i);
        if (strcmp(text_of(json_field(item, "type")), "file") != 0)
            continue;
        struct entry_fields fields = {
            .path = text_of(json_field(item, "path")),
            .size = json_field(item, "size"),
            .git_id = json_field(item, "oid"),
            .lfs_sha256 = json_field(json_field(item, "lfs"), "oid"),
            .xet_hash = json_field(item, "xetHash"),
        };
        /* Anyone may list a gated repository, but sees asterisks for its digests. */
        if (text_of(fields.lfs_sha256)[0] == '*')
            return refusal_gated(sent_token, err);
        if (!add_checked(listing, fields, err))
            return false;
    }
    return true;
}

bool hub_listing_request(struct hub_listing *listing, struct hub_client *client, const char *commit,
                         struct error *err)
{
    char *url = xasprintf("%s/api/models/%s/tree/%s?recursive=true", client->settings->endpoint,
                          client->request->source.repository, commit);
    bool ok = true;
    for (int pages = 1; ok && url; pages++) {
        char *next_url = NULL;
        json_t *page = hub_client_get_json(client, url, &next_url, err);
        ok = page && add_page(listing, page, client->token != NULL, err);
        if (ok && next_url && pages == PAGE_LIMIT)
            ok = fail(err, ERR_TOO_LARGE, "the file list has more than %d pages", PAGE_LIMIT);
        json_decref(page);
        free(url);
        url = next_url;
    }
    free(url);
    sort(listing);
    return ok;
}

/* ---- From and to the cache */

bool hub_listing_load(struct hub_listing *listing, const char *path)
{
    struct error ignored;
    json_t *root = json_parse_file(path, &ignored);
    json_t *files = json_field(root, "files");
    bool ok = json_integer_value(json_field(root, "format_version")) == FORMAT_VERSION &&
              json_is_object(files);
    for (void *at = json_object_iter(files); ok && at; at = json_object_iter_next(files, at)) {
        const json_t *item = json_object_iter_value(at);
        struct entry_fields fields = {
            .path = json_object_iter_key(at),
            .size = json_field(item, "size"),
            .git_id = json_field(item, "blob_id"),
            .lfs_sha256 = json_field(item, "lfs_sha256"),
            .xet_hash = json_field(item, "xet_hash"),
        };
        ok = add_checked(listing, fields, &ignored);
    }
    json_decref(root);
    if (!ok)
        hub_listing_free(listing);
    sort(listing);
    return ok;
}

static json_t *entry_json(const struct hub_entry *entry)
{
    json_int_t size = (json_int_t)entry->size_bytes;
    json_t *item = json_pack("{sIss}", "size", size, "blob_id", entry->git_id);
    if (*entry->lfs_sha256) {
        json_object_set_new(item, "lfs_sha256", json_text(entry->lfs_sha256));
        json_object_set_new(item, "lfs_size", json_integer(size));
    }
    if (*entry->xet_hash)
        json_object_set_new(item, "xet_hash", json_text(entry->xet_hash));
    return item;
}

bool hub_listing_save(const struct hub_listing *listing, const char *path, struct error *err)
{
    json_t *files = json_object();
    for (size_t i = 0; i < listing->count; i++)
        json_object_set_new(files, listing->entries[i].path, entry_json(&listing->entries[i]));
    json_t *root = json_pack("{siso}", "format_version", FORMAT_VERSION, "files", files);
    struct buffer text = {0};
    json_append(&text, root);
    bool ok = file_replace(path, text.data, text.length, err);
    buffer_free(&text);
    json_decref(root);
    return ok;
}

static struct hub_entry scanned_entry(const char *path, uint64_t size_bytes)
{
    struct hub_entry entry = {.size_bytes = size_bytes};
    char target[PATH_MAX] = "";
    const char *name = readlink(path, target, sizeof target - 1) > 0 ? basename(target) : "";
    if (hub_is_commit(name))
        snprintf(entry.git_id, sizeof entry.git_id, "%s", name);
    return entry;
}

void hub_listing_scan(struct hub_listing *listing, const char *folder)
{
    char *roots[] = {(char *)folder, NULL};
    FTS *walk = fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    if (!walk)
        return;
    for (const FTSENT *found = fts_read(walk); found; found = fts_read(walk)) {
        struct stat status;
        if (found->fts_level > 0 && stat(found->fts_path, &status) == 0 && S_ISREG(status.st_mode))
            append(listing, found->fts_path + strlen(folder) + 1,
                   scanned_entry(found->fts_path, (uint64_t)status.st_size));
    }
    fts_close(walk);
    sort(listing);
}
