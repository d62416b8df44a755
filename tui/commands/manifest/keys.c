#include "tui/commands/manifest/keys.h"

#include <stdlib.h>

#include "base/digest.h"
#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/name.h"
#include "tui/client/reply.h"
#include "tui/commands/manifest/manifest.h"

static const char *const limits[] = {"max_concurrent", "tokens_per_minute"};

/* A new object of the manifest's keys, by "name" or by "digest". */
static json_t *keys_by(const json_t *manifest, const char *member)
{
    json_t *index = json_object(), *key;
    size_t i;
    json_array_foreach (json_object_get(manifest, "keys"), i, key)
        json_object_set(index, text_at(key, member), key);
    return index;
}

/* A new object with a member for each digest. */
static json_t *revoked_set(const json_t *manifest)
{
    json_t *set = json_object(), *digest;
    size_t i;
    json_array_foreach (json_object_get(manifest, "revoked_keys"), i, digest)
        json_object_set(set, json_string_value(digest), json_true());
    return set;
}

/* A new string with all that matters of a key but its name. */
static json_t *describe(const json_t *key)
{
    struct buffer text = {0};
    buffer_printf(&text, DIGEST_LABEL "%s for ", text_at(key, "digest"));
    size_t i;
    const json_t *glob;
    json_array_foreach (json_object_get(key, "adapters"), i, glob)
        buffer_printf(&text, "%s%s", i ? "," : "", json_string_value(glob));
    for (i = 0; i < COUNT_OF(limits); i++)
        if (json_field(key, limits[i]))
            buffer_printf(&text, ", %s %lld", limits[i], integer_at(key, limits[i]));
    json_t *description = json_text(buffer_text(&text));
    buffer_free(&text);
    return description;
}

static bool are_alike(const json_t *a, const json_t *b)
{
    json_t *first = describe(a), *second = describe(b);
    bool alike = json_equal(first, second);
    json_decref(first);
    json_decref(second);
    return alike;
}

bool manifest_has_keys(const json_t *manifest)
{
    return json_array_size(json_object_get(manifest, "keys")) > 0;
}

/* ---- Reading */

/* The message never quotes the text, which may be a secret that was pasted by mistake. */
static bool check_digest(json_t *value, struct error *err)
{
    const char *text = json_is_string(value) ? json_string_value(value) : "";
    struct digest digest;
    if (text_starts_with(text, DIGEST_LABEL))
        text += strlen(DIGEST_LABEL);
    if (!digest_parse(text, &digest))
        return fail(err, ERR_INVALID, "a key's digest is its secret's SHA-256, in 64 hex digits");
    json_string_set(value, digest_text(&digest).text);
    return true;
}

static bool check_globs(json_t *key, struct error *err)
{
    if (json_is_string(json_object_get(key, "adapters")))
        json_object_set_new(key, "adapters", json_pack("[O]", json_object_get(key, "adapters")));
    const json_t *globs = json_object_get(key, "adapters");
    bool ok = json_array_size(globs) > 0;
    for (size_t i = 0; ok && i < json_array_size(globs); i++)
        ok = json_string_length(json_array_get(globs, i)) > 0;
    return ok || fail(err, ERR_INVALID, "\"adapters\" must be globs, such as [\"acme/*\"]");
}

static bool check_key(json_t *key, struct error *err)
{
    static const char *const members[] = {
        "name", "digest", "adapters", "max_concurrent", "tokens_per_minute", NULL};
    const char *name = "";
    if (!manifest_check_members(key, members, 3, err) ||
        !json_read_string(key, "name", &name, err) || !key_name_check(name, err) ||
        !check_digest(json_object_get(key, "digest"), err) || !check_globs(key, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        uint32_t limit = 0;
        if (!json_read_count(key, limits[i], 1, INT32_MAX, &limit, err))
            return false;
        json_object_set_new(key, limits[i], limit ? json_integer(limit) : json_null());
    }
    return true;
}

static bool check_unique(const json_t *manifest, const char *member, struct error *err)
{
    json_t *index = keys_by(manifest, member), *keys = json_object_get(manifest, "keys");
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(keys); i++) {
        const json_t *key = json_array_get(keys, i);
        ok = json_object_get(index, text_at(key, member)) == key ||
             fail(err, ERR_INVALID, "key %zu, '%s': another has the same %s", i + 1,
                  text_at(key, "name"), member);
    }
    json_decref(index);
    return ok;
}

bool manifest_check_keys(json_t *manifest, struct error *err)
{
    json_t *keys = json_field(manifest, "keys"), *revoked = json_field(manifest, "revoked_keys");
    if ((keys && !json_is_array(keys)) || (revoked && !json_is_array(revoked)))
        return fail(err, ERR_INVALID, "\"keys\" and \"revoked_keys\" must be arrays");
    size_t i;
    json_t *item;
    json_array_foreach (keys, i, item)
        if (!check_key(item, err))
            return fail_context(err, "key %zu, '%s'", i + 1, text_at(item, "name"));
    json_array_foreach (revoked, i, item)
        if (!check_digest(item, err))
            return fail_context(err, "item %zu of \"revoked_keys\"", i + 1);
    return check_unique(manifest, "name", err) && check_unique(manifest, "digest", err);
}

