/* reply_parser.h - turns a model's text into the parts of a reply, as it arrives.
 *
 * Reasoning is taken out first, so nothing inside it can be read as a call. Every stage decides a
 * byte at a time, so the parts do not depend on how the text was cut.
 */
#pragma once

#include "text/output/channels.h"
#include "text/output/thinking.h"
#include "text/output/tool_parser.h"

/* How one request's replies are read. With a zeroed struct they are all text. */
struct reply_syntax {
    const struct thinking_format *thinking; /* or NULL */
    struct tool_settings tools;
    bool bound; /* a grammar gives all that follows the reasoning */
    bool hides_reasoning;
};

/* The two numbers count into THINKING_FORMAT_NAMES and TOOL_FORMAT_NAMES. The chat may be NULL.
 * Calls are looked for unless `tools` is NULL. */
struct reply_syntax reply_syntax_choose(const struct chat *chat, uint32_t thinking_format,
                                        uint32_t tool_format, const json_t *tools);

/* Whether the text of this special token is a marker, which the parser has to be given. */
bool reply_syntax_reads(const struct reply_syntax *syntax, struct span special);

/* Where a reply starts. The arguments are those of thinking_begin. */
struct thinking reply_syntax_start(const struct reply_syntax *syntax, struct span prompt_end,
                                   struct span continued);

/* The fields are private. */
struct reply_parser {
    struct thinking thinking;
    struct tool_parser tools;
    struct channel_parser channels;
    bool has_channels, hides_reasoning;
    struct buffer blanks; /* that are layout if a marker follows */
    bool has_begun;       /* the present text or block has more than layout */
};

struct reply_parser reply_parser_start(const struct reply_syntax *syntax, struct thinking start);

/* Adds to the reply what this text settles. Given whole characters, it adds whole characters. */
void reply_parser_feed(struct reply_parser *parser, struct span text, struct reply *reply);

/* Adds what was held back, and closes the reply. */
void reply_parser_end(struct reply_parser *parser, struct reply *reply);

/* A zeroed parser is allowed. */
void reply_parser_free(struct reply_parser *parser);
