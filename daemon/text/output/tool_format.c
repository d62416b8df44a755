#include "text/output/tool_format.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/output/channels.h"

#define BLANKS " \t\r\n"
#define SPECIALS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Regexes for the header of a call in channels, before and after its recipient. */
#define CHANNEL_LEAD "(<\\|start\\|>assistant)?<\\|channel\\|>commentary"
#define CHANNEL_MIDDLE "(<\\|channel\\|>commentary)?( ?<\\|constrain\\|>json| json)?<\\|message\\|>"

/* A template is searched for their clues in this order. */
enum {
    QWEN_XML,
    GEMMA,
    CHANNELS,
    MISTRAL_NAMED,
    GRANITE,
    PHI,
    FUNCTOOLS,
    HERMES,
    MISTRAL,
    LLAMA
};

/* clang-format off */
static const struct tool_format formats[] = {
    [QWEN_XML] = {
        XML_KEY_START, "<tool_call>", "</tool_call>", BLANKS,
        .name_start = "<function=", .name_end = ">", .notation = NOTATION_XML,
        .specials = SPECIALS("</tool_call>"),
        .open = "", "<tool_call>\n", "\n</tool_call>", "\n", ""},
    [GEMMA] = {
        "<|tool_call>", "<|tool_call>", "<tool_call|>", BLANKS,
        .name_start = "call:", .name_end = "{", .notation = NOTATION_GEMMA,
        .specials = SPECIALS("<tool_call|>", GEMMA_QUOTE),
        .open = "", "<|tool_call>", "<tool_call|>", "", ""},
    [CHANNELS] = {
        "<|channel|>", " to=functions.", "", "",
        .name_start = "", .name_end = "", .has_channels = true,
        .specials = SPECIALS("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        .open = "", " to=functions.", "", "", ""},
    [MISTRAL_NAMED] = {
        "[ARGS]", "[TOOL_CALLS]", "", BLANKS, .short_ids = true,
        .name_start = "", .name_end = "[ARGS]",
        .specials = SPECIALS("[ARGS]", "[CALL_ID]"),
        .open = "", "[TOOL_CALLS]", "", "", ""},
    [GRANITE] = { /* Granite 3.1 writes the marker without its bars. */
        "<|tool_call|>", "<|tool_call|>", "<|/tool_call|>", BLANKS "[],",
        .other_marker = "<tool_call>", .arguments = "arguments",
        .specials = SPECIALS("<|/tool_call|>"),
        .open = "<|tool_call|>[", "", "", ", ", "]"},
    [PHI] = {
        "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", BLANKS "[],", .arguments = "arguments",
        .specials = SPECIALS("<|/tool_call|>"),
        .open = "<|tool_call|>[", "", "", ", ", "]<|/tool_call|>"},
    [FUNCTOOLS] = { /* vLLM's own template for Phi-4-mini asks for it. */
        "functools[", "functools[", "", BLANKS "],", .arguments = "arguments",
        .open = "functools[", "", "", ", ", "]"},
    [HERMES] = {
        "<tool_call>", "<tool_call>", "</tool_call>", BLANKS, .arguments = "arguments",
        .open = "", "<tool_call>\n", "\n</tool_call>", "\n", ""},
    [MISTRAL] = {
        "[TOOL_CALLS]", "[TOOL_CALLS]", "", BLANKS "[],", .short_ids = true, .arguments = "arguments",
        .specials = SPECIALS("[TOOL_CALLS]"),
        .open = "[", "", "", ", ", "]"},
    [LLAMA] = {
        "\"parameters\": ", "", "", BLANKS ";", .arguments = "parameters",
        .open = "", "", "", "; ", ""},
};
/* clang-format on */

const struct tool_format *tool_format_choose(uint32_t named, const struct chat *chat)
{
    static const int by_name[] = {HERMES, MISTRAL,  LLAMA,   QWEN_XML, QWEN_XML,
                                  GEMMA,  CHANNELS, GRANITE, HERMES,   FUNCTOOLS};
    const struct tool_format *taught = NULL;
    for (size_t i = 0; i < COUNT_OF(formats) && chat && !taught; i++)
        if (chat_template_mentions(chat, formats[i].clue))
            taught = &formats[i];
    /* One name stands for both of Mistral's, and one for both of Phi's. */
    if (named == 0 || (by_name[named - 1] == MISTRAL && taught == &formats[MISTRAL_NAMED]) ||
        (by_name[named - 1] == FUNCTOOLS && taught == &formats[PHI]))
        return taught;
    return &formats[by_name[named - 1]];
}

const struct tool_format *tool_format_plain(void)
{
    return &formats[LLAMA];
}

static json_t *name_of(const json_t *tool)
{
    return json_field(json_field(tool, "function"), "name");
}

void tool_format_write_calls(const struct tool_format *format, const json_t *calls,
                             struct buffer *out)
{
    format = format->arguments ? format : tool_format_plain();
    if (!strstr(format->open, format->marker) && !strstr(format->before, format->marker))
        buffer_append_text(out, format->marker);
    buffer_append_text(out, format->open);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        buffer_printf(out, "%s%s{\"name\": ", i > 0 ? format->separator : "", format->before);
        json_append(out, name_of(call));
        buffer_printf(out, ", \"%s\": ", format->arguments);
        json_append(out, json_field(json_field(call, "function"), "arguments"));
        buffer_printf(out, "}%s", format->after);
    }
    buffer_append_text(out, format->close);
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

/* Of a call that the model is free to make. In XML a string can spell every value. */
static json_t *optional_call_schema(const struct tool_format *format, const json_t *tool)
{
    if (tool_is_strict(tool))
        return arguments_schema(tool);
    json_t *values = format->notation == NOTATION_XML ? json_pack("{s:s}", "type", "string") : NULL;
    return json_pack("{s:s, s:o*}", "type", "object", "additionalProperties", values);
}

/* Takes the schema. `opening` comes before the name or its key, and `after` follows the call. */
static json_t *call_item(const struct tool_format *format, const json_t *tool, json_t *schema,
                         const char *opening, const char *after)
{
    struct buffer before = {0};
    bool is_xml = format->notation == NOTATION_XML;
    if (format->arguments) {
        buffer_printf(&before, "%s\"name\": ", opening);
        json_append(&before, name_of(tool));
        buffer_printf(&before, ", \"%s\": ", format->arguments);
    } else { /* Gemma's brace belongs to the arguments. */
        buffer_printf(
            &before, "%s%s%s%s%s", opening, format->name_start, json_string_value(name_of(tool)),
            format->notation == NOTATION_GEMMA ? "" : format->name_end, is_xml ? "\n" : "");
    }
    const char *end = format->arguments ? "}" : is_xml ? "</function>" : "";
    json_t *item = json_pack("{s:O, s:s, s:o, s:s+}", "name", name_of(tool), "before", before.data,
                             "schema", schema, "after", end, after);
    buffer_free(&before);
    return item;
}

/* Takes the schema. */
static json_t *listed_item(const struct tool_format *format, const json_t *tool, json_t *schema)
{
    char *opening = xasprintf("%s%s", format->before, format->arguments ? "{" : "");
    json_t *item = call_item(format, tool, schema, opening, format->after);
    free(opening);
    return item;
}

/* Completes a source with what both kinds have. */
static struct grammar_source source_of(const struct tool_format *format, enum grammar_kind kind,
                                       json_t *value)
{
    json_put_count(value, "notation", format->notation);
    if (format->has_channels)
        json_put(value, "middle", json_string(CHANNEL_MIDDLE));
    return (struct grammar_source){.kind = kind, .value = value};
}

/* Takes the items. */
static struct grammar_source list_of(const struct tool_format *format, json_t *items, bool several)
{
    json_t *list = json_pack("{s:s, s:s, s:s, s:b, s:o, s:s}", "open", format->open, "separator",
                             format->separator, "close", format->close, "several",
                             several && !format->has_channels, "items", items, "lead",
                             format->has_channels ? CHANNEL_LEAD : "");
    return source_of(format, GRAMMAR_LIST, list);
}

struct grammar_source tool_format_grammar(const struct tool_format *format, const json_t *tools,
                                          const char *name, bool several)
{
    json_t *items = json_array();
    for (size_t i = 0; i < (name ? 1 : json_array_size(tools)); i++) {
        const json_t *tool = name ? tools_find(tools, name) : json_array_get(tools, i);
        json_array_append_new(items, listed_item(format, tool, arguments_schema(tool)));
    }
    return list_of(format, items, several);
}

struct grammar_source tool_format_answer_grammar(const struct tool_format *format,
                                                 const json_t *tools, const json_t *schema,
                                                 bool several)
{
    json_t *items = json_array(), *tool;
    size_t i;
    json_array_foreach (tools, i, tool)
        json_array_append_new(items, listed_item(format, tool, optional_call_schema(format, tool)));
    struct grammar_source source = list_of(format, items, several);
    json_object_set(source.value, "answer", (json_t *)schema);
    if (format->has_channels)
        json_put(source.value, "answer_lead", json_string(CHANNELS_ANSWER_LEAD));
    if (format == &formats[MISTRAL]) /* Its forced calls leave the marker out. */
        json_put(source.value, "lead", json_string("\\[TOOL_CALLS\\] ?"));
    return source;
}

bool tool_is_strict(const json_t *tool)
{
    return json_is_true(json_field(json_field(tool, "function"), "strict"));
}

bool tools_have_strict(const json_t *tools)
{
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (tool_is_strict(json_array_get(tools, i)))
            return true;
    return false;
}

struct grammar_source tool_format_strict_grammar(const struct tool_format *format,
                                                 const json_t *tools)
{
    /* Llama 3.2 often writes a call's type before its name. */
    static const char opening[] = "\\{[ \n]{0,8}(\"type\": ?\"function\",[ \n]{0,8})?";
    json_t *items = json_array(), *tool;
    size_t i;
    json_array_foreach (tools, i, tool)
        json_array_append_new(items,
                              call_item(format, tool, optional_call_schema(format, tool), "", ""));
    /* Where no marker tells them apart, an object without a name is an answer in JSON. */
    json_t *other = *format->marker ? NULL
                                    : json_pack("{s:{s:b}, s:b}", "properties", "name", false,
                                                "additionalProperties", true);
    json_t *marked = json_pack("{s:s, s:s, s:s, s:s, s:b, s:o, s:o*}", "marker", format->marker,
                               "closer", format->closer, "filler", format->filler, "opening",
                               format->arguments ? opening : "", "each_marked", !format->arguments,
                               "items", items, "other", other);
    if (format->other_marker)
        json_put(marked, "other_marker", json_string(format->other_marker));
    return source_of(format, GRAMMAR_MARKED, marked);
}
