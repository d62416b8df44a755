#include "text/output/tool_parser.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

/* Arguments that start later than this among an object's members wait for its end. */
#define MAX_HEAD_MEMBERS 4
#define MAX_NAME_BYTES 1024

struct tool_parser tool_parser_start(struct tool_settings settings)
{
    bool unmarked = settings.format && (settings.forced || !*settings.format->marker);
    return (struct tool_parser){.settings = settings,
                                .place = unmarked ? TOOLS_BETWEEN_CALLS : TOOLS_IN_TEXT};
}

void tool_parser_free(struct tool_parser *parser)
{
    buffer_free(&parser->held);
    argument_reader_free(&parser->arguments);
}

static void forget_held(struct tool_parser *parser)
{
    buffer_truncate(&parser->held, 0);
    parser->part_start = 0;
}

static void release_held(struct tool_parser *parser, struct reply *reply)
{
    size_t start = parser->follows_call ? parser->part_start : 0;
    reply_add(reply, PART_TEXT, buffer_text(&parser->held) + start, parser->held.length - start);
    forget_held(parser);
    parser->follows_call = false;
    parser->place = TOOLS_IN_TEXT;
}

/* ---- Calls */

/* False unless the object names a function. With no marker to tell a call from an answer in JSON,
 * that has to be one of the tools. */
static bool add_call(struct tool_parser *parser, const json_t *object, struct reply *reply)
{
    const struct tool_settings *settings = &parser->settings;
    const char *name = json_string_value(json_field(object, "name"));
    if (!name || (!*settings->format->marker && !tools_find(settings->tools, name)))
        return false;
    reply_open_call(reply, name, settings->format->short_ids);
    forget_held(parser);
    return true;
}

static void end_call(struct tool_parser *parser)
{
    parser->follows_call = true;
    parser->is_marked = false;
    parser->place = parser->settings.only_one ? TOOLS_DONE : TOOLS_BETWEEN_CALLS;
}

/* The held object, with `ending` after it; NULL if that is not JSON. */
static json_t *parse_held(struct tool_parser *parser, const char *ending)
{
    size_t length = parser->held.length;
    struct error ignored;
    buffer_append_text(&parser->held, ending);
    json_t *object = json_parse_exact(parser->held.data + parser->part_start,
                                      parser->held.length - parser->part_start, "a call", &ignored);
    buffer_truncate(&parser->held, length);
    return object;
}

/* Models mix the two keys up. */
static json_t *arguments_of(const json_t *object)
{
    json_t *arguments = json_field(object, "arguments");
    return arguments ? arguments : json_field(object, "parameters");
}

/* At the brace that opens a member's value. */
static void try_to_begin_call(struct tool_parser *parser, struct reply *reply)
{
    json_t *object = parse_held(parser, "\"\":0}}");
    if (json_field(arguments_of(object), "") && add_call(parser, object, reply)) {
        reply_add(reply, PART_CALL, "{", 1);
        parser->place = TOOLS_IN_ARGUMENTS;
    }
    json_decref(object);
}

/* At the end of an object whose arguments came first, or are a string, or are missing. */
static void take_whole_object(struct tool_parser *parser, struct reply *reply)
{
    json_t *object = parse_held(parser, ""), *arguments = arguments_of(object);
    if (add_call(parser, object, reply)) {
        struct buffer text = {0};
        if (!arguments || json_is_string(arguments))
            buffer_append_text(&text, arguments ? json_string_value(arguments) : "{}");
        else
            json_append(&text, arguments);
        reply_add(reply, PART_CALL, text.data, text.length);
        reply_close(reply);
        buffer_free(&text);
        end_call(parser);
    } else {
        release_held(parser, reply);
    }
    json_decref(object);
}

/* ---- A byte in each place */

static void read_object(struct tool_parser *parser, char byte, struct reply *reply)
{
    bool opens_value = byte == '{' && !parser->nesting.in_string && parser->nesting.depth == 1;
    json_nesting_follow(&parser->nesting, byte);
    if (parser->place == TOOLS_IN_HEAD) {
        buffer_append_byte(&parser->held, byte);
        if (opens_value && ++parser->members <= MAX_HEAD_MEMBERS)
            try_to_begin_call(parser, reply);
        else if (parser->nesting.depth == 0)
            take_whole_object(parser, reply);
    } else if (parser->place == TOOLS_IN_ARGUMENTS) {
        reply_add(reply, PART_CALL, &byte, 1);
        if (parser->nesting.depth == 1) {
            reply_close(reply);
            parser->place = TOOLS_IN_TAIL;
        }
    } else if (parser->nesting.depth == 0) {
        end_call(parser);
    }
}

/* Whether the part being held, and then the byte, start the tag. */
static bool continues_tag(const struct tool_parser *parser, const char *tag, char byte)
{
    size_t length = parser->held.length - parser->part_start;
    return tag && length < strlen(tag) && tag[length] == byte &&
           memcmp(buffer_text(&parser->held) + parser->part_start, tag, length) == 0;
}

/* Holds the byte if it continues the tag. A tag that is complete is followed by calls. */
static bool read_tag(struct tool_parser *parser, const char *tag, char byte)
{
    if (!continues_tag(parser, tag, byte))
        return false;
    buffer_append_byte(&parser->held, byte);
    if (parser->held.length - parser->part_start == strlen(tag)) {
        parser->part_start = parser->held.length;
        parser->place = TOOLS_BETWEEN_CALLS;
        parser->is_marked = tag != parser->settings.format->closer;
    }
    return true;
}

