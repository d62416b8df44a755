#include "api/dialects/responses/items.h"

#include <string.h>

#include "base/memory.h"

typedef void text_adder(struct translation *translation, const json_t *text);

static bool read_part(const json_t *part, text_adder *add, struct translation *translation,
                      struct error *err)
{
    static const struct {
        const char *type, *key;
    } kinds[] = {
        {"input_text", "text"},   {"output_text", "text"},    {"text", "text"},
        {"summary_text", "text"}, {"reasoning_text", "text"}, {"refusal", "refusal"},
    };
    const char *type;
    if (!translation_need_string(part, "type", &type, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (strcmp(type, kinds[i].type) != 0)
            continue;
        const json_t *text = json_field(part, kinds[i].key);
        add(translation, text);
        return json_is_string(text) || fail(err, ERR_INVALID, "%s must be a string", kinds[i].key);
    }
    return fail(err, ERR_INVALID, "a part of type '%.40s' is not supported, only text", type);
}

static bool read_parts(const json_t *item, const char *key, text_adder *add,
                       struct translation *translation, struct error *err)
{
    const json_t *parts = json_field(item, key);
    if (json_is_string(parts))
        add(translation, parts);
    else if (!json_is_array(parts))
        return fail(err, ERR_INVALID, "%s must be a string or an array of parts", key);
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (!read_part(json_array_get(parts, i), add, translation, err))
            return fail_context(err, "%s[%zu]", key, i);
    return true;
}

static bool read_message(const json_t *item, struct translation *translation, struct error *err)
{
    const json_t *role = json_field(item, "role");
    if (translation_is(role, "user"))
        translation_end_turn(translation);
    else if (!translation_is(role, "assistant") && !translation_is(role, "system") &&
             !translation_is(role, "developer"))
        return fail(err, ERR_INVALID, "role must be user, assistant, system or developer");
    if (json_field(item, "tool_calls"))
        return fail(err, ERR_INVALID, "tool_calls is not read here; send function_call items");
    translation_turn(translation, json_string_value(role));
    return read_parts(item, "content", translation_add_text, translation, err);
}

/* A summary stands in for reasoning that the item does not have in full, as in vLLM. */
static bool read_reasoning(const json_t *item, struct translation *translation, struct error *err)
{
    const json_t *content = json_field(item, "content");
    bool in_full = content && (!json_is_array(content) || json_array_size(content) > 0);
    if (!in_full && json_string_length(json_field(item, "encrypted_content")) > 0)
        return fail(err, ERR_INVALID,
                    "encrypted_content is another server's, and can't be read; leave it out");
    if (!in_full && json_array_size(json_field(item, "summary")) == 0)
        return true;
    translation_turn(translation, "assistant");
    return read_parts(item, in_full ? "content" : "summary", translation_add_reasoning, translation,
                      err);
}

static bool read_call(const json_t *item, struct translation *translation, struct error *err)
{
    const char *id, *name;
    const json_t *arguments = json_field(item, "arguments");
    if (!translation_need_string(item, "call_id", &id, err) ||
        !translation_need_string(item, "name", &name, err))
        return false;
    if (!json_is_string(arguments))
        return fail(err, ERR_INVALID, "arguments must be JSON in a string");
    translation_turn(translation, "assistant");
    translation_add_call(translation, id, name, arguments);
    return true;
}

static bool read_call_output(const json_t *item, struct translation *translation, struct error *err)
{
    const char *id;
    if (!translation_need_string(item, "call_id", &id, err))
        return false;
    translation_start_result(translation, id);
    return read_parts(item, "output", translation_add_text, translation, err);
}

static bool read_item(const json_t *item, struct translation *translation, struct error *err)
{
    static const struct {
        const char *type;
        bool (*read)(const json_t *item, struct translation *translation, struct error *err);
    } kinds[] = {
        {"message", read_message},
        {"reasoning", read_reasoning},
        {"function_call", read_call},
        {"function_call_output", read_call_output},
    };
    const char *type = "message";
    if (!json_read_string(item, "type", &type, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strcmp(type, kinds[i].type) == 0)
            return kinds[i].read(item, translation, err);
    return fail(err, ERR_INVALID,
                "an item of type '%.40s' is not supported; message, reasoning, function_call, "
                "function_call_output and item_reference are",
                type);
}

bool responses_read_items(const json_t *items, const char *field, struct translation *translation,
                          struct error *err)
{
    for (size_t i = 0; i < json_array_size(items); i++)
        if (!read_item(json_array_get(items, i), translation, err))
            return fail_field(err, field, "%s[%zu]: %s", field, i, err->message);
    return true;
}
