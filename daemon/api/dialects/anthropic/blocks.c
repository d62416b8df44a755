#include "api/dialects/anthropic/blocks.h"

#include <string.h>

#include "base/memory.h"

typedef bool block_reader(const json_t *block, const char *role, struct translation *translation,
                          struct error *err);

static bool read_content(const json_t *content, const char *role, struct translation *translation,
                         struct error *err);

static bool read_text(const json_t *block, const char *role, struct translation *translation,
                      struct error *err)
{
    const json_t *text = json_field(block, "text");
    translation_turn(translation, role);
    translation_add_text(translation, text);
    return json_is_string(text) || fail(err, ERR_INVALID, "text must be a string");
}

static bool read_thinking(const json_t *block, const char *role, struct translation *translation,
                          struct error *err)
{
    const json_t *text = json_field(block, "thinking");
    translation_turn(translation, role);
    translation_add_reasoning(translation, text);
    return json_is_string(text) || fail(err, ERR_INVALID, "thinking must be a string");
}

static bool read_tool_use(const json_t *block, const char *role, struct translation *translation,
                          struct error *err)
{
    const char *id, *name;
    const json_t *input;
    if (!translation_need_string(block, "id", &id, err) ||
        !translation_need_string(block, "name", &name, err) ||
        !translation_read_object(block, "input", &input, err))
        return false;
    if (!input)
        return fail(err, ERR_INVALID, "input is required");
    translation_turn(translation, role);
    translation_add_call(translation, id, name, input);
    return true;
}

/* Templates have no place for `is_error`, so the result's first line says it. */
static bool read_tool_result(const json_t *block, const char *role, struct translation *translation,
                             struct error *err)
{
    (void)role;
    const char *id;
    const json_t *content = json_field(block, "content");
    bool failed = translation_is(json_field(block, "status"), "failed");
    if (!translation_need_string(block, "tool_use_id", &id, err) ||
        !json_read_bool(block, "is_error", &failed, err))
        return false;
    if (translation_is(json_field(block, "status"), "running"))
        return fail(err, ERR_INVALID, "a tool_result whose status is running is not supported");
    translation_start_result(translation, id);
    if (failed) {
        json_t *line = json_string("Error:");
        translation_add_text(translation, line);
        json_decref(line);
    }
    return !content || read_content(content, "tool", translation, err);
}

static bool read_block(const json_t *block, const char *role, struct translation *translation,
                       struct error *err)
{
    static const struct {
        const char *type;
        const char *role; /* the only one that may have it, or NULL */
        block_reader *read;
    } kinds[] = {
        {"text", NULL, read_text},
        {"thinking", "assistant", read_thinking},
        {"tool_use", "assistant", read_tool_use},
        {"tool_result", "user", read_tool_result},
    };
    const char *type;
    if (!translation_need_string(block, "type", &type, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (strcmp(type, kinds[i].type) != 0)
            continue;
        if (kinds[i].role && strcmp(role, kinds[i].role) != 0)
            return fail(err, ERR_INVALID, "a %s block belongs in a message of the %s", type,
                        kinds[i].role);
        return kinds[i].read(block, role, translation, err);
    }
    return fail(err, ERR_INVALID,
                "a block of type '%.40s' is not supported; text, thinking, tool_use and "
                "tool_result are",
                type);
}

static bool read_content(const json_t *content, const char *role, struct translation *translation,
                         struct error *err)
{
    if (!json_is_string(content) && !json_is_array(content))
        return fail(err, ERR_INVALID, "content must be a string or an array of blocks");
    if (json_array_size(content) == 0) {
        translation_turn(translation, role);
        translation_add_text(translation, content);
    }
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!read_block(json_array_get(content, i), role, translation, err))
            return fail_context(err, "block %zu", i);
    return true;
}

/* Messages of one role that follow each other are one turn, as in Anthropic's API. */
static bool read_message(const json_t *message, struct translation *translation, struct error *err)
{
    const json_t *role = json_field(message, "role");
    if (!translation_is(role, "user") && !translation_is(role, "assistant") &&
        !translation_is(role, "system"))
        return fail(err, ERR_INVALID, "role must be user, assistant or system");
    return read_content(json_field(message, "content"), json_string_value(role), translation, err);
}

/* The model goes on with an assistant's text that ends the messages. */
static void read_prefill(json_t *messages, json_t *chat)
{
    size_t count = json_array_size(messages);
    const json_t *last = json_array_get(messages, count - 1);
    if (!translation_is(json_field(last, "role"), "assistant") || json_field(last, "tool_calls") ||
        json_field(chat, "continue_final_message") || json_field(chat, "add_generation_prompt"))
        return;
    if (json_array_size(json_field(last, "content")) > 0)
        json_put(chat, "continue_final_message", json_true());
    else if (!json_field(last, "reasoning"))
        json_array_remove(messages, count - 1);
}

bool anthropic_read_messages(const json_t *body, struct translation *translation, struct error *err)
{
    const json_t *system = json_field(body, "system"), *messages = json_field(body, "messages");
    bool is_empty = (json_is_string(system) || json_is_array(system)) &&
                    json_string_length(system) + json_array_size(system) == 0;
    if (system && !is_empty && !read_content(system, "system", translation, err))
        return fail_field(err, "system", "system: %s", err->message);
    if (json_array_size(messages) == 0)
        return fail_field(err, "messages", "messages must be an array of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!read_message(json_array_get(messages, i), translation, err))
            return fail_field(err, "messages", "messages[%zu]: %s", i, err->message);
    read_prefill(translation_end_messages(translation), translation->chat);
    return true;
}
