/* channels.h - reads a reply of gpt-oss, which is a run of messages, each with a header.
 *
 *   <|channel|>analysis<|message|>reasoning<|end|>
 *   <|start|>assistant<|channel|>commentary to=functions.name<|message|>{arguments}<|call|>
 *   <|start|>assistant<|channel|>final<|message|>text<|return|>
 */
#pragma once

#include "text/output/tool_parser.h"

/* A regex of the header that a schema's answer follows. */
#define CHANNELS_ANSWER_LEAD                                                        \
    "(<\\|start\\|>assistant)?<\\|channel\\|>final( <\\|constrain\\|>(json|JSON))?" \
    "<\\|message\\|>"

/* Set the first four fields and zero the rest. */
struct channel_parser {
    struct tool_settings tools;
    bool hides_reasoning;
    bool bound; /* a grammar gives the answer, which no marker ends */
    enum {
        CHANNEL_HEADER,
        CHANNEL_TEXT,
        CHANNEL_REASONING,
        CHANNEL_CALL,
        CHANNEL_DROPPED,
    } place;

    struct buffer held;
    struct json_nesting nesting;
};

void channel_parser_feed(struct channel_parser *parser, struct span text, struct reply *reply);

/* At the end: adds what was held back of a message. Half a header is dropped. */
void channel_parser_flush(struct channel_parser *parser, struct reply *reply);
void channel_parser_free(struct channel_parser *parser);
