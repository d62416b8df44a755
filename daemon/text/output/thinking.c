#include "text/output/thinking.h"

#include <string.h>

#include "base/memory.h"
#include "text/jinja/text.h"

#define ANALYSIS "<|channel|>analysis<|message|>"
#define GRANITE_THOUGHT "Here is my thought process:"

enum {
    THINK_TAGS,
    MISTRAL,
    GEMMA,
    HARMONY,
    GRANITE
};

static const struct thinking_format formats[] = {
    [THINK_TAGS] = {"<think>", "<think>", "<think>", "</think>", .trims = true, .gap = 2,
                    .specials = (const char *const[]){"<think>", "</think>", NULL}},
    [MISTRAL] = {"[THINK]", "[THINK]", "[THINK]", "[/THINK]",
                 .specials = (const char *const[]){"[THINK]", "[/THINK]", NULL}},
    [GEMMA] = {"<|channel>", "<|channel>thought", "<|channel>thought", "<channel|>", .trims = true,
               .specials = (const char *const[]){"<|channel>", "<channel|>", NULL}},
    [HARMONY] = {"<|channel|>", ANALYSIS, "<|start|>assistant" ANALYSIS, "<|end|>",
                 .has_channels = true,
                 .specials = (const char *const[]){"<|start|>", "<|channel|>", "<|constrain|>",
                                                   "<|message|>", "<|end|>", NULL}},
    /* Any answer may have these words, so no template turns them on. */
    [GRANITE] = {NULL, GRANITE_THOUGHT, GRANITE_THOUGHT, "Here is my response:", .trims = true,
                 .gap = 2},
};

const struct thinking_format *thinking_format_choose(uint32_t named, const struct chat *chat)
{
    static const struct thinking_format *const by_name[] = {
        NULL,
        NULL,
        &formats[THINK_TAGS],
        &formats[THINK_TAGS],
        &formats[MISTRAL],
        &formats[GEMMA],
        &formats[HARMONY],
        &formats[GRANITE],
    };
    for (size_t i = 0; i < COUNT_OF(formats) && chat && named == 0; i++)
        if ((formats[i].clue && chat_template_mentions(chat, formats[i].clue)) ||
            (i == THINK_TAGS && chat_template_mentions(chat, formats[i].close)))
            return &formats[i];
    return by_name[named];
}

static bool ends_with(struct span text, const char *end)
{
    size_t length = strlen(end);
    return text.length >= length && memcmp(text.data + text.length - length, end, length) == 0;
}

void thinking_begin(struct thinking *thinking, struct span prompt_end, struct span continued)
{
    const struct thinking_format *format = thinking->format;
    if (!format)
        return;
    prompt_end = text_strip_space(prompt_end, SIDE_RIGHT);
    struct thinking begun = {.format = format, .place = THINKING_BEFORE};
    for (size_t i = 0; i < continued.length; i++)
        thinking_advance(&begun, continued.data[i]);

    if (begun.place == THINKING_INSIDE ||
        (!continued.length && ends_with(prompt_end, format->open)))
        thinking->place = THINKING_INSIDE;
    else if (continued.length > 0 && !ends_with(prompt_end, format->close))
        thinking->place = THINKING_PAST;
    else
        thinking->place =
            ends_with(prompt_end, format->close) ? THINKING_JUST_AFTER : THINKING_BEFORE;
}

/* The marker that may come next, or "". */
static const char *awaited(const struct thinking *thinking)
{
    switch (thinking->place) {
    case THINKING_BEFORE:
        return thinking->format->open;
    case THINKING_INSIDE:
        return thinking->format->close;
    case THINKING_JUST_AFTER:
        return thinking->bound ? "" : thinking->format->reopen;
    default:
        return "";
    }
}

struct span thinking_held(const struct thinking *thinking)
{
    return (struct span){awaited(thinking), thinking->matched};
}

static bool completes_call_marker(struct thinking *thinking, char byte)
{
    const char *marker = thinking->call_marker;
    if (!marker || thinking->place != THINKING_BEFORE)
        return false;
    thinking->call_matched =
        marker[thinking->call_matched] == byte ? thinking->call_matched + 1 : marker[0] == byte;
    return !marker[thinking->call_matched];
}

static struct thinking_step cross_marker(struct thinking *thinking)
{
    bool closes = thinking->place == THINKING_INSIDE;
    thinking->place = closes ? THINKING_JUST_AFTER : THINKING_INSIDE;
    thinking->matched = 0;
    thinking->gap_left = thinking->format->gap;
    return (struct thinking_step){span_of(""), closes ? BYTE_CLOSES : BYTE_OPENS};
}

struct thinking_step thinking_advance(struct thinking *thinking, char byte)
{
    const char *marker = awaited(thinking);
    struct thinking_step step = {{marker, 0}, BYTE_TEXT};
    if (thinking->place == THINKING_PAST)
        return step;
    bool call_begins = completes_call_marker(thinking, byte);
    if (byte && marker[thinking->matched] == byte && !call_begins) {
        step.role = BYTE_HELD;
        return marker[++thinking->matched] ? step : cross_marker(thinking);
    }
    step.released.length = thinking->matched;
    thinking->matched = 0;

    bool inside = thinking->place == THINKING_INSIDE;
    bool may_open_later = thinking->place == THINKING_BEFORE && !thinking->bound &&
                          !thinking->format->has_channels && !call_begins;
    if (inside || may_open_later) {
        thinking->matched = marker[0] == byte;
        step.role = thinking->matched ? BYTE_HELD : inside ? BYTE_THOUGHT : BYTE_TEXT;
    } else if (byte == '\n' && !step.released.length && thinking_gap_left(thinking) > 0) {
        thinking->gap_left--;
        step.role = BYTE_GAP;
    } else {
        thinking->place = THINKING_PAST;
    }
    return step;
}

void thinking_add_token(struct thinking *thinking, struct span bytes)
{
    bool was_inside = thinking->place == THINKING_INSIDE, has_thought = was_inside && !bytes.length;
    for (size_t i = 0; i < bytes.length && thinking->place != THINKING_PAST; i++) {
        /* The opening marker's token may hold the newline after it. */
        bool is_thought = thinking_advance(thinking, bytes.data[i]).role == BYTE_THOUGHT;
        has_thought |= is_thought && (was_inside || bytes.data[i] != '\n');
    }
    if (has_thought)
        thinking->tokens += thinking->doubtful_tokens + 1;
    bool is_doubtful = !has_thought && was_inside && thinking->place == THINKING_INSIDE;
    thinking->doubtful_tokens = is_doubtful ? thinking->doubtful_tokens + 1 : 0;
}

uint32_t thinking_spent_tokens(const struct thinking *thinking)
{
    return thinking->tokens + thinking->doubtful_tokens;
}

size_t thinking_gap_left(const struct thinking *thinking)
{
    return thinking->place == THINKING_JUST_AFTER && !thinking->matched ? thinking->gap_left : 0;
}
