#include "api/dialects/responses/request.h"

#include <stdio.h>
#include <stdlib.h>

#include "api/dialects/responses/items.h"
#include "api/dialects/responses/stored.h"
#include "api/http/caller.h"
#include "base/json/size.h"
#include "base/memory.h"
#include "base/os/clock.h"

static const struct unsupported_field unsupported[] = {
    {"background", {"false"}},
    {"conversation", {0}},
    {"prompt", {0}},
    {"truncation", {"\"disabled\""}},
    {"context_management", {"[]"}},
    {"moderation", {0}},
    {"messages", {0}},
    {"previous_input_messages", {"[]"}},
    {"enable_response_messages", {"false"}},
    {0},
};

/* Reasoning is always in the clear, and the other values are about hosted tools and images. */
static bool check_include(const json_t *body, struct error *err)
{
    const char *field = "include", *logprobs = "message.output_text.logprobs";
    const json_t *include = json_field(body, field);
    if (include && !json_is_array(include))
        return fail_field(err, field, "include must be an array");
    for (size_t i = 0; i < json_array_size(include); i++)
        if (translation_is(json_array_get(include, i), logprobs))
            return fail_field(err, field, "include: %s is not supported; use /v1/chat/completions",
                              logprobs);
    return true;
}

/* ---- The conversation */

static bool read_earlier_items(const char *id, const struct caller *caller,
                               struct response *response, struct translation *translation,
                               struct error *err)
{
    const char *field = "previous_response_id", *what = "the stored conversation";
    struct buffer text = {0};
    buffer_append_byte(&text, '[');
    if (!response_store_get(response->store, &caller->key.secret_digest, id, STORED_CONVERSATION,
                            &text, clock_now_us())) {
        buffer_free(&text);
        error_set(err, ERR_NOT_FOUND, field,
                  "there is no stored response '%.80s' for this key; send the whole conversation "
                  "as input",
                  id);
        return false;
    }
    buffer_append(&response->conversation, text.data + 1, text.length - 1);
    text.data[text.length - 1] = ']'; /* in place of the last comma */
    json_t *items =
        json_check_values(json_count_values(text.data, text.length), MAX_REQUEST_VALUES, what, err)
            ? json_parse_exact(text.data, text.length, what, err)
            : NULL;
    bool ok = items && responses_read_items(items, field, translation, err);
    json_decref(items);
    buffer_free(&text);
    return ok;
}

static bool read_new_items(const json_t *input, const struct caller *caller,
                           struct response *response, struct translation *translation,
                           struct error *err)
{
    json_t *items = json_is_string(input)
                        ? json_pack("[{s:s, s:O}]", "role", "user", "content", input)
                        : stored_resolve_references(response->store, caller, input, err);
    bool ok = items && responses_read_items(items, "input", translation, err);
    for (size_t i = 0; ok && response->is_stored && i < json_array_size(items); i++) {
        json_append(&response->conversation, json_array_get(items, i));
        buffer_append_byte(&response->conversation, ',');
    }
    json_decref(items);
    return ok;
}

/* Instructions are for one response, and are not stored with its conversation. */
static bool read_conversation(const json_t *body, const struct caller *caller,
                              struct response *response, struct translation *translation,
                              struct error *err)
{
    const json_t *instructions = json_field(body, "instructions");
    const json_t *input = json_field(body, "input");
    const char *previous = NULL;
    response->is_stored = true;
    if (!json_read_bool(body, "store", &response->is_stored, err) ||
        !json_read_string(body, "previous_response_id", &previous, err))
        return false;
    if (instructions && !json_is_string(instructions))
        return fail_field(err, "instructions", "instructions must be a string");
    if (input && !json_is_string(input) && !json_is_array(input))
        return fail_field(err, "input", "input must be a string or an array of items");
    if (json_string_length(instructions) > 0) {
        translation_turn(translation, "system");
        translation_add_text(translation, instructions);
    }
    if ((previous && !read_earlier_items(previous, caller, response, translation, err)) ||
        !read_new_items(input, caller, response, translation, err))
        return false;
    return json_array_size(translation_end_messages(translation)) > 0 ||
           fail_field(err, "input", "input must have at least one message");
}

/* ---- Tools */

static bool read_tool(json_t *tools, const json_t *tool, struct error *err)
{
    const char *type;
    if (!translation_need_string(tool, "type", &type, err))
        return false;
    if (!translation_is(json_field(tool, "type"), "function"))
        return fail(err, ERR_INVALID, "a tool of type '%.60s' is not supported, only function",
                    type);
    return translation_add_tool(tools, tool, "parameters", err);
}

