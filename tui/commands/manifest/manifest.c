/* manifest.c - reads a manifest, which people edit, and refuses what it can't mean. */
#include "tui/commands/manifest/manifest.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/cli/suggestion.h"
#include "base/digest.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/name.h"
#include "base/text/retention.h"
#include "tui/client/reply.h"
#include "tui/commands/manifest/keys.h"

#define MANIFEST_FORMAT 2
#define LARGEST_BYTES (256 * MIB)

const json_t *manifest_version(const json_t *adapter, long long number)
{
    size_t i;
    const json_t *version;
    json_array_foreach (json_object_get(adapter, "versions"), i, version)
        if (integer_at(version, "version") == number)
            return version;
    return NULL;
}

json_t *manifest_by_name(const json_t *manifest)
{
    json_t *index = json_object(), *adapter;
    size_t i;
    json_array_foreach (json_object_get(manifest, "adapters"), i, adapter)
        json_object_set(index, text_at(adapter, "name"), adapter);
    return index;
}

bool manifest_check_members(json_t *object, const char *const *keys, size_t required,
                            struct error *err)
{
    if (!json_is_object(object))
        return fail(err, ERR_INVALID, "expected an object, such as {\"%s\": ...}", *keys);
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        struct suggestion nearest = suggestion_for(key);
        const char *const *known = keys;
        for (; *known && strcmp(*known, key) != 0; known++)
            suggestion_consider(&nearest, *known);
        if (!*known && nearest.best)
            return fail(err, ERR_INVALID, "unknown key \"%s\"; did you mean \"%s\"?", key,
                        nearest.best);
        if (!*known)
            return fail(err, ERR_INVALID, "unknown key \"%s\"", key);
    }
    for (size_t i = 0; i < required; i++)
        if (!json_object_get(object, keys[i]))
            return fail(err, ERR_INVALID, "\"%s\" is missing", keys[i]);
    return true;
}

static bool check_set(const json_t *object, const char *key, struct error *err)
{
    return json_field(object, key) || fail(err, ERR_INVALID, "\"%s\" can't be null", key);
}

/* Some tools write 2 as 2.0. It becomes an integer here, so that nothing later has to know. */
static bool read_version_number(json_t *object, const char *key, struct error *err)
{
    uint32_t number = 0;
    if (!json_read_count(object, key, 1, MAX_VERSION_NUMBER, &number, err))
        return false;
    if (number)
        json_object_set_new(object, key, json_integer(number));
    return true;
}

static bool check_texts(const json_t *version, const char *key, struct error *err)
{
    const json_t *keys = json_field(version, key);
    bool ok = !keys || json_is_array(keys);
    for (size_t i = 0; ok && i < json_array_size(keys); i++)
        ok = json_is_string(json_array_get(keys, i));
    return ok || fail(err, ERR_INVALID, "\"%s\" must be an array of strings", key);
}

static bool check_defaults(const json_t *version, struct error *err)
{
    const json_t *defaults = json_field(version, "defaults");
    return !defaults || json_is_object(defaults) ||
           fail(err, ERR_INVALID, "\"defaults\" must be an object, such as {\"top_k\": 1}");
}

static bool check_version(const json_t *adapter, json_t *version, struct error *err)
{
    static const char *const keys[] = {"version",      "source",   "digest",      "commit",
                                       "ignored_keys", "defaults", "restricted",  "files_digest",
                                       "task",         "labels",   "multi_label", NULL};
    const char *source = NULL, *digest = NULL, *commit = NULL, *files_digest = NULL;
    const char *task = NULL;
    bool restricted = false, multi_label = false;
    if (!manifest_check_members(version, keys, 2, err) || !check_set(version, "version", err) ||
        !check_set(version, "source", err) || !read_version_number(version, "version", err) ||
        !json_read_string(version, "source", &source, err) ||
        !json_read_string(version, "digest", &digest, err) ||
        !json_read_string(version, "files_digest", &files_digest, err) ||
        !json_read_string(version, "commit", &commit, err) ||
        !check_texts(version, "ignored_keys", err) ||
        !json_read_string(version, "task", &task, err) || !check_texts(version, "labels", err) ||
        !json_read_bool(version, "multi_label", &multi_label, err) ||
        !check_defaults(version, err) || !json_read_bool(version, "restricted", &restricted, err))
        return fail_context(err, "in \"versions\"");
    long long number = integer_at(version, "version");

    /* As `loractl show` and `check` print it. */
    if (digest && strncmp(digest, DIGEST_LABEL, strlen(DIGEST_LABEL)) == 0) {
        json_object_set_new(version, "digest", json_text(digest + strlen(DIGEST_LABEL)));
        digest = text_at(version, "digest");
    }
    if (digest && !digest_parse(digest, &(struct digest){0}))
        return fail(err, ERR_INVALID, "the digest of version %lld must be 64 hex digits", number);
    return manifest_version(adapter, number) == version ||
           fail(err, ERR_INVALID, "version %lld is there twice", number);
}

static bool check_reference(const json_t *adapter, json_t *holder, const char *key,
                            struct error *err)
{
    return !json_field(holder, key) ||
           (read_version_number(holder, key, err) &&
            manifest_version(adapter, integer_at(holder, key))) ||
           fail(err, ERR_INVALID, "\"%s\" must be the number of one of its versions", key);
}

