#include "text/output/arguments.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "text/jinja/text.h"
#include "text/output/python_literal.h"

static bool is_among(char byte, const char *bytes)
{
    return byte && strchr(bytes, byte);
}

static bool is_blank(char byte)
{
    return is_among(byte, " \t\r\n");
}

/* ---- JSON */

void json_nesting_follow(struct json_nesting *nesting, char byte)
{
    if (nesting->in_string) {
        nesting->in_string = nesting->escaped || byte != '"';
        nesting->escaped = !nesting->escaped && byte == '\\';
        return;
    }
    nesting->in_string = byte == '"';
    nesting->depth += byte == '{' || byte == '[';
    nesting->depth -= nesting->depth > 0 && (byte == '}' || byte == ']');
}

static bool read_json(struct argument_reader *reader, char byte, struct buffer *out)
{
    size_t depth = reader->nesting.depth;
    if (reader->place == ARGUMENTS_AT_START && is_blank(byte))
        return false;
    reader->place = ARGUMENTS_AT_VALUE;
    json_nesting_follow(&reader->nesting, byte);
    buffer_append_byte(out, byte);
    return depth > 0 && reader->nesting.depth == 0;
}

/* It takes any bytes, since a character may come in several calls. */
static void append_escaped(struct buffer *out, struct span text)
{
    for (size_t i = 0; i < text.length; i++) {
        char byte = text.data[i];
        if (is_among(byte, "\"\\\n"))
            buffer_printf(out, "\\%c", byte == '\n' ? 'n' : byte);
        else if ((unsigned char)byte < ' ')
            buffer_printf(out, "\\u%04x", byte);
        else
            buffer_append_byte(out, byte);
    }
}

static void append_quoted(struct buffer *out, struct span text)
{
    buffer_append_byte(out, '"');
    append_escaped(out, text);
    buffer_append_byte(out, '"');
}

