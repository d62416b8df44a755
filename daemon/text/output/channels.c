#include "text/output/channels.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

#define HEADER_END "<|message|>"
#define MESSAGE_END "<|end|>"

/* Text that goes on for longer without HEADER_END is no header. */
#define MAX_HEADER_BYTES 1024

static void release_held(struct channel_parser *parser, struct reply *reply)
{
    if (parser->place == CHANNEL_TEXT || parser->place == CHANNEL_REASONING)
        reply_add(reply, parser->place == CHANNEL_TEXT ? PART_TEXT : PART_REASONING,
                  parser->held.data, parser->held.length);
    buffer_truncate(&parser->held, 0);
}

static void begin_call(struct channel_parser *parser, const char *name, struct reply *reply)
{
    parser->place = parser->tools.only_one && reply->call_count ? CHANNEL_DROPPED : CHANNEL_CALL;
    if (parser->place == CHANNEL_DROPPED)
        return;
    char *own = xmemdup(name, strcspn(name, " <"));
    reply_open_call(reply, own, false);
    free(own);
    parser->nesting = (struct json_nesting){0};
}

/* A message to a tool of the model's own, such as its browser, is on the analysis channel. */
static void begin_message(struct channel_parser *parser, struct reply *reply)
{
    const struct tool_format *format = parser->tools.format;
    const char *header = buffer_text(&parser->held);
    const char *recipient = format ? strstr(header, format->marker) : NULL;
    if (recipient)
        begin_call(parser, recipient + strlen(format->marker), reply);
    else if (strstr(header, "<|channel|>analysis"))
        parser->place = parser->hides_reasoning ? CHANNEL_DROPPED : CHANNEL_REASONING;
    else
        parser->place = CHANNEL_TEXT;
    buffer_truncate(&parser->held, 0);
}

static bool may_start_with(struct span text, const char *start)
{
    return span_starts_with(text, span_of(start)) || span_starts_with(span_of(start), text);
}

static void read_header(struct channel_parser *parser, struct reply *reply)
{
    struct span held = span_of_buffer(&parser->held);
    size_t end = strlen(HEADER_END);
    if (held.length >= end &&
        span_is(span_part(held, held.length - end, held.length), HEADER_END)) {
        begin_message(parser, reply);
    } else if (held.length > MAX_HEADER_BYTES ||
               !(may_start_with(held, "<|") || may_start_with(held, " to="))) {
        parser->place = CHANNEL_TEXT;
        release_held(parser, reply);
    }
}

static void read_arguments(struct channel_parser *parser, char byte, struct reply *reply)
{
    size_t depth = parser->nesting.depth;
    json_nesting_follow(&parser->nesting, byte);
    reply_add(reply, PART_CALL, &byte, 1);
    if (depth > 0 && parser->nesting.depth == 0) {
        reply_close(reply);
        parser->place = CHANNEL_DROPPED;
    }
}

static void read_body(struct channel_parser *parser, char byte, struct reply *reply)
{
    if (byte != MESSAGE_END[parser->held.length])
        release_held(parser, reply);
    bool may_end = !parser->bound && byte == MESSAGE_END[parser->held.length];
    buffer_append_byte(&parser->held, byte);
    if (!may_end) {
        release_held(parser, reply);
    } else if (parser->held.length == strlen(MESSAGE_END)) {
        reply_close(reply);
        buffer_truncate(&parser->held, 0);
        parser->place = CHANNEL_HEADER;
    }
}

void channel_parser_feed(struct channel_parser *parser, struct span text, struct reply *reply)
{
    for (size_t i = 0; i < text.length; i++) {
        if (parser->place == CHANNEL_HEADER) {
            buffer_append_byte(&parser->held, text.data[i]);
            read_header(parser, reply);
        } else if (parser->place == CHANNEL_CALL) {
            read_arguments(parser, text.data[i], reply);
        } else {
            read_body(parser, text.data[i], reply);
        }
    }
}

void channel_parser_flush(struct channel_parser *parser, struct reply *reply)
{
    release_held(parser, reply);
}

void channel_parser_free(struct channel_parser *parser)
{
    buffer_free(&parser->held);
}