static bool check_canary(const json_t *adapter, struct error *err)
{
    json_t *canary = json_field(adapter, "canary");
    if (!canary)
        return true;
    static const char *const keys[] = {"version", "share", "guard", NULL};
    bool guards = false;
    if (!manifest_check_members(canary, keys, 2, err) || !check_set(canary, "version", err) ||
        !check_reference(adapter, canary, "version", err) ||
        !json_read_bool(canary, "guard", &guards, err))
        return fail_context(err, "canary");
    double share = number_at(canary, "share");
    long long live = integer_at(adapter, "version");
    return (share > 0 && share < 1 && live && live != integer_at(canary, "version")) ||
           fail(err, ERR_INVALID,
                "a canary needs a share between 0 and 1, and another version that is live");
}

static bool check_adapter(json_t *adapter, struct error *err)
{
    static const char *const keys[] = {"name",   "version", "versions", "previous",
                                       "canary", "pinned",  "disabled", NULL};
    const char *name = NULL;
    bool flag = false;
    if (!manifest_check_members(adapter, keys, 3, err) || !check_set(adapter, "name", err) ||
        !json_read_string(adapter, "name", &name, err) ||
        !json_read_bool(adapter, "pinned", &flag, err) ||
        !json_read_bool(adapter, "disabled", &flag, err) || !name_check(name, NULL, err))
        return false;
    json_t *versions = json_object_get(adapter, "versions"), *version;
    if (!json_array_size(versions))
        return fail(err, ERR_INVALID, "\"versions\" must be an array with at least one version");
    size_t i;
    json_array_foreach (versions, i, version)
        if (!check_version(adapter, version, err))
            return false;
    return check_reference(adapter, adapter, "version", err) &&
           check_reference(adapter, adapter, "previous", err) && check_canary(adapter, err);
}

static bool check_manifest(json_t *manifest, struct error *err)
{
    static const char *const keys[] = {
        "adapters", "format",       "model",     "fingerprint", "adapter_memory_fraction",
        "keys",     "revoked_keys", "retention", NULL};
    const char *model = NULL, *fingerprint = NULL;
    double fraction = 0;
    uint32_t format = MANIFEST_FORMAT;
    if (!json_read_count(manifest, "format", 1, INT32_MAX, &format, err))
        return false;
    if (format > MANIFEST_FORMAT)
        return fail(err, ERR_UNSUPPORTED, "its format is newer than this loractl");
    if (!manifest_check_members(manifest, keys, 1, err) ||
        !json_read_string(manifest, "model", &model, err) ||
        !json_read_string(manifest, "fingerprint", &fingerprint, err) ||
        !json_read_number(manifest, "adapter_memory_fraction", 0, 1, &fraction, err))
        return false;
    if (fingerprint && !digest_parse(fingerprint, &(struct digest){0}))
        return fail(err, ERR_INVALID, "\"fingerprint\" must be 64 hex digits");
    const json_t *rules = json_field(manifest, "retention");
    if (rules && !retention_check(rules, false, err))
        return fail_context(err, "in \"retention\"");
    json_t *adapters = json_object_get(manifest, "adapters"), *names = json_object();
    bool ok = json_is_array(adapters) || fail(err, ERR_INVALID, "\"adapters\" must be an array");
    for (size_t i = 0; ok && i < json_array_size(adapters); i++) {
        json_t *adapter = json_array_get(adapters, i);
        const char *name = text_at(adapter, "name");
        ok = (check_adapter(adapter, err) &&
              (!json_object_get(names, name) || fail(err, ERR_INVALID, "it is there twice"))) ||
             fail_context(err, "adapter %zu, '%s'", i + 1, name);
        json_object_set(names, name, json_true());
    }
    json_decref(names);
    return ok && manifest_check_keys(manifest, err);
}

static void anchor_sources(json_t *manifest, const char *path)
{
    size_t i, j;
    json_t *adapter, *version;
    json_array_foreach (json_object_get(manifest, "adapters"), i, adapter)
        json_array_foreach (json_object_get(adapter, "versions"), j, version) {
            if (*text_at(version, "source") != '.')
                continue;
            char *anchored =
                xasprintf("%s%.*s%s", *path == '/' ? "" : "./", (int)(basename(path) - path), path,
                          text_at(version, "source"));
            json_object_set_new(version, "source", json_string_nocheck(anchored));
            free(anchored);
        }
}

/* The versions that format 1 exported had no sampling defaults, whatever their files say. */
static void migrate_format_1(json_t *manifest)
{
    size_t i, j;
    json_t *adapter, *version;
    json_array_foreach (json_object_get(manifest, "adapters"), i, adapter)
        json_array_foreach (json_object_get(adapter, "versions"), j, version)
            if (json_field(version, "digest") && !json_field(version, "defaults"))
                json_object_set_new(version, "defaults", json_object());
}

/* As a stream, since it may be a pipe. */
static bool read_text(const char *path, struct buffer *text, struct error *err)
{
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (!stream)
        return fail_errno(err, "%s", path);
    char piece[BUFSIZ];
    while (text->length <= LARGEST_BYTES && !feof(stream) && !ferror(stream))
        buffer_append(text, piece, fread(piece, 1, sizeof piece, stream));
    bool ok = !ferror(stream) || fail_errno(err, "%s", path);
    if (stream != stdin)
        fclose(stream);
    return ok && (text->length <= LARGEST_BYTES ||
                  fail(err, ERR_TOO_LARGE, "%s is too large to be a manifest", path));
}

json_t *manifest_read(const char *path, struct error *err)
{
    struct buffer text = {0};
    json_t *manifest = read_text(path, &text, err)
                           ? json_parse_unique(buffer_text(&text), text.length, path, err)
                           : NULL;
    buffer_free(&text);
    if (manifest && !check_manifest(manifest, err)) {
        error_prefix(err, "%s", path);
        json_decref(manifest);
        return NULL;
    }
    anchor_sources(manifest, path);
    if (number_at(manifest, "format") == 1)
        migrate_format_1(manifest);
    return manifest;
}
