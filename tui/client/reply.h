/* reply.h - members of the daemon's JSON. One that is missing or null reads as empty, 0 or false.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/json/json.h"

static inline const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline bool text_is(const json_t *object, const char *key, const char *text)
{
    return strcmp(text_at(object, key), text) == 0;
}

static inline long long integer_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static inline double number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static inline bool true_at(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

/* A version's sampling defaults as JSON, which the caller frees; NULL if it has none. */
static inline char *defaults_text(const json_t *version)
{
    struct buffer text = {0};
    if (!json_object_size(json_field(version, "defaults")))
        return NULL;
    json_append(&text, json_field(version, "defaults"));
    return buffer_take(&text);
}
