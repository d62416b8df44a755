/* reply.h - members of the daemon's JSON. One that is missing or null reads as empty, 0 or false.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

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

/* An older daemon names no task. */
static inline bool generates_text(const json_t *adapter)
{
    return !json_field(adapter, "task") || strcmp(text_at(adapter, "task"), "generate") == 0;
}

/* A version's task with what its head does, which the caller frees; NULL if it generates text. */
static inline char *task_text(const json_t *version)
{
    if (generates_text(version))
        return NULL;
    const json_t *head = json_field(version, "head"), *labels = json_field(head, "labels");
    size_t count = json_array_size(labels), shown = count > 12 ? 10 : count;
    struct buffer text = {0};
    buffer_printf(&text, "%s, ", text_at(version, "task"));
    if (labels)
        buffer_printf(&text, "activation %s, labels", text_at(head, "activation"));
    else
        buffer_append_text(&text, true_at(head, "mean") ? "mean of all tokens" : "last token");
    for (size_t i = 0; i < shown; i++)
        buffer_printf(&text, "%s %s", i ? "," : "", json_string_value(json_array_get(labels, i)));
    if (shown < count)
        buffer_printf(&text, " and %zu more", count - shown);
    if (true_at(head, "as_chat"))
        buffer_append_text(&text, "; texts go into the chat template");
    if (json_field(head, "prompt"))
        buffer_printf(&text, "; prompt '%s'", text_at(head, "prompt"));
    return buffer_take(&text);
}
