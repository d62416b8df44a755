#include "api/openai_input.h"

#include <string.h>

#include "base/json_size.h"
#include "base/memory.h"

bool openai_read_prompts(const json_t *body, struct prompt_input *input, struct error *err)
{
    json_t *prompt = json_field(body, "prompt");
    input->field = "prompt";
    input->add_special_tokens = true;
    if (!prompt)
        return fail_field(err, "prompt", "prompt is required");

    const json_t *first = json_array_get(prompt, 0);
    bool several = json_is_string(first) || json_is_array(first);
    input->prompts = several ? json_incref(prompt) : json_pack("[O]", prompt);
    for (size_t i = 0; i < json_array_size(input->prompts); i++) {
        const json_t *item = json_array_get(input->prompts, i);
        if (!json_is_string(item) && !json_is_array(item))
            return fail_field(
                err, "prompt",
                "prompt must be a string, an array of token ids, or an array of those");
    }
    return json_read_bool(body, "add_special_tokens", &input->add_special_tokens, err);
}

/* ---- Messages. Templates expect what transformers gives them, which is not quite the wire's. */

static bool append_part(const json_t *part, struct buffer *text, struct error *err)
{
    const char *type = "text";
    if (!json_read_string(part, "type", &type, err))
        return false;
    if (strcmp(type, "text") != 0)
        return fail(err, ERR_INVALID, "a content part of type '%.40s' is not supported, only text",
                    type);
    const json_t *value = json_is_string(part) ? part : json_field(part, "text");
    if (!json_is_string(value))
        return fail(err, ERR_INVALID, "a content part needs a string as its text");
    buffer_append(text, json_string_value(value), json_string_length(value));
    return true;
}

/* Parts become lines of one string, and null an empty one. */
static bool flatten_content(json_t *message, struct error *err)
{
    const json_t *content = json_field(message, "content");
    if (json_is_string(content))
        return true;
    if (content && !json_is_array(content))
        return fail(err, ERR_INVALID, "content must be a string, null or an array of parts");
    struct buffer text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(content); i++) {
        if (i > 0)
            buffer_append_byte(&text, '\n');
        ok = append_part(json_array_get(content, i), &text, err);
    }
    json_object_set_new(message, "content", json_bytes(buffer_text(&text), text.length));
    buffer_free(&text);
    return ok;
}

/* On the wire a call's arguments are JSON inside a string. *values counts over all calls. */
static bool open_tool_calls(json_t *message, size_t *values, struct error *err)
{
    const json_t *calls = json_field(message, "tool_calls");
    if (calls && !json_is_array(calls))
        return fail(err, ERR_INVALID, "tool_calls must be an array");
    if (json_array_size(calls) == 0)
        json_object_del(message, "tool_calls"); /* Templates ask only whether it is there. */
    calls = json_field(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = json_field(json_array_get(calls, i), "function");
        const json_t *text = json_field(function, "arguments");
        if (!json_is_string(text))
            continue;
        *values += json_count_values(json_string_value(text), json_string_length(text));
        if (!json_check_values(*values, MAX_REQUEST_VALUES, "the tool calls' arguments", err))
            return false;
        json_t *arguments = json_string_length(text) == 0
                                ? json_object()
                                : json_parse_exact(json_string_value(text), json_string_length(text),
                                             "a tool call's arguments", err);
        if (!arguments)
            return false;
        json_object_set_new(function, "arguments", arguments);
    }
    return true;
}

static bool normalize_message(json_t *message, size_t *argument_values, struct error *err)
{
    if (!json_is_string(json_field(message, "role")))
        return fail(err, ERR_INVALID, "a message must be an object with a string as its role");
    return flatten_content(message, err) && open_tool_calls(message, argument_values, err);
}

static bool read_tools(const json_t *body, struct prompt_input *input, struct error *err)
{
    json_t *tools = json_field(body, "tools");
    bool ok = !tools || json_is_array(tools);
    for (size_t i = 0; ok && i < json_array_size(tools); i++)
        ok = json_is_string(json_field(json_field(json_array_get(tools, i), "function"), "name"));
    if (!ok)
        return fail_field(err, "tools", "tools must be an array of functions, each with a name");
    input->tools = json_array_size(tools) > 0 ? json_incref(tools) : NULL;
    return true;
}

static bool read_variables(const json_t *body, struct prompt_input *input, struct error *err)
{
    static const char *const passed_on[] = {"documents", "reasoning_effort"};
    json_t *extras = json_field(body, "chat_template_kwargs");
    if (extras && !json_is_object(extras))
        return fail_field(err, "chat_template_kwargs", "chat_template_kwargs must be an object");
    input->variables = extras ? json_copy(extras) : json_object();
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        if (json_field(body, passed_on[i]))
            json_object_set(input->variables, passed_on[i], json_field(body, passed_on[i]));
    return true;
}

static bool read_ending(const json_t *body, struct prompt_input *input, struct error *err)
{
    if (!json_read_bool(body, "continue_final_message", &input->continue_final_message, err))
        return false;
    input->add_generation_prompt = !input->continue_final_message;
    if (!json_read_bool(body, "add_generation_prompt", &input->add_generation_prompt, err))
        return false;
    if (input->add_generation_prompt && input->continue_final_message)
        return fail_field(err, "continue_final_message",
                          "continue_final_message and add_generation_prompt exclude each other");
    return true;
}

bool openai_read_messages(const json_t *body, struct prompt_input *input, struct error *err)
{
    const json_t *messages = json_field(body, "messages");
    input->field = "messages";
    if (json_array_size(messages) == 0)
        return fail_field(err, "messages", "messages must be an array of at least one message");
    input->messages = json_deep_copy(messages);
    size_t argument_values = 0;
    for (size_t i = 0; i < json_array_size(input->messages); i++)
        if (!normalize_message(json_array_get(input->messages, i), &argument_values, err))
            return fail_field(err, "messages", "messages[%zu]: %s", i, err->message);
    return read_tools(body, input, err) && read_variables(body, input, err) &&
           read_ending(body, input, err) &&
           json_read_bool(body, "add_special_tokens", &input->add_special_tokens, err);
}