/* ---- Steps */

void manifest_mark_revoked(json_t *wanted, const json_t *other, const char *where)
{
    json_t *revoked = revoked_set(other), *key;
    size_t i;
    json_array_foreach (json_object_get(wanted, "keys"), i, key)
        if (json_object_get(revoked, text_at(key, "digest")))
            json_object_set_new(key, "revoked", json_text(where));
    json_decref(revoked);
}

/* Takes the reference to `rest`. No adapter has '@' in its name, so a key's failure stops no
 * adapter's steps. */
static void add_step(json_t *steps, const char *verb, const char *name, json_t *rest)
{
    json_t *step = json_pack("{s:o, s:o, s:i}", "action", json_sprintf("%s the key %s", verb, name),
                             "adapter", json_sprintf("@%s", name), "stage", 0);
    json_object_update_new(step, rest);
    json_array_append_new(steps, step);
}

static json_t *posting(const char *route, json_t *arguments)
{
    return json_pack("{s:s, s:o}", "route", route, "arguments", arguments);
}

/* A file that has a revoked key under this one's name is older than it, and can't mean to prune it.
 */
static bool replaces_revoked(const json_t *key, const json_t *wanted_by_name, const json_t *revoked)
{
    const json_t *older = json_object_get(wanted_by_name, text_at(key, "name"));
    return json_object_get(revoked, text_at(older, "digest"));
}

/* The file's revocations, and with `prune` those of the keys that it lacks. They are added to
 * `revoked`, which comes in as the daemon's. */
static void diff_revocations(json_t *steps, const json_t *present, const json_t *wanted, bool prune,
                             json_t *revoked)
{
    json_t *have = keys_by(present, "digest"), *want = keys_by(wanted, "digest");
    json_t *named = keys_by(wanted, "name"), *doomed = revoked_set(wanted), *value;
    const char *digest;
    json_object_foreach (have, digest, value)
        if (prune && manifest_has_keys(wanted) && !json_object_get(want, digest) &&
            !replaces_revoked(value, named, revoked))
            json_object_set(doomed, digest, json_true());
    json_object_foreach (doomed, digest, value) {
        if (json_object_get(revoked, digest))
            continue;
        const json_t *key = json_object_get(have, digest);
        char *name = key ? xstrdup(text_at(key, "name")) : xasprintf(DIGEST_LABEL "%.12s", digest);
        add_step(steps, "revoke", name,
                 posting("/admin/keys/remove", json_pack("{s:s}", "digest", digest)));
        free(name);
    }
    json_object_update_new(revoked, doomed);
    json_decref(have);
    json_decref(want);
    json_decref(named);
}

/* `present` is the daemon's key of that name, or NULL. */
static void diff_key(json_t *steps, const json_t *present, json_t *key)
{
    const char *name = text_at(key, "name");
    bool is_there = text_is(present, "digest", text_at(key, "digest"));
    if (json_field(key, "revoked")) {
        if (!is_there)
            add_step(steps, "add", name,
                     json_pack(
                         "{s:o}", "withheld",
                         json_sprintf("it was revoked %s, and stays so", text_at(key, "revoked"))));
    } else if (!present) {
        add_step(steps, "add", name, posting("/admin/keys", json_copy(key)));
    } else if (!is_there) {
        add_step(steps, "add", name,
                 json_pack("{s:s}", "error",
                           "here that name has another secret; `loractl key rm` or --prune "
                           "revokes that one"));
    } else if (!are_alike(present, key)) {
        json_t *arguments = json_copy(key);
        json_object_del(arguments, "digest");
        for (size_t i = 0; i < COUNT_OF(limits); i++)
            json_object_set_new(arguments, limits[i], json_integer(integer_at(key, limits[i])));
        add_step(steps, "change", name, posting("/admin/keys/change", arguments));
    }
}

json_t *manifest_key_steps(const json_t *present, const json_t *wanted, bool prune)
{
    json_t *steps = json_array(), *revoked = revoked_set(present), *key;
    json_t *have = keys_by(present, "name");
    diff_revocations(steps, present, wanted, prune, revoked);
    size_t i;
    json_array_foreach (json_object_get(wanted, "keys"), i, key) {
        const json_t *held = json_object_get(have, text_at(key, "name"));
        diff_key(steps, json_object_get(revoked, text_at(held, "digest")) ? NULL : held, key);
    }
    json_decref(have);
    json_decref(revoked);
    return steps;
}

/* ---- Comparing daemons */

json_t *manifest_key_facts(const json_t *manifest)
{
    json_t *facts = json_object(), *key;
    size_t i;
    json_array_foreach (json_object_get(manifest, "keys"), i, key) {
        char *what = xasprintf("key %s", text_at(key, "name"));
        json_object_set_new(facts, what, describe(key));
        free(what);
    }
    return facts;
}
