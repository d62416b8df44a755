/* tenants.c - the routes that add, list and remove API keys. */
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

json_t *answer_add_key(const struct call *call, struct error *err)
{
    const char *name = required_text(call, "name", err);
    uint32_t max_concurrent = 0;
    json_t *globs = json_array(), *key = NULL;
    if (name && read_globs(call, globs, err) &&
        json_read_count(call->arguments, "max_concurrent", 1, INT32_MAX, &max_concurrent, err))
        key = keys_add(call->admin->keys, name, globs, max_concurrent, err);
    if (key) {
        json_put(key, "warnings", unmatched_warnings(call->admin->catalog, globs));
        history_event(call->admin->tiers.history, EVENT_CHANGE, NULL, NULL,
                      "Added the key %s for %s", name,
                      json_string_value(json_field(key, "adapters")));
    }
    json_decref(globs);
    return key;
}

json_t *answer_remove_key(const struct call *call, struct error *err)
{
    const char *name = required_text(call, "name", err);
    if (!name || !keys_remove(call->admin->keys, name, err))
        return NULL;
    history_event(call->admin->tiers.history, EVENT_CHANGE, NULL, NULL, "Removed the key %s", name);
    return json_pack("{s:s}", "name", name);
}
