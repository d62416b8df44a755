/* tool_parser.h - parts a model's text into content and tool calls, as it arrives.
 *
 * It decides a byte at a time, so the result does not depend on how the text was cut. What may
 * become a call is held back. It becomes one when the name is known and the arguments begin, and
 * those then pass straight through; if it never does, it is content after all.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"
#include "text/output/arguments.h"
#include "text/output/reply.h"
#include "text/output/tool_format.h"

struct tool_settings {
    const struct tool_format *format; /* NULL when calls are not looked for */
    const json_t *tools;
    bool forced;   /* the text is all calls */
    bool leading;  /* a text that does not start with a call has none */
    bool only_one; /* whatever follows the first call is dropped */
    bool trims;    /* newlines before a call are layout */
};

/* The fields are private. */
struct tool_parser {
    struct tool_settings settings;
    enum {
        TOOLS_IN_TEXT,
        TOOLS_BETWEEN_CALLS,
        TOOLS_IN_HEAD, /* of an object that may be a call */
        TOOLS_IN_ARGUMENTS,
        TOOLS_IN_TAIL,
        TOOLS_IN_NAME,     /* of a call that is no JSON object */
        TOOLS_IN_NOTATION, /* its arguments */
        TOOLS_IN_ANSWER,   /* that no call can follow */
        TOOLS_DONE,
    } place;
    struct buffer held;
    size_t part_start; /* in `held`: of the object, or of what may be a tag */
    bool follows_call; /* so what is held before part_start is not content */
    unsigned members;
    struct json_nesting nesting;
    bool is_marked; /* a marker has come since the last call */
    struct argument_reader arguments;
};

struct tool_parser tool_parser_start(struct tool_settings settings);

/* Adds to the reply what this text settles. */
void tool_parser_feed(struct tool_parser *parser, const char *text, size_t length,
                      struct reply *reply);

/* Where the text ends or breaks off: adds what was held back and never became a call. */
void tool_parser_flush(struct tool_parser *parser, struct reply *reply);
void tool_parser_free(struct tool_parser *parser);
