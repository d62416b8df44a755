#include "text/output/tool_parser.h"

#include <event2/util.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* Arguments that start later than this among an object's members wait for its end. */
#define MAX_HEAD_MEMBERS 4
#define SHORT_ID_LENGTH 9
#define LONG_ID_LENGTH 24

struct tool_parser tool_parser_start(struct tool_settings settings)
{
    bool unmarked = settings.format && (settings.forced || !*settings.format->marker);
    return (struct tool_parser){.settings = settings,
                                .place = unmarked ? TOOLS_BETWEEN_CALLS : TOOLS_IN_TEXT};
}

void tool_parser_free(struct tool_parser *parser)
{
    for (size_t i = 0; i < parser->call_count; i++) {
        free(parser->calls[i].name);
        buffer_free(&parser->calls[i].arguments);
    }
    free(parser->calls);
    buffer_free(&parser->held);
}

static void forget_held(struct tool_parser *parser)
{
    buffer_truncate(&parser->held, 0);
    parser->part_start = 0;
}

static void release_held(struct tool_parser *parser, struct buffer *content)
{
    size_t start = parser->follows_call ? parser->part_start : 0;
    buffer_append(content, buffer_text(&parser->held) + start, parser->held.length - start);
    forget_held(parser);
    parser->follows_call = false;
    parser->place = TOOLS_IN_TEXT;
}

/* ---- Calls */

static void make_id(char *id, bool short_id)
{
    static const char alphabet[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    uint8_t bits[LONG_ID_LENGTH];
    evutil_secure_rng_get_bytes(bits, sizeof bits);
    char *at = stpcpy(id, short_id ? "" : "call_");
    for (size_t i = 0; i < (short_id ? SHORT_ID_LENGTH : LONG_ID_LENGTH); i++)
        *at++ = alphabet[bits[i] % (sizeof alphabet - 1)];
    *at = '\0';
}

/* NULL unless the object names a function. With no marker to tell a call from an answer in JSON,
 * that has to be one of the tools. */
static struct tool_call *add_call(struct tool_parser *parser, const json_t *object)
{
    const struct tool_settings *settings = &parser->settings;
    const char *name = json_string_value(json_field(object, "name"));
    if (!name || (!*settings->format->marker && !tools_find(settings->tools, name)))
        return NULL;
    parser->calls = array_reserve(parser->calls, &parser->call_capacity, parser->call_count + 1,
                                  sizeof *parser->calls);
    struct tool_call *call = &parser->calls[parser->call_count++];
    *call = (struct tool_call){.name = xstrdup(name)};
    make_id(call->id, settings->format->short_ids);
    forget_held(parser);
    return call;
}

static void end_call(struct tool_parser *parser)
{
    parser->follows_call = true;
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
static void try_to_begin_call(struct tool_parser *parser)
{
    json_t *object = parse_held(parser, "\"\":0}}");
    struct tool_call *call = json_field(arguments_of(object), "") ? add_call(parser, object) : NULL;
    json_decref(object);
    if (!call)
        return;
    buffer_append_byte(&call->arguments, '{');
    parser->place = TOOLS_IN_ARGUMENTS;
}

/* At the end of an object whose arguments came first, or are a string, or are missing. */
static void take_whole_object(struct tool_parser *parser, struct buffer *content)
{
    json_t *object = parse_held(parser, ""), *arguments = arguments_of(object);
    struct tool_call *call = add_call(parser, object);
    if (!call)
        release_held(parser, content);
    else if (!arguments || json_is_string(arguments))
        buffer_append_text(&call->arguments, arguments ? json_string_value(arguments) : "{}");
    else
        json_append(&call->arguments, arguments);
    if (call)
        end_call(parser);
    json_decref(object);
}

/* ---- A byte in each place */

static void follow_nesting(struct tool_parser *parser, char byte)
{
    if (parser->in_string) {
        parser->in_string = parser->escaped || byte != '"';
        parser->escaped = !parser->escaped && byte == '\\';
        return;
    }
    parser->in_string = byte == '"';
    parser->depth += byte == '{' || byte == '[';
    parser->depth -= byte == '}' || byte == ']';
}

static void read_object(struct tool_parser *parser, char byte, struct buffer *content)
{
    bool opens_value = byte == '{' && !parser->in_string && parser->depth == 1;
    follow_nesting(parser, byte);
    if (parser->place == TOOLS_IN_HEAD) {
        buffer_append_byte(&parser->held, byte);
        if (opens_value && ++parser->members <= MAX_HEAD_MEMBERS)
            try_to_begin_call(parser);
        else if (parser->depth == 0)
            take_whole_object(parser, content);
    } else if (parser->place == TOOLS_IN_ARGUMENTS) {
        buffer_append_byte(&parser->calls[parser->call_count - 1].arguments, byte);
        if (parser->depth == 1)
            parser->place = TOOLS_IN_TAIL;
    } else if (parser->depth == 0) {
        end_call(parser);
    }
}

/* Whether the part being held, and then the byte, start the tag. */
static bool continues_tag(const struct tool_parser *parser, const char *tag, char byte)
{
    size_t length = parser->held.length - parser->part_start;
    return length < strlen(tag) && tag[length] == byte &&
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
    }
    return true;
}

/* No marker has its first byte twice, so after a mismatch only this byte can start one. */
static void read_text(struct tool_parser *parser, char byte, struct buffer *content)
{
    const char *marker = parser->settings.format->marker;
    if (!continues_tag(parser, marker, byte))
        release_held(parser, content);
    if (!read_tag(parser, marker, byte))
        buffer_append_byte(content, byte);
}

static void read_between_calls(struct tool_parser *parser, char byte, struct buffer *content)
{
    const struct tool_format *format = parser->settings.format;
    bool in_tag = parser->held.length > parser->part_start;
    if (!in_tag && byte == '{') {
        parser->place = TOOLS_IN_HEAD;
        parser->members = 0;
        read_object(parser, byte, content);
    } else if (!in_tag && byte && strchr(format->filler, byte)) {
        buffer_append_byte(&parser->held, byte);
        parser->part_start++;
    } else if (!read_tag(parser, format->marker, byte) && !read_tag(parser, format->closer, byte)) {
        release_held(parser, content);
        read_text(parser, byte, content);
    }
}

void tool_parser_feed(struct tool_parser *parser, const char *text, size_t length,
                      struct buffer *content)
{
    if (!parser->settings.format) {
        buffer_append(content, text, length);
        return;
    }
    for (size_t i = 0; i < length && parser->place != TOOLS_DONE; i++) {
        if (parser->place == TOOLS_IN_TEXT)
            read_text(parser, text[i], content);
        else if (parser->place == TOOLS_BETWEEN_CALLS)
            read_between_calls(parser, text[i], content);
        else
            read_object(parser, text[i], content);
    }
}

void tool_parser_flush(struct tool_parser *parser, struct buffer *content)
{
    if (!parser->settings.forced)
        release_held(parser, content);
}