/* The spelling of the marker that the byte may continue. */
static const char *marker_for(const struct tool_parser *parser, char byte)
{
    const struct tool_format *format = parser->settings.format;
    return continues_tag(parser, format->other_marker, byte) ? format->other_marker
                                                             : format->marker;
}

/* No marker has its first byte twice, so after a mismatch only this byte can start one. */
static void read_text(struct tool_parser *parser, char byte, struct reply *reply)
{
    const char *marker = marker_for(parser, byte);
    bool is_layout = byte == '\n' && parser->settings.trims && *marker;
    bool in_tag = parser->held.length > parser->part_start;
    bool continues = continues_tag(parser, marker, byte);
    if (!continues && (in_tag || !is_layout))
        release_held(parser, reply);
    if (!continues && parser->settings.leading) {
        reply_add(reply, PART_TEXT, &byte, 1);
        parser->place = TOOLS_IN_ANSWER;
    } else if (is_layout) {
        buffer_append_byte(&parser->held, byte);
        parser->part_start++;
    } else if (!read_tag(parser, marker, byte)) {
        reply_add(reply, PART_TEXT, &byte, 1);
    }
}

static void read_notation(struct tool_parser *parser, char byte, struct reply *reply)
{
    bool ends = argument_reader_feed(&parser->arguments, byte, &parser->held);
    reply_add(reply, PART_CALL, parser->held.data, parser->held.length);
    forget_held(parser);
    if (ends) {
        reply_close(reply);
        end_call(parser);
    }
}

static void begin_named_call(struct tool_parser *parser, struct span spelled, struct reply *reply)
{
    const struct tool_settings *settings = &parser->settings;
    /* One of Mistral's versions has the call's id after its name. */
    size_t length = MIN(span_find(spelled, 0, span_of("[CALL_ID]")), spelled.length);
    char *name = xmemdup(spelled.data, length);
    const json_t *tool = tools_find(settings->tools, name);
    reply_open_call(reply, name, settings->format->short_ids);
    free(name);
    argument_reader_free(&parser->arguments);
    parser->arguments = (struct argument_reader){
        .notation = settings->format->notation,
        .schema = json_field(json_field(tool, "function"), "parameters"),
        .constrained = settings->forced || tool_is_strict(tool),
    };
    forget_held(parser);
    parser->place = TOOLS_IN_NOTATION;
    if (settings->format->notation != NOTATION_JSON)
        read_notation(parser, '{', reply);
}

/* What follows a marker is text after all unless it is one line that starts and ends as a name. */
static void read_name(struct tool_parser *parser, char byte, struct reply *reply)
{
    const struct tool_format *format = parser->settings.format;
    struct span start = span_of(format->name_start), end = span_of(format->name_end);
    size_t known = parser->held.length - parser->part_start;
    if ((known < start.length && byte != start.data[known]) || byte == '\n' ||
        (known > MAX_NAME_BYTES && (byte & 0xc0) != 0x80)) {
        release_held(parser, reply);
        read_text(parser, byte, reply);
        return;
    }
    buffer_append_byte(&parser->held, byte);
    struct span head = {parser->held.data + parser->part_start, known + 1};
    if (head.length > start.length + end.length &&
        span_starts_with(span_part(head, head.length - end.length, head.length), end))
        begin_named_call(parser, span_part(head, start.length, head.length - end.length), reply);
}

static void read_between_calls(struct tool_parser *parser, char byte, struct reply *reply)
{
    const struct tool_format *format = parser->settings.format;
    bool in_tag = parser->held.length > parser->part_start;
    bool is_filler = byte && strchr(format->filler, byte);
    if (!format->arguments && parser->is_marked && !is_filler) {
        parser->place = TOOLS_IN_NAME;
        read_name(parser, byte, reply);
    } else if (format->arguments && !in_tag && byte == '{') {
        parser->place = TOOLS_IN_HEAD;
        parser->members = 0;
        read_object(parser, byte, reply);
    } else if (!in_tag && is_filler) {
        buffer_append_byte(&parser->held, byte);
        parser->part_start++;
    } else if (!read_tag(parser, marker_for(parser, byte), byte) &&
               !read_tag(parser, format->closer, byte)) {
        release_held(parser, reply);
        read_text(parser, byte, reply);
    }
}

void tool_parser_feed(struct tool_parser *parser, const char *text, size_t length,
                      struct reply *reply)
{
    if (!parser->settings.format) {
        reply_add(reply, PART_TEXT, text, length);
        return;
    }
    for (size_t i = 0; i < length && parser->place != TOOLS_DONE; i++) {
        if (parser->place == TOOLS_IN_TEXT)
            read_text(parser, text[i], reply);
        else if (parser->place == TOOLS_IN_ANSWER)
            reply_add(reply, PART_TEXT, &text[i], 1);
        else if (parser->place == TOOLS_BETWEEN_CALLS)
            read_between_calls(parser, text[i], reply);
        else if (parser->place == TOOLS_IN_NAME)
            read_name(parser, text[i], reply);
        else if (parser->place == TOOLS_IN_NOTATION)
            read_notation(parser, text[i], reply);
        else
            read_object(parser, text[i], reply);
    }
}

void tool_parser_flush(struct tool_parser *parser, struct reply *reply)
{
    if (parser->settings.forced)
        return;
    release_held(parser, reply);
    parser->place = tool_parser_start(parser->settings).place;
}
