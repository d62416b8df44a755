#include "api/dialects/openai/input.h"

#include <string.h>

#include "base/json/size.h"
#include "base/memory.h"
#include "text/tokenizer/config.h"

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

/* The parts that vLLM reads as text, and the member that holds it. */
static const struct {
    const char *type, *key;
} text_parts[] = {
    {"text", "text"},       {"input_text", "text"},   {"output_text", "text"},
    {"refusal", "refusal"}, {"thinking", "thinking"}, {"tool_reference", "name"},
};

static bool read_part(const json_t *part, struct span *text, struct error *err)
{
    /* vLLM takes an image without a type, by its key. */
    const char *type = json_field(part, "image_url") ? "image_url" : "text", *key = NULL;
    if (!json_read_string(part, "type", &type, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(text_parts); i++)
        if (strcmp(type, text_parts[i].type) == 0)
            key = text_parts[i].key;
    if (!key)
        return fail(err, ERR_INVALID, "a content part of type '%.40s' is not supported, only text",
                    type);
    const json_t *value = json_is_string(part) ? part : json_object_get(part, key);
    *text = span_of_json(value);
    return json_is_string(value) || json_is_null(value) ||
           fail(err, ERR_INVALID, "a content part needs a string as its %s", key);
}

/* Gateways leave this line of Anthropic's clients in a system message. It differs in each request,
 * so that nothing after it would come from the prefix cache. vLLM removes it too. */
static struct span without_billing_line(struct span text)
{
    if (!span_starts_with(text, span_of("x-anthropic-billing-header")))
        return text;
    size_t end = span_find(text, 0, span_of("\n"));
    return span_part(text, end == SIZE_MAX ? text.length : end + 1, text.length);
}

/* The parts that are not empty become lines of one string. A refusal stands in for no content. */
static bool flatten_content(json_t *message, struct error *err)
{
    const json_t *content = json_field(message, "content");
    if (content && !json_is_array(content) && !json_is_string(content))
        return fail(err, ERR_INVALID, "content must be a string, null or an array of parts");
    if (json_array_size(content) + json_string_length(content) == 0)
        content = json_field(message, "refusal");
    bool is_system = span_is(span_of_json(json_field(message, "role")), "system");
    if (json_is_string(content) && !is_system)
        return json_object_set(message, "content", (json_t *)content) == 0;

    struct buffer text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < (json_is_string(content) ? 1 : json_array_size(content)); i++) {
        struct span line = span_of("");
        ok = read_part(json_is_string(content) ? content : json_array_get(content, i), &line, err);
        line = is_system ? without_billing_line(line) : line;
        if (line.length > 0 && text.length > 0)
            buffer_append_byte(&text, '\n');
        buffer_append(&text, line.data, line.length);
    }
    json_object_set_new(message, "content", json_bytes(buffer_text(&text), text.length));
    buffer_free(&text);
    return ok;
}

/* On the wire a call's arguments are JSON inside a string. Any that are not an object become {},
 * as in vLLM: a call that max_tokens cut stays in the history, and must not fail every later turn.
 */
static void open_arguments(json_t *function)
{
    json_t *given = json_field(function, "arguments");
    struct span text = span_of_json(given);
    struct error ignored;
    json_t *arguments = json_is_string(given)
                            ? json_parse_exact(text.data, text.length, "arguments", &ignored)
                            : json_incref(given);
    if (!json_is_object(arguments) || json_wide_number(arguments)) {
        json_decref(arguments);
        arguments = json_object();
    }
    json_object_set_new(function, "arguments", arguments);
}

static size_t count_argument_values(const json_t *messages)
{
    size_t values = 0, i, j;
    json_t *message, *call;
    json_array_foreach (messages, i, message)
        json_array_foreach (json_field(message, "tool_calls"), j, call) {
            struct span text = span_of_json(json_field(json_field(call, "function"), "arguments"));
            values += json_count_values(text.data, text.length);
        }
    return values;
}

