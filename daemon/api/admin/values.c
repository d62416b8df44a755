/* values.c - readers of the arguments that several routes share. */
#include <string.h>

#include "api/admin/answers.h"

const char *required_text(const struct call *call, const char *key, struct error *err)
{
    const char *text = "";
    if (!json_read_string(call->arguments, key, &text, err))
        return NULL;
    if (!*text)
        error_set(err, ERR_INVALID, key, "%s is required, and can't be empty", key);
    return *text ? text : NULL;
}

bool read_texts(const struct call *call, const char *key, json_t **out, struct error *err)
{
    return read_many_texts(call, key, MAX_LIST_ITEMS, out, err);
}

bool read_many_texts(const struct call *call, const char *key, size_t most, json_t **out,
                     struct error *err)
{
    *out = json_field(call->arguments, key);
    if (json_array_size(*out) > most)
        return fail_field(err, key, "%s has %zu items, and the limit is %zu", key,
                          json_array_size(*out), most);
    bool ok = !*out || json_is_array(*out);
    for (size_t i = 0; ok && i < json_array_size(*out); i++) {
        const json_t *item = json_array_get(*out, i);
        ok = json_is_string(item) && strlen(json_string_value(item)) == json_string_length(item);
    }
    return ok || fail_field(err, key, "%s must be an array of strings", key);
}

bool read_expected_version(const struct call *call, uint32_t *out, struct error *err)
{
    *out = ANY_VERSION;
    return json_read_count(call->arguments, "expected_version", 0, ANY_VERSION - 1, out, err);
}

bool read_kept_versions(const struct call *call, const json_t **out, struct error *err)
{
    const json_t *numbers = *out = json_field(call->arguments, "keep");
    bool ok = !numbers || (json_is_array(numbers) && json_array_size(numbers) <= MAX_LIST_ITEMS);
    for (size_t i = 0; ok && i < json_array_size(numbers); i++)
        ok = json_is_integer(json_array_get(numbers, i));
    return ok || fail_field(err, "keep", "keep must be an array of at most %d version numbers",
                            MAX_LIST_ITEMS);
}

json_t *json_version_number(uint32_t number)
{
    return number ? json_integer(number) : json_null();
}
