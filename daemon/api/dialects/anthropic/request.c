#include "api/dialects/anthropic/request.h"

#include "api/dialects/anthropic/blocks.h"

static const struct unsupported_field unsupported[] = {
    {"container", {0}},
    {"mcp_servers", {"[]"}},
    {"compaction", {0}},
    {"fallbacks", {"[]"}},
    {"resumption", {0}},
    {"thread", {0}},
    {0},
};

/* An edit that keeps everything changes nothing, and coding agents send one with each request. */
static bool check_context_edits(const json_t *body, struct error *err)
{
    const char *field = "context_management";
    const json_t *management;
    if (!translation_read_object(body, field, &management, err))
        return false;
    const json_t *edits = json_field(management, "edits");
    for (size_t i = 0; i < json_array_size(edits); i++)
        if (!translation_is(json_field(json_array_get(edits, i), "keep"), "all"))
            return fail_field(err, field, "%s is not supported; leave it out", field);
    return true;
}

/* ---- Tools */

static bool read_tool(json_t *tools, const json_t *tool, struct error *err)
{
    const char *type = NULL;
    if (!json_read_string(tool, "type", &type, err))
        return false;
    if (type && !translation_is(json_field(tool, "type"), "custom"))
        return fail(err, ERR_INVALID,
                    "a tool of type '%.60s' is not supported, only your own with an input_schema",
                    type);
    if (!json_field(tool, "input_schema"))
        return fail(err, ERR_INVALID, "input_schema is required");
    return translation_add_tool(tools, tool, "input_schema", err);
}

static bool read_tool_choice(const json_t *body, struct translation *translation, struct error *err)
{
    const char *field = "tool_choice";
    const json_t *choice = json_field(body, field), *type = json_field(choice, "type");
    const json_t *name = json_field(choice, "name");
    bool only_one = false;
    if (!choice)
        return true;
    if (translation_is(type, "auto") || translation_is(type, "none"))
        json_object_set(translation->chat, field, (json_t *)type);
    else if (translation_is(type, "any"))
        json_put(translation->chat, field, json_string("required"));
    else if (translation_is(type, "tool") && json_is_string(name))
        json_put(translation->chat, field, json_pack("{s:{s:O}}", "function", "name", name));
    else
        return fail_field(err, field, "%s.type must be auto, any, none, or tool with a name",
                          field);
    return json_read_bool(choice, "disable_parallel_tool_use", &only_one, err) &&
           translation_set(translation, "parallel_tool_calls",
                           "tool_choice.disable_parallel_tool_use", only_one ? json_false() : NULL,
                           err);
}

/* ---- Thinking and the output's form */

/* The template's switch, unless the request sets it by name. */
static void switch_thinking(json_t *chat, bool on)
{
    const char *field = "chat_template_kwargs";
    json_t *given = json_field(chat, field);
    if ((given && !json_is_object(given)) || json_field(given, "enable_thinking"))
        return;
    json_put(chat, field, given ? json_copy(given) : json_object());
    json_put(json_field(chat, field), "enable_thinking", json_boolean(on));
}

static bool read_thinking(const json_t *body, struct translation *translation, struct error *err)
{
    const char *field = "thinking";
    const json_t *thinking = json_field(body, field), *type = json_field(thinking, "type");
    bool off = translation_is(type, "disabled"), fixed = translation_is(type, "enabled");
    if (!thinking)
        return true;
    if (!off && !fixed && !translation_is(type, "adaptive"))
        return fail_field(err, field, "thinking.type must be enabled, adaptive or disabled");
    uint32_t budget = 0;
    if (fixed && (!json_field(thinking, "budget_tokens") ||
                  !json_read_count(thinking, "budget_tokens", 0, INT32_MAX, &budget, err)))
        return fail_field(err, field, "thinking.budget_tokens must be a count of tokens");
    switch_thinking(translation->chat, !off);

    /* A budget of 0 also stops a model whose template has no switch. */
    bool omitted = translation_is(json_field(thinking, "display"), "omitted");
    return translation_set(translation, "thinking_token_budget", field,
                           off || fixed ? json_integer(budget) : NULL, err) &&
           translation_set(translation, "include_reasoning", "thinking.display",
                           omitted ? json_false() : NULL, err);
}

static bool read_format(const json_t *format, const char *field, struct translation *translation,
                        struct error *err)
{
    const json_t *schema = json_field(format, "schema");
    if (!format)
        return true;
    if (!translation_is(json_field(format, "type"), "json_schema") || !schema)
        return fail_field(err, field, "%s must have the type json_schema, and a schema", field);
    return translation_set(
        translation, "response_format", field,
        json_pack("{s:s, s:{s:O}}", "type", "json_schema", "json_schema", "schema", schema), err);
}

static bool read_output_config(const json_t *body, struct translation *translation,
                               struct error *err)
{
    static const struct unsupported_field unsupported_settings[] = {{"task_budget", {0}}, {0}};
    const json_t *config;
    return translation_read_object(body, "output_config", &config, err) &&
           unsupported_refuse(config, unsupported_settings, err) &&
           translation_set(translation, "reasoning_effort", "output_config.effort",
                           json_incref(json_field(config, "effort")), err) &&
           read_format(json_field(config, "format"), "output_config.format", translation, err) &&
           read_format(json_field(body, "output_format"), "output_format", translation, err);
}

/* ---- The body */

bool anthropic_translate(const json_t *body, struct translation *translation, struct error *err)
{
    return unsupported_refuse(body, unsupported, err) && check_context_edits(body, err) &&
           anthropic_read_messages(body, translation, err) &&
           translation_read_tools(translation, read_tool, err) &&
           read_tool_choice(body, translation, err) && read_thinking(body, translation, err) &&
           read_output_config(body, translation, err) &&
           translation_set(translation, "stop", "stop_sequences",
                           json_incref(json_field(body, "stop_sequences")), err);
}

bool anthropic_parse(const json_t *body, struct generation_request *request, struct error *err)
{
    if (!json_field(body, "max_tokens"))
        return fail_field(err, "max_tokens", "max_tokens is required");
    struct translation translation = translation_start(body);
    bool ok = anthropic_translate(body, &translation, err) &&
              translation_parse(&translation, request, err);
    translation_free(&translation);
    return ok;
}