/* Templates print true, false and null as Python does. */
static struct span as_json_literal(struct span text)
{
    static const char *const words[][2] = {{"true", "true"}, {"false", "false"}, {"none", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (text.length == strlen(words[i][0]) && !strncasecmp(text.data, words[i][0], text.length))
            return span_of(words[i][1]);
    return text;
}

/* Appends a text as the value that it spells, if that has one of the types, and else as a string.
 */
static void append_typed(struct buffer *out, struct span text, unsigned types)
{
    struct span spelling = as_json_literal(text_strip_space(text, SIDE_BOTH));
    struct error ignored;
    json_t *value = json_parse_exact(spelling.data, spelling.length, "a value", &ignored);
    if (value && value_type_of(value) & types)
        buffer_append(out, spelling.data, spelling.length);
    else
        append_quoted(out, text);
    json_decref(value);
}

static void begin_item(struct argument_reader *reader, struct buffer *out)
{
    if (reader->needs_comma)
        buffer_append_text(out, ", ");
    reader->needs_comma = false;
}

/* Follows a text that runs up to `mark`, whose first byte occurs only once in it. Returns the
 * earlier bytes that are no mark after all. The byte is held too if `matched` is then above 0. */
static struct span match_mark(struct argument_reader *reader, const char *mark, char byte)
{
    size_t before = reader->matched;
    bool continues = mark[before] == byte;
    reader->matched = continues ? before + 1 : mark[0] == byte;
    return (struct span){mark, continues ? 0 : before};
}

/* ---- XML: <parameter=key>\nvalue\n</parameter> ... </function> */

static void add_to_value(struct argument_reader *reader, struct span text, struct buffer *out)
{
    if (reader->types == TYPE_STRING)
        append_escaped(out, text);
    else
        buffer_append(&reader->held, text.data, text.length);
}

/* For a value that can't be a string. Qwen3-Coder's first template prints a list as Python does. */
static void append_unquoted(struct buffer *out, struct span text)
{
    struct buffer json = {0};
    struct error ignored;
    python_literal_to_json(text_strip_space(text, SIDE_BOTH), &json);
    json_t *value = json_parse_exact(buffer_text(&json), json.length, "a value", &ignored);
    if (value && value_type_of(value) & (TYPE_ARRAY | TYPE_OBJECT))
        buffer_append(out, json.data, json.length);
    else
        append_typed(out, text, TYPE_ANY);
    json_decref(value);
    buffer_free(&json);
}

static void end_xml_value(struct argument_reader *reader, struct buffer *out)
{
    struct span text = {buffer_text(&reader->held), reader->held.length};
    unsigned types = reader->types;
    /* 007 is 7 where it can't be a string. */
    while (!(types & TYPE_STRING) && text.length > 1 && text.data[0] == '0' &&
           isdigit((unsigned char)text.data[1]))
        text = span_part(text, 1, text.length);
    if (types == TYPE_STRING)
        buffer_append_byte(out, '"');
    else if (!(types & TYPE_STRING))
        append_unquoted(out, text);
    else if (reader->constrained && !types_are_plain_text(types))
        append_typed(out, text, TYPE_ANY);
    else
        append_typed(out, text, types & ~(unsigned)TYPE_STRING);
    buffer_truncate(&reader->held, 0);
    reader->place = ARGUMENTS_AT_KEY;
    reader->needs_comma = true;
}

/* One newline at each end of a value is layout. */
static void read_xml_value(struct argument_reader *reader, char byte, struct buffer *out)
{
    bool is_layout = reader->at_first_byte && byte == '\n';
    reader->at_first_byte = false;
    if (is_layout)
        return;
    struct span released = match_mark(reader, XML_VALUE_END, byte);
    if (reader->matched == strlen(XML_VALUE_END)) {
        end_xml_value(reader, out);
        return;
    }
    if (reader->matched && !released.length)
        return;
    add_to_value(reader, span_of(reader->holds_newline ? "\n" : ""), out);
    add_to_value(reader, released, out);
    reader->holds_newline = byte == '\n';
    if (!reader->matched && !reader->holds_newline)
        add_to_value(reader, (struct span){&byte, 1}, out);
}

static void begin_xml_value(struct argument_reader *reader, struct span key, struct buffer *out)
{
    begin_item(reader, out);
    append_quoted(out, key);
    reader->types = schema_member_types(reader->schema, &key);
    buffer_append_text(out, reader->types == TYPE_STRING ? ": \"" : ": ");
    reader->place = ARGUMENTS_AT_VALUE;
    reader->matched = 0;
    reader->at_first_byte = true;
    reader->holds_newline = false;
}

static bool read_xml(struct argument_reader *reader, char byte, struct buffer *out)
{
    if (reader->place == ARGUMENTS_AT_START) {
        buffer_append_byte(out, '{');
        reader->place = ARGUMENTS_AT_KEY;
    }
    if (reader->place == ARGUMENTS_AT_VALUE) {
        read_xml_value(reader, byte, out);
        return false;
    }
    struct span tag = {buffer_text(&reader->held), reader->held.length};
    bool has_key = span_starts_with(tag, span_of(XML_KEY_START));
    if (byte != '>') {
        if (byte == '<' && !has_key)
            buffer_truncate(&reader->held, 0);
        buffer_append_byte(&reader->held, byte);
        return false;
    }
    bool ends = span_is(tag, "</function") || span_is(tag, "</tool_call");
    if (has_key)
        begin_xml_value(reader, span_part(tag, strlen(XML_KEY_START), tag.length), out);
    else if (ends)
        buffer_append_byte(out, '}');
    buffer_truncate(&reader->held, 0);
    return ends;
}

/* ---- Gemma: {key:<|"|>text<|"|>,other:[1,true]}. JSON's strings are read too. */

static bool is_in_object(const struct argument_reader *reader)
{
    return reader->closers.data[reader->closers.length - 1] == '}';
}

static void end_gemma_item(struct argument_reader *reader)
{
    reader->needs_comma = reader->place == ARGUMENTS_AT_VALUE;
    reader->place = reader->needs_comma ? ARGUMENTS_AT_COMMA : ARGUMENTS_AT_COLON;
    buffer_truncate(&reader->held, 0);
}

static void write_held_item(struct argument_reader *reader, struct buffer *out)
{
    struct span text = {buffer_text(&reader->held), reader->held.length};
    begin_item(reader, out);
    append_typed(out, text_strip_space(text, SIDE_BOTH),
                 reader->place == ARGUMENTS_AT_KEY ? TYPE_STRING : TYPE_ANY);
    end_gemma_item(reader);
}

static void read_gemma_text(struct argument_reader *reader, char byte, struct buffer *out)
{
    append_escaped(out, match_mark(reader, GEMMA_QUOTE, byte));
    if (!reader->matched)
        append_escaped(out, (struct span){&byte, 1});
    if (reader->matched < strlen(GEMMA_QUOTE))
        return;
    buffer_append_byte(out, '"');
    reader->in_text = false;
    reader->matched = 0;
    end_gemma_item(reader);
}

/* A byte of a key, a number, a literal, a JSON string or the quote that opens a text. */
static void hold_gemma_byte(struct argument_reader *reader, char byte, struct buffer *out)
{
    bool quoted = reader->nesting.in_string;
    if (quoted || (byte == '"' && !reader->held.length))
        json_nesting_follow(&reader->nesting, byte);
    if (reader->held.length || !is_blank(byte))
        buffer_append_byte(&reader->held, byte);
    if (quoted && !reader->nesting.in_string) {
        write_held_item(reader, out);
    } else if (reader->held.length && span_is(span_of_buffer(&reader->held), GEMMA_QUOTE)) {
        begin_item(reader, out);
        buffer_append_byte(out, '"');
        reader->in_text = true;
    }
}

static void open_container(struct argument_reader *reader, char byte, struct buffer *out)
{
    begin_item(reader, out);
    buffer_append_byte(out, byte);
    buffer_append_byte(&reader->closers, byte == '{' ? '}' : ']');
    reader->place = byte == '{' ? ARGUMENTS_AT_KEY : ARGUMENTS_AT_VALUE;
}

/* At a comma or a closing bracket. A member that lacks its value gets null. */
static void read_gemma_delimiter(struct argument_reader *reader, char byte, struct buffer *out)
{
    struct buffer *closers = &reader->closers;
    if (reader->held.length)
        write_held_item(reader, out);
    if (reader->place == ARGUMENTS_AT_COLON ||
        (reader->place == ARGUMENTS_AT_VALUE && is_in_object(reader))) {
        buffer_append_text(out, reader->place == ARGUMENTS_AT_COLON ? ": null" : "null");
        reader->needs_comma = true;
    }
    if (byte == ',') {
        reader->place = is_in_object(reader) ? ARGUMENTS_AT_KEY : ARGUMENTS_AT_VALUE;
        return;
    }
    buffer_append_byte(out, closers->data[closers->length - 1]);
    buffer_truncate(closers, closers->length - 1);
    reader->place = ARGUMENTS_AT_COMMA;
    reader->needs_comma = true;
}

static bool read_gemma(struct argument_reader *reader, char byte, struct buffer *out)
{
    bool at_key = reader->place == ARGUMENTS_AT_KEY, at_value = reader->place == ARGUMENTS_AT_VALUE;
    bool is_mark = !reader->nesting.in_string;
    if (reader->place == ARGUMENTS_AT_START) {
        open_container(reader, '{', out);
    } else if (reader->in_text) {
        read_gemma_text(reader, byte, out);
    } else if (is_mark && is_among(byte, at_key && reader->held.length ? "}" : ",]}")) {
        read_gemma_delimiter(reader, byte, out);
    } else if (is_mark && byte == ':' && (at_key || reader->place == ARGUMENTS_AT_COLON)) {
        if (at_key)
            write_held_item(reader, out);
        buffer_append_text(out, ": ");
        reader->place = ARGUMENTS_AT_VALUE;
    } else if (at_value && !reader->held.length && is_among(byte, "{[")) {
        open_container(reader, byte, out);
    } else if (at_key || at_value) {
        hold_gemma_byte(reader, byte, out);
    }
    return reader->closers.length == 0;
}

bool argument_reader_feed(struct argument_reader *reader, char byte, struct buffer *out)
{
    return reader->notation == NOTATION_XML     ? read_xml(reader, byte, out)
           : reader->notation == NOTATION_GEMMA ? read_gemma(reader, byte, out)
                                                : read_json(reader, byte, out);
}

void argument_reader_free(struct argument_reader *reader)
{
    buffer_free(&reader->held);
    buffer_free(&reader->closers);
}
