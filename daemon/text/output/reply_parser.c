#include "text/output/reply_parser.h"

struct reply_syntax reply_syntax_choose(const struct chat *chat, uint32_t thinking_format,
                                        uint32_t tool_format, const json_t *tools)
{
    const struct thinking_format *thinking = thinking_format_choose(thinking_format, chat);
    const struct tool_format *calls = tools ? tool_format_choose(tool_format, chat) : NULL;
    return (struct reply_syntax){
        .thinking = thinking,
        .tools = {.format = calls,
                  .tools = tools,
                  .trims = thinking || (calls && !calls->arguments)},
    };
}

static bool is_listed(const char *const *texts, struct span text)
{
    while (texts && *texts && !span_is(text, *texts))
        texts++;
    return texts && *texts;
}

bool reply_syntax_reads(const struct reply_syntax *syntax, struct span special)
{
    const struct tool_format *tools = syntax->tools.format;
    return (syntax->thinking && is_listed(syntax->thinking->specials, special)) ||
           (tools && (span_is(special, tools->marker) || is_listed(tools->specials, special)));
}

struct thinking reply_syntax_start(const struct reply_syntax *syntax, struct span prompt_end,
                                   struct span continued)
{
    const struct tool_format *tools = syntax->tools.format;
    struct thinking start = {.format = syntax->thinking, .bound = syntax->bound};
    if (tools)
        start.call_marker = *tools->marker && !tools->other_marker ? tools->marker : "{";
    thinking_begin(&start, prompt_end, continued);
    return start;
}

struct reply_parser reply_parser_start(const struct reply_syntax *syntax, struct thinking start)
{
    const struct tool_format *tools = syntax->tools.format;
    bool continues_answer = start.format && start.place == THINKING_PAST && !syntax->tools.forced;
    return (struct reply_parser){
        .thinking = start,
        .tools = tool_parser_start(syntax->tools),
        .channels = {.tools = syntax->tools,
                     .hides_reasoning = syntax->hides_reasoning,
                     .bound = syntax->bound,
                     .place = continues_answer ? CHANNEL_TEXT : CHANNEL_HEADER},
        .has_channels = tools ? tools->has_channels : start.format && start.format->has_channels,
        .hides_reasoning = syntax->hides_reasoning,
    };
}

static void pass_on(struct reply_parser *parser, struct span text, struct reply *reply)
{
    if (parser->has_channels)
        channel_parser_feed(&parser->channels, text, reply);
    else
        tool_parser_feed(&parser->tools, text.data, text.length, reply);
}

/* Adds the held blanks and then the text, to the answer or to the reasoning. */
static void add(struct reply_parser *parser, bool is_thought, struct span text, struct reply *reply)
{
    struct span blanks = {buffer_text(&parser->blanks), parser->blanks.length};
    if (!is_thought) {
        pass_on(parser, blanks, reply);
        pass_on(parser, text, reply);
    } else if (!parser->hides_reasoning) {
        reply_add(reply, PART_REASONING, blanks.data, parser->has_begun ? blanks.length : 0);
        reply_add(reply, PART_REASONING, text.data, text.length);
    }
    buffer_truncate(&parser->blanks, 0);
    parser->has_begun = true;
}

/* Blanks before a block that starts the reply, and newlines at the ends of a block. */
static bool may_be_layout(const struct reply_parser *parser, char byte)
{
    if (parser->thinking.place == THINKING_INSIDE)
        return byte == '\n' && parser->thinking.format->trims;
    return parser->thinking.place == THINKING_BEFORE && !parser->has_begun &&
           (byte == '\n' || byte == ' ');
}

static void cross_marker(struct reply_parser *parser, struct reply *reply)
{
    tool_parser_flush(&parser->tools, reply);
    reply_close(reply);
    buffer_truncate(&parser->blanks, 0);
    parser->has_begun = false;
}

void reply_parser_feed(struct reply_parser *parser, struct span text, struct reply *reply)
{
    size_t at = 0;
    for (; at < text.length && parser->thinking.place != THINKING_PAST; at++) {
        bool inside = parser->thinking.place == THINKING_INSIDE;
        struct thinking_step step = thinking_advance(&parser->thinking, text.data[at]);
        if (step.released.length)
            add(parser, inside, step.released, reply);
        if (step.role == BYTE_OPENS || step.role == BYTE_CLOSES)
            cross_marker(parser, reply);
        if (step.role != BYTE_TEXT && step.role != BYTE_THOUGHT)
            continue;
        if (may_be_layout(parser, text.data[at]))
            buffer_append_byte(&parser->blanks, text.data[at]);
        else
            add(parser, inside, span_part(text, at, at + 1), reply);
    }
    if (at < text.length)
        pass_on(parser, span_part(text, at, text.length), reply);
}

void reply_parser_end(struct reply_parser *parser, struct reply *reply)
{
    bool inside = parser->thinking.place == THINKING_INSIDE;
    struct span held = thinking_held(&parser->thinking);
    if (held.length || !inside)
        add(parser, inside, held, reply);
    channel_parser_flush(&parser->channels, reply);
    tool_parser_flush(&parser->tools, reply);
    reply_end(reply);
}

void reply_parser_free(struct reply_parser *parser)
{
    tool_parser_free(&parser->tools);
    channel_parser_free(&parser->channels);
    buffer_free(&parser->blanks);
}
