/* tenants.c - the routes for API keys, and for what they have used. */
#include <string.h>

#include "api/access/keys.h"
#include "api/admin/answers.h"

json_t *answer_keys(const struct call *call, struct error *err)
{
    (void)err;
    return json_pack("{s:o}", "keys", keys_list(call->admin->keys));
}

/* Up to the first comma or line end that is not escaped or between brackets. */
static size_t glob_length(const char *text)
{
    const char *at = text;
    for (bool bracketed = false; *at && *at != '\n' && (*at != ',' || bracketed); at++) {
        if (*at == '\\' && at[1] && at[1] != '\n')
            at++;
        else
            bracketed = bracketed ? *at != ']' : *at == '[' && strchr(at, ']');
    }
    return (size_t)(at - text);
}

/* No name starts or ends with a space, so those around a comma are dropped. */
static void split_globs(const char *text, json_t *globs)
{
    while (*(text += strspn(text, ", \r\n"))) {
        size_t length = glob_length(text), kept = length;
        while (strchr(" \r", text[kept - 1]))
            kept--;
        json_array_append_new(globs, json_stringn(text, kept));
        text += length;
    }
}

/* From a string or an array of them. */
static bool read_globs(const struct call *call, json_t *globs, struct error *err)
{
    json_t *texts = NULL;
    const char *text = "";
    if (json_is_array(json_field(call->arguments, "adapters"))
            ? !read_texts(call, "adapters", &texts, err)
            : !json_read_string(call->arguments, "adapters", &text, err))
        return false;
    split_globs(text, globs);
    for (size_t i = 0; i < json_array_size(texts); i++)
        split_globs(json_string_value(json_array_get(texts, i)), globs);
    return json_array_size(globs) > 0 ||
           fail_field(err, "adapters", "adapters is required, and can't be empty");
}

static json_t *unmatched_warnings(struct catalog *catalog, const json_t *globs)
{
    json_t *warnings = json_array();
    const struct adapter_list *list = catalog_share_list(catalog);
    for (size_t i = 0; i < json_array_size(globs); i++) {
        const char *glob = json_string_value(json_array_get(globs, i));
        size_t row = 0;
        while (row < list->count && !catalog_name_matches(glob, list->rows[row].name))
            row++;
        if (row == list->count)
            json_array_append_new(warnings, json_sprintf("no adapter matches '%s' yet", glob));
    }
    shared_list_release(list);
    return warnings;
}

static bool read_key_order(const struct call *call, json_t *globs, struct key_order *order,
                           struct error *err)
{
    *order = (struct key_order){required_text(call, "name", err), globs, LIMIT_UNSET, LIMIT_UNSET};
    return order->name &&
           json_read_count(call->arguments, "max_concurrent", 0, INT32_MAX, &order->max_concurrent,
                           err) &&
           json_read_count(call->arguments, "tokens_per_minute", 0, INT32_MAX,
                           &order->tokens_per_minute, err);
}

static bool read_digest(const struct call *call, struct digest *out, struct error *err)
{
    const char *text = required_text(call, "digest", err);
    return text &&
           ((digest_parse(text, out) && !digest_equal(out, &(struct digest){0})) ||
            fail_field(err, "digest", "digest must be a secret's SHA-256, in 64 hex digits"));
}

/* Takes the reference to the globs. `key` may be NULL. */
static json_t *with_warnings(const struct call *call, json_t *key, json_t *globs)
{
    if (key)
        json_put(key, "warnings", unmatched_warnings(call->admin->catalog, globs));
    json_decref(globs);
    return key;
}

/* In a new key, 0 could be meant as "none at all", so it is not taken for "no limit". */
static bool check_not_zero(uint32_t limit, const char *key, struct error *err)
{
    return limit || fail_field(err, key, "%s must be at least 1; leave it out for no limit", key);
}

json_t *answer_add_key(const struct call *call, struct error *err)
{
    struct key_order order;
    struct digest digest;
    bool has_digest = json_field(call->arguments, "digest");
    json_t *globs = json_array(), *key = NULL;
    if (read_key_order(call, globs, &order, err) && read_globs(call, globs, err) &&
        check_not_zero(order.max_concurrent, "max_concurrent", err) &&
        check_not_zero(order.tokens_per_minute, "tokens_per_minute", err) &&
        (!has_digest || read_digest(call, &digest, err)))
        key = keys_add(call->admin->keys, &order, has_digest ? &digest : NULL, err);
    return with_warnings(call, key, globs);
}

json_t *answer_change_key(const struct call *call, struct error *err)
{
    struct key_order order;
    json_t *globs = json_array(), *key = NULL;
    if (read_key_order(call, globs, &order, err) &&
        (!json_field(call->arguments, "adapters") || read_globs(call, globs, err)))
        key = keys_change(call->admin->keys, &order, err);
    return with_warnings(call, key, globs);
}

json_t *answer_remove_key(const struct call *call, struct error *err)
{
    struct keys *keys = call->admin->keys;
    struct digest digest;
    bool ok;
    if (!json_field(call->arguments, "digest")) {
        const char *name = required_text(call, "name", err);
        ok = name && keys_revoke(keys, name, err);
    } else if (json_field(call->arguments, "name")) {
        ok = fail_field(err, "digest", "give name or digest, not both");
    } else {
        ok = read_digest(call, &digest, err) && keys_revoke_digest(keys, &digest, err);
    }
    return ok ? json_copy(call->arguments) : NULL;
}

/* ---- Usage */

static bool read_group(const struct call *call, enum meter_group *out, struct error *err)
{
    const char *by = meter_group_name(BY_KEY);
    if (!json_read_string(call->arguments, "by", &by, err))
        return false;
    for (*out = BY_KEY; *out <= BY_DAY; (*out)++)
        if (strcmp(by, meter_group_name(*out)) == 0)
            return true;
    return fail_field(err, "by", "usage is by key, adapter or day, not by '%.80s'", by);
}

json_t *answer_usage(const struct call *call, struct error *err)
{
    struct meter_query query = {0};
    int64_t since_ms = 0, until_ms = INT64_MAX;
    if (!read_group(call, &query.by, err) ||
        !json_read_integer(call->arguments, "since_ms", 0, INT64_MAX, &since_ms, err) ||
        !json_read_integer(call->arguments, "until_ms", 0, INT64_MAX, &until_ms, err) ||
        !json_read_string(call->arguments, "key", &query.key, err))
        return NULL;
    if (until_ms < since_ms) {
        error_set(err, ERR_INVALID, "until_ms", "the period ends before it starts");
        return NULL;
    }
    query.since_s = since_ms / 1000;
    query.until_s = until_ms / 1000;
    return meter_report(call->admin->meter, &query, call->admin->models->base->served_name, err);
}
