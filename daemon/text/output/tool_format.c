#include "text/output/tool_format.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

static const struct tool_format formats[] = {
    {"<tool_call>", "<tool_call>", "</tool_call>", " \t\r\n", "arguments", false, "",
     "<tool_call>\n", "\n</tool_call>", "\n", ""},
    {"[TOOL_CALLS]", "[TOOL_CALLS]", "", " \t\r\n[],", "arguments", true, "[", "", "", ", ", "]"},
    {"\"parameters\": ", "", "", " \t\r\n;", "parameters", false, "", "", "", "; ", ""},
};

const struct tool_format *tool_format_choose(uint32_t named, const struct chat *chat)
{
    if (named > 0)
        return &formats[named - 1];
    for (size_t i = 0; i < COUNT_OF(formats) && chat; i++)
        if (chat_template_mentions(chat, formats[i].clue))
            return &formats[i];
    return NULL;
}

const struct tool_format *tool_format_plain(void)
{
    return &formats[COUNT_OF(formats) - 1];
}

static json_t *name_of(const json_t *tool)
{
    return json_field(json_field(tool, "function"), "name");
}

const json_t *tools_find(const json_t *tools, const char *name)
{
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (strcmp(json_string_value(name_of(json_array_get(tools, i))), name) == 0)
            return json_array_get(tools, i);
    return NULL;
}

/* Arguments are an object, even if the schema forgets to say so. Without a schema there are none.
 */
static json_t *arguments_schema(const json_t *tool)
{
    json_t *given = json_field(json_field(tool, "function"), "parameters");
    json_t *schema = given ? json_copy(given) : json_pack("{s:{}}", "properties");
    if (!json_field(schema, "type"))
        json_object_set_new(schema, "type", json_string("object"));
    return schema;
}

/* Takes the schema. `opening` comes before the name's key, and `after` follows the call. */
static json_t *call_item(const struct tool_format *format, const json_t *tool, json_t *schema,
                         const char *opening, const char *after)
{
    struct buffer before = {0};
    buffer_printf(&before, "%s\"name\": ", opening);
    json_append(&before, name_of(tool));
    buffer_printf(&before, ", \"%s\": ", format->arguments);
    json_t *item = json_pack("{s:O, s:s, s:o, s:s+}", "name", name_of(tool), "before", before.data,
                             "schema", schema, "after", "}", after);
    buffer_free(&before);
    return item;
}

static json_t *forced_item(const struct tool_format *format, const json_t *tool)
{
    char *opening = xasprintf("%s{", format->before);
    json_t *item = call_item(format, tool, arguments_schema(tool), opening, format->after);
    free(opening);
    return item;
}

json_t *tool_format_grammar(const struct tool_format *format, const json_t *tools, const char *name,
                            bool several)
{
    json_t *items = json_array();
    if (name)
        json_array_append_new(items, forced_item(format, tools_find(tools, name)));
    for (size_t i = 0; i < json_array_size(tools) && !name; i++)
        json_array_append_new(items, forced_item(format, json_array_get(tools, i)));
    return json_pack("{s:s, s:s, s:s, s:b, s:o}", "open", format->open, "separator",
                     format->separator, "close", format->close, "several", several, "items", items);
}

static bool is_strict(const json_t *tool)
{
    return json_is_true(json_field(json_field(tool, "function"), "strict"));
}

bool tools_have_strict(const json_t *tools)
{
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (is_strict(json_array_get(tools, i)))
            return true;
    return false;
}

json_t *tool_format_strict_grammar(const struct tool_format *format, const json_t *tools)
{
    /* Llama 3.2 often writes a call's type before its name. */
    static const char opening[] = "\\{[ \n]{0,8}(\"type\": ?\"function\",[ \n]{0,8})?";
    json_t *items = json_array(), *tool;
    size_t i;
    json_array_foreach (tools, i, tool) {
        json_t *schema =
            is_strict(tool) ? arguments_schema(tool) : json_pack("{s:s}", "type", "object");
        json_array_append_new(items, call_item(format, tool, schema, "", ""));
    }
    /* Where no marker tells them apart, an object without a name is an answer in JSON. */
    json_t *other = *format->marker ? NULL
                                    : json_pack("{s:{s:b}, s:b}", "properties", "name", false,
                                                "additionalProperties", true);
    return json_pack("{s:s, s:s, s:s, s:s, s:o, s:o*}", "marker", format->marker, "closer",
                     format->closer, "filler", format->filler, "opening", opening, "items", items,
                     "other", other);
}