static bool read_tool_choice(const json_t *body, json_t *chat, struct error *err)
{
    const char *field = "tool_choice";
    const json_t *choice = json_field(body, field), *type = json_field(choice, "type");
    const json_t *name = json_field(choice, "name");
    if (!choice || translation_is(choice, "auto") || translation_is(choice, "none") ||
        translation_is(choice, "required"))
        return true;
    if (json_is_string(type) && !translation_is(type, "function"))
        return fail_field(err, field, "a %s of type '%.60s' is not supported, only function", field,
                          json_string_value(type));
    if (!json_is_string(name))
        return fail_field(err, field,
                          "tool_choice must be \"none\", \"auto\", \"required\" or "
                          "{\"type\": \"function\", \"name\": ...}");
    json_put(chat, field, json_pack("{s:{s:O}}", "function", "name", name));
    return true;
}

/* ---- The output's form */

static bool read_text(const json_t *body, struct translation *translation, struct error *err)
{
    static const struct unsupported_field unsupported_text[] = {{"verbosity", {"\"medium\""}}, {0}};
    const char *field = "text.format";
    const json_t *text;
    if (!translation_read_object(body, "text", &text, err))
        return false;
    if (!unsupported_refuse(text, unsupported_text, err))
        return fail_field(err, "text", "text.%s", err->message);
    json_t *format = json_field(text, "format");
    if (!translation_is(json_field(format, "type"), "json_schema"))
        return translation_set(translation, "response_format", field, json_incref(format), err);
    if (!json_field(format, "schema"))
        return fail_field(err, field, "%s needs a schema", field);
    return translation_set(translation, "response_format", field,
                           json_pack("{s:s, s:O}", "type", "json_schema", "json_schema", format),
                           err);
}

static bool read_reasoning(const json_t *body, struct translation *translation, struct error *err)
{
    static const struct unsupported_field unsupported_reasoning[] = {
        {"context", {"\"auto\""}}, {"mode", {"\"standard\""}}, {"experimental", {"{}"}}, {0}};
    const json_t *reasoning;
    if (!translation_read_object(body, "reasoning", &reasoning, err))
        return false;
    if (!unsupported_refuse(reasoning, unsupported_reasoning, err))
        return fail_field(err, "reasoning", "reasoning.%s", err->message);
    return translation_set(translation, "reasoning_effort", "reasoning.effort",
                           json_incref(json_field(reasoning, "effort")), err);
}

/* ---- The body */

static json_t *settings_json(const json_t *body, const struct generation_request *request,
                             const struct response *response)
{
    static const char *const repeated[] = {
        "instructions", "max_output_tokens",
        "metadata",     "previous_response_id",
        "temperature",  "text",
        "tool_choice",  "tools",
        "top_p",
    };
    json_t *settings = json_pack(
        "{s:s, s:[], s:{s:{s:s}}, s:{}, s:b, s:b, s:s, s:{s:O?, s:n}}", "tool_choice", "auto",
        "tools", "text", "format", "type", "text", "metadata", "parallel_tool_calls",
        request->parallel_tool_calls, "store", response->is_stored, "truncation", "disabled",
        "reasoning", "effort", json_field(json_field(body, "reasoning"), "effort"), "summary");
    for (size_t i = 0; i < COUNT_OF(repeated); i++) {
        json_t *value = json_field(body, repeated[i]);
        if (value || !json_object_get(settings, repeated[i]))
            json_object_set(settings, repeated[i], value ? value : json_null());
    }
    return settings;
}

bool responses_translate(const json_t *body, const struct caller *caller, struct response *response,
                         struct translation *translation, struct error *err)
{
    const json_t *metadata;
    json_object_del(translation->chat, "stream_options"); /* A stream always ends with its usage. */
    return unsupported_refuse(body, unsupported, err) && check_include(body, err) &&
           translation_read_object(body, "metadata", &metadata, err) &&
           translation_read_tools(translation, read_tool, err) &&
           read_tool_choice(body, translation->chat, err) && read_text(body, translation, err) &&
           read_reasoning(body, translation, err) &&
           translation_set(translation, "max_tokens", "max_output_tokens",
                           json_incref(json_field(body, "max_output_tokens")), err) &&
           read_conversation(body, caller, response, translation, err);
}

bool responses_parse(const json_t *body, struct generation_request *request, struct error *err)
{
    struct response *response = request->dialect_state;
    struct translation translation = translation_start(body);
    bool ok = responses_translate(body, request->model.caller, response, &translation, err) &&
              translation_parse(&translation, request, err);
    translation_free(&translation);
    if (!ok)
        return false;
    request->input.field = "input";

    unsigned long long random[2];
    arc4random_buf(random, sizeof random);
    snprintf(response->token, sizeof response->token, "%016llx%016llx", random[0], random[1]);
    response->settings = settings_json(body, request, response);
    if (request->stream || response->is_stored)
        json_append(&response->settings_text, response->settings);
    if (response->is_stored &&
        response->conversation.length + response->settings_text.length > MAX_STORED_BYTES)
        return fail_field(err, "input",
                          "input: at most %s can be stored, with the tools and other settings; "
                          "send store: false",
                          size_text(MAX_STORED_BYTES).text);
    return true;
}