static bool open_tool_calls(json_t *message, struct error *err)
{
    const json_t *calls = json_field(message, "tool_calls");
    if (calls && !json_is_array(calls))
        return fail(err, ERR_INVALID, "tool_calls must be an array");
    if (json_array_size(calls) == 0)
        json_object_del(message, "tool_calls"); /* Templates test only whether the member exists. */
    calls = json_field(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = json_field(json_array_get(calls, i), "function");
        if (!json_is_string(json_field(function, "name")))
            return fail(err, ERR_INVALID, "tool_calls[%zu] must have a function with a name", i);
        open_arguments(function);
    }
    return true;
}

/* vLLM's name for it wins over the older one, and templates get both. */
static void copy_reasoning(json_t *message)
{
    json_t *reasoning = json_field(message, "reasoning");
    if (reasoning)
        json_object_set(message, "reasoning_content", reasoning);
    else if (json_field(message, "reasoning_content"))
        json_object_set(message, "reasoning", json_field(message, "reasoning_content"));
}

static bool normalize_message(json_t *message, struct error *err)
{
    if (!json_is_string(json_field(message, "role")))
        return fail(err, ERR_INVALID, "a message must be an object with a string as its role");
    if (json_field(message, "function_call"))
        return fail(err, ERR_INVALID, "function_call is not supported; use tool_calls");
    if (json_field(message, "audio"))
        return fail(err, ERR_INVALID, "audio is not supported, only text");
    copy_reasoning(message);
    return flatten_content(message, err) && open_tool_calls(message, err);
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

/* Templates read either of two variables, so both are set. */
static bool read_reasoning_effort(const json_t *body, json_t *variables, struct error *err)
{
    static const char *const efforts[] = {"none", "minimal", "low", "medium",
                                          "high", "xhigh",   "max"};
    const char *field = "reasoning_effort";
    json_t *effort = json_field(body, field);
    if (!effort)
        return true;
    size_t level = 0;
    while (level < COUNT_OF(efforts) && !span_is(span_of_json(effort), efforts[level]))
        level++;
    if (level == COUNT_OF(efforts))
        return fail_field(err, field, "%s must be none, minimal, low, medium, high, xhigh or max",
                          field);
    json_object_set(variables, field, effort);
    if (!json_field(variables, "enable_thinking"))
        json_object_set_new(variables, "enable_thinking", json_boolean(level > 0));
    return true;
}

static bool read_variables(const json_t *body, struct prompt_input *input, struct error *err)
{
    const char *field = "chat_template_kwargs";
    json_t *extras = json_field(body, field), *documents = json_field(body, "documents");
    if (extras && !json_is_object(extras))
        return fail_field(err, field, "%s must be an object", field);
    if (json_field(extras, "chat_template"))
        return fail_field(err, field, "%s.chat_template is not supported; leave it out", field);
    if (json_field(body, "chat_template"))
        return fail_field(err, "chat_template", "chat_template is not supported; leave it out");
    if (documents && !json_is_array(documents))
        return fail_field(err, "documents", "documents must be an array");
    input->variables = extras ? json_copy(extras) : json_object();
    if (documents)
        json_object_set(input->variables, "documents", documents);
    return read_reasoning_effort(body, input->variables, err);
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
    if (!json_check_values(count_argument_values(messages), MAX_REQUEST_VALUES,
                           "the tool calls' arguments", err))
        return fail_field(err, "messages", "messages: %s", err->message);
    input->messages = json_deep_copy(messages);
    for (size_t i = 0; i < json_array_size(input->messages); i++)
        if (!normalize_message(json_array_get(input->messages, i), err))
            return fail_field(err, "messages", "messages[%zu]: %s", i, err->message);
    return read_tools(body, input, err) && read_variables(body, input, err) &&
           read_ending(body, input, err) &&
           json_read_bool(body, "add_special_tokens", &input->add_special_tokens, err);
}
