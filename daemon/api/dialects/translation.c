#include "api/dialects/translation.h"

#include <assert.h>
#include <string.h>

#include "api/dialects/openai/request.h"
#include "api/dialects/openai/tokenize.h"
#include "api/generation/generation.h"
#include "base/text/cstring.h"
#include "text/tokenizer/config.h"

/* ---- Fields */

bool translation_need_string(const json_t *object, const char *key, const char **out,
                             struct error *err)
{
    *out = NULL;
    return json_read_string(object, key, out, err) &&
           (*out || fail_field(err, key, "%s is required", key));
}

bool translation_read_object(const json_t *object, const char *key, const json_t **out,
                             struct error *err)
{
    *out = json_field(object, key);
    return !*out || (json_is_object(*out) && !json_wide_number(*out)) ||
           fail_field(err, key, "%s must be an object", key);
}

bool translation_is(const json_t *value, const char *word)
{
    return json_is_string(value) && span_is(span_of_json(value), word);
}

bool translation_add_tool(json_t *tools, const json_t *tool, const char *schema_key,
                          struct error *err)
{
    static const struct unsupported_field unsupported[] = {
        {"defer_loading", {"false"}},
        {"allowed_callers", {"[\"direct\"]"}},
        {"input_examples", {"[]"}},
        {"async", {"false"}},
        {0},
    };
    const char *name, *description = NULL;
    const json_t *schema;
    bool strict = false;
    if (!unsupported_refuse(tool, unsupported, err) ||
        !translation_need_string(tool, "name", &name, err) ||
        !json_read_string(tool, "description", &description, err) ||
        !translation_read_object(tool, schema_key, &schema, err) ||
        !json_read_bool(tool, "strict", &strict, err))
        return false;
    json_array_append_new(tools,
                          json_pack("{s:s, s:{s:s, s:s*, s:O*, s:o*}}", "type", "function",
                                    "function", "name", name, "description", description,
                                    "parameters", schema, "strict", strict ? json_true() : NULL));
    return true;
}

/* ---- Messages */

void translation_end_turn(struct translation *translation)
{
    struct buffer *reasoning = &translation->reasoning;
    if (reasoning->length > 0)
        json_put(translation->turn, "reasoning", json_bytes(reasoning->data, reasoning->length));
    buffer_free(reasoning);
    translation->turn = NULL;
}

void translation_turn(struct translation *translation, const char *role)
{
    if (translation_is(json_field(translation->turn, "role"), role))
        return;
    translation_end_turn(translation);
    translation->turn = json_pack("{s:s, s:[]}", "role", role, "content");
    json_array_append_new(translation->messages, translation->turn);
}

void translation_add_text(struct translation *translation, const json_t *text)
{
    if (json_string_length(text) > 0)
        json_array_append(json_field(translation->turn, "content"), (json_t *)text);
}

void translation_add_reasoning(struct translation *translation, const json_t *text)
{
    struct buffer *reasoning = &translation->reasoning;
    if (json_string_length(text) == 0)
        return;
    buffer_append_text(reasoning, reasoning->length > 0 ? "\n" : "");
    buffer_append(reasoning, json_string_value(text), json_string_length(text));
}

void translation_add_call(struct translation *translation, const char *id, const char *name,
                          const json_t *arguments)
{
    if (!json_field(translation->turn, "tool_calls"))
        json_put(translation->turn, "tool_calls", json_array());
    json_array_append_new(json_field(translation->turn, "tool_calls"),
                          json_pack("{s:s, s:s, s:{s:s, s:O}}", "id", id, "type", "function",
                                    "function", "name", name, "arguments", arguments));
}

void translation_start_result(struct translation *translation, const char *call_id)
{
    translation_end_turn(translation);
    translation_turn(translation, "tool");
    json_put(translation->turn, "tool_call_id", json_string(call_id));
}

json_t *translation_end_messages(struct translation *translation)
{
    translation_end_turn(translation);
    json_object_set(translation->chat, "messages", translation->messages);
    return translation->messages;
}

/* ---- The chat body */

struct translation translation_start(const json_t *body)
{
    return (struct translation){.chat = json_copy((json_t *)body), .messages = json_array()};
}

bool translation_set(struct translation *translation, const char *chat_name, const char *own_name,
                     json_t *value, struct error *err)
{
    if (!value)
        return true;
    if (json_field(translation->chat, chat_name)) {
        json_decref(value);
        return fail_field(err, chat_name, "%s and %s say the same thing; send only %s", chat_name,
                          own_name, own_name);
    }
    json_put(translation->chat, chat_name, value);
    assert(translation->renamed_count < MAX_RENAMED_FIELDS);
    translation->renamed[translation->renamed_count].chat = chat_name;
    translation->renamed[translation->renamed_count++].own = own_name;
    return true;
}

bool translation_read_tools(struct translation *translation, tool_reader *read, struct error *err)
{
    const json_t *given = json_field(translation->chat, "tools");
    if (given && !json_is_array(given))
        return fail_field(err, "tools", "tools must be an array");
    json_t *tools = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(given); i++)
        ok = read(tools, json_array_get(given, i), err) ||
             fail_field(err, "tools", "tools[%zu]: %s", i, err->message);
    json_put(translation->chat, "tools", tools);
    return ok;
}

static const char *own_name_of(const struct translation *translation, const char *name)
{
    for (size_t i = 0; name && i < translation->renamed_count; i++)
        if (strcmp(translation->renamed[i].chat, name) == 0)
            return translation->renamed[i].own;
    return name;
}

static bool blame_own_field(const struct translation *translation, struct error *err)
{
    struct error found = *err;
    const char *own = own_name_of(translation, found.field);
    if (text_starts_with(found.message, found.field))
        error_set(err, found.code, own, "%s%s", own, found.message + strlen(found.field));
    else
        error_set(err, found.code, own, "%s", found.message);
    return false;
}

bool translation_parse(const struct translation *translation, struct generation_request *request,
                       struct error *err)
{
    static const struct unsupported_field only_in_chat[] = {
        {"n", {"1"}},
        {"logprobs", {"false"}},
        {"top_logprobs", {"0"}},
        {"prompt_logprobs", {0}},
        {"return_token_ids", {"false"}},
        {0},
    };
    if (!unsupported_refuse(translation->chat, only_in_chat, err))
        return false;
    if (!openai_parse_chat(translation->chat, request, err))
        return blame_own_field(translation, err);
    request->calls_beside_schema = true; /* as in the vendors' own APIs; chat does as vLLM does */
    request->max_tokens_field = own_name_of(translation, request->max_tokens_field);
    request->grammar_field = own_name_of(translation, request->grammar_field);
    return true;
}

json_t *translation_count_tokens(struct translation *translation, const struct inference *inference,
                                 const struct caller *caller, struct error *err)
{
    json_object_del(translation->chat, "inputs"); /* It would make this LoRAX's /tokenize. */
    json_t *tokens = answer_tokenize(inference, caller, translation->chat, err);
    json_t *count = tokens ? json_pack("{s:O}", "input_tokens", json_field(tokens, "count")) : NULL;
    json_decref(tokens);
    return count;
}

void translation_free(struct translation *translation)
{
    json_decref(translation->chat);
    json_decref(translation->messages);
    buffer_free(&translation->reasoning);
}

/* ---- Streams */

void translation_write_event(struct buffer *out, json_t *event)
{
    buffer_append_text(out, "event: ");
    buffer_append_text(out, json_string_value(json_field(event, "type")));
    buffer_append_byte(out, '\n');
    generation_write_frame(out, event);
}
