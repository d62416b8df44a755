#include "api/dialects/openai/structure.h"

#include <string.h>

#include "base/memory.h"

static bool is_word(const json_t *value, const char *word)
{
    return json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

/* ---- Formats */

static bool read_response_format(const json_t *body, struct generation_request *request,
                                 struct error *err)
{
    const char *field = "response_format";
    const json_t *format = json_field(body, field), *type = json_field(format, "type");
    if (!format || is_word(type, "text") || (json_is_object(format) && !json_object_size(format)))
        return true;
    if (is_word(type, "json_object")) /* LoRAX's clients put a schema beside it. */
        return generation_request_set_grammar(request, field, GRAMMAR_SCHEMA,
                                              json_field(format, "schema"), err);
    if (!is_word(type, "json_schema"))
        return fail_field(err, field, "%s.type must be text, json_object or json_schema", field);
    json_t *schema = json_field(json_field(format, "json_schema"), "schema");
    if (!schema)
        return fail_field(err, field, "%s needs a schema in json_schema.schema", field);
    return generation_request_set_grammar(request, field, GRAMMAR_SCHEMA, schema, err);
}

static const struct {
    const char *name;
    const char *older_field;
    enum grammar_kind kind;
} structures[] = {
    {"json", "guided_json", GRAMMAR_SCHEMA},
    {"regex", "guided_regex", GRAMMAR_REGEX},
    {"choice", "guided_choice", GRAMMAR_CHOICE},
};

static bool read_structured_outputs(const json_t *body, struct generation_request *request,
                                    struct error *err)
{
    static const char *const unsupported[] = {"grammar", "structural_tag", "whitespace_pattern",
                                              "disable_any_whitespace",
                                              "disable_additional_properties"};
    const char *field = "structured_outputs";
    const json_t *outputs = json_field(body, field);
    if (outputs && !json_is_object(outputs))
        return fail_field(err, field, "%s must be an object", field);
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (json_field(outputs, unsupported[i]) &&
            !json_is_false(json_field(outputs, unsupported[i])))
            return fail_field(err, field, "%s.%s is not supported; json, regex and choice are",
                              field, unsupported[i]);
    for (size_t i = 0; i < COUNT_OF(structures); i++) {
        json_t *value = json_field(outputs, structures[i].name);
        if (value &&
            !generation_request_set_grammar(request, field, structures[i].kind, value, err))
            return false;
    }
    return !json_is_true(json_field(outputs, "json_object")) ||
           generation_request_set_grammar(request, field, GRAMMAR_SCHEMA, NULL, err);
}

bool openai_read_structure(const json_t *body, struct generation_request *request,
                           struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(structures); i++) {
        const char *field = structures[i].older_field;
        json_t *value = json_field(body, field);
        if (value &&
            !generation_request_set_grammar(request, field, structures[i].kind, value, err))
            return false;
    }
    return read_response_format(body, request, err) && read_structured_outputs(body, request, err);
}

/* ---- Tools */

bool openai_read_tool_choice(const json_t *body, struct generation_request *request,
                             struct error *err)
{
    const char *field = "tool_choice";
    const json_t *choice = json_field(body, field), *tools = request->input.tools;
    request->parallel_tool_calls = true;
    if (!json_read_bool(body, "parallel_tool_calls", &request->parallel_tool_calls, err))
        return false;
    if (!choice || is_word(choice, "auto") || is_word(choice, "none")) {
        request->tool_choice =
            tools && !is_word(choice, "none") ? TOOL_CHOICE_AUTO : TOOL_CHOICE_NONE;
        request->input.needs_tools = request->tool_choice == TOOL_CHOICE_AUTO;
        return true;
    }
    request->tool_choice = TOOL_CHOICE_FORCED;
    request->tool_name = json_string_value(json_field(json_field(choice, "function"), "name"));
    if (!request->tool_name && !is_word(choice, "required"))
        return fail_field(err, field,
                          "tool_choice must be \"none\", \"auto\", \"required\" or "
                          "{\"type\": \"function\", \"function\": {\"name\": ...}}");
    if (!tools)
        return fail_field(err, field, "this tool_choice needs tools, and a chat request");
    if (request->tool_name && !tools_find(tools, request->tool_name))
        return fail_field(err, field, "tool_choice names '%.64s', which is not among the tools",
                          request->tool_name);
    return true;
}

json_t *openai_tool_calls(const struct piece *piece)
{
    json_t *list = NULL, *function = NULL;
    struct reply_cursor cursor = piece->parts;
    for (struct part_event event; reply_next(&piece->choice->reply, &cursor, &event);) {
        const struct part *call = event.part;
        bool opens = event.step == PART_OPEN;
        if (call->kind != PART_CALL || event.step == PART_CLOSE)
            continue;
        if (opens || !function) {
            function = json_pack("{s:s*}", "name", opens ? call->name : NULL);
            json_t *entry = json_pack("{s:s*, s:s*, s:o}", "id", opens ? call->id : NULL, "type",
                                      opens ? "function" : NULL, "function", function);
            if (piece->choice->request->stream)
                json_object_set_new(entry, "index", json_integer((json_int_t)call->call_index));
            list = list ? list : json_array();
            json_array_append_new(list, entry);
        }
        json_object_set_new(function, "arguments", json_bytes(event.text, event.length));
    }
    return list;
}
