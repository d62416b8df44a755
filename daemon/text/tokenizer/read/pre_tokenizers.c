/* pre_tokenizers.c - the pre-tokenizers of tokenizer.json, as steps. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "text/tokenizer/oniguruma.h"
#include "text/tokenizer/read/components.h"

/* The library counts all of ASCII's symbols as punctuation. */
#define PUNCTUATION "[!-/:-@\\[-`{-~\\p{P}]"

#define JOINERS "\\x{200c}\\x{200d}"

static bool add_split(struct reader *reader, struct span pattern, struct span behavior, bool invert)
{
    struct step step = {.kind = STEP_SPLIT, .pattern = pattern};
    if (span_is(behavior, "Removed")) {
        step.drop_matches = !invert;
        step.drop_gaps = invert;
    } else if (span_is(behavior, "Contiguous")) {
        step.joins = JOIN_MATCHES;
    } else if (span_is(behavior, "MergedWithPrevious")) {
        step.joins = invert ? JOIN_MATCH_AND_GAP : JOIN_GAP_AND_MATCH;
    } else if (span_is(behavior, "MergedWithNext")) {
        step.joins = invert ? JOIN_GAP_AND_MATCH : JOIN_MATCH_AND_GAP;
    } else if (!span_is(behavior, "Isolated")) {
        return fail(reader->err, ERR_UNSUPPORTED,
                    "a pre_tokenizer with behavior '%s' is not supported", behavior.data);
    }
    if (pattern.length == 0)
        return refuse(reader, "pre_tokenizer Split with an empty pattern");
    return steps_add(&reader->tokenizer->pre_tokenizer, step, reader->err);
}

static bool isolate(struct reader *reader, const char *pattern)
{
    return add_split(reader, span_of(pattern), span_of("Isolated"), false);
}

static bool remove_matches(struct reader *reader, const char *pattern)
{
    return add_split(reader, span_of(pattern), span_of("Removed"), false);
}

static bool keep_matches(struct reader *reader, const char *pattern)
{
    return add_split(reader, span_of(pattern), span_of("Removed"), true);
}

void append_quoted(struct buffer *pattern, struct span text)
{
    for (size_t at = 0; at < text.length; at++) {
        uint8_t byte = (uint8_t)text.data[at];
        if (byte < 0x80 && !isalnum(byte))
            buffer_printf(pattern, "\\x{%x}", byte);
        else
            buffer_append_byte(pattern, (char)byte);
    }
}

static bool split_at_text(struct reader *reader, struct span text, struct span behavior,
                          bool invert)
{
    struct buffer pattern = {0};
    append_quoted(&pattern, text);
    bool ok = add_split(reader, span_of_buffer(&pattern), behavior, invert);
    buffer_free(&pattern);
    return ok;
}

bool check_one_character(struct reader *reader, const json_t *settings, const char *key)
{
    return unicode_count(text_of(settings, key)) == 1 ||
           fail(reader->err, ERR_INVALID, "the %s of %s must be one character", key,
                text_of(settings, "type").data);
}

static bool read_bert(struct reader *reader, const json_t *settings)
{
    (void)settings;
    return remove_matches(reader, "\\s+") && isolate(reader, PUNCTUATION);
}

static bool read_byte_level(struct reader *reader, const json_t *settings)
{
    return steps_add_byte_level(&reader->tokenizer->pre_tokenizer,
                                is_set(settings, "add_prefix_space"),
                                is_not_cleared(settings, "use_regex"), reader->err);
}

static bool read_delimiter(struct reader *reader, const json_t *settings)
{
    return check_one_character(reader, settings, "delimiter") &&
           split_at_text(reader, text_of(settings, "delimiter"), span_of("Removed"), false);
}

static bool read_digits(struct reader *reader, const json_t *settings)
{
    return isolate(reader, is_set(settings, "individual_digits") ? "\\p{N}" : "\\p{N}+");
}

static bool read_fixed_length(struct reader *reader, const json_t *settings)
{
    uint32_t length = 5;
    if (!json_read_count(settings, "length", 1, UINT16_MAX, &length, reader->err))
        return false;
    char pattern[32];
    snprintf(pattern, sizeof pattern, "(?m:.{1,%u})", length);
    return isolate(reader, pattern);
}

bool metaspace_prepends(const json_t *settings)
{
    return is_not_cleared(settings, "add_prefix_space") &&
           !span_is(text_of(settings, "prepend_scheme"), "never");
}

static bool split_before(struct reader *reader, struct span character)
{
    struct buffer pattern = {0};
    append_quoted(&pattern, character);
    buffer_append_text(&pattern, "[^");
    append_quoted(&pattern, character);
    buffer_append_text(&pattern, "]*");
    bool ok = isolate(reader, buffer_text(&pattern));
    buffer_free(&pattern);
    return ok;
}

static bool read_metaspace(struct reader *reader, const json_t *settings)
{
    struct steps *steps = &reader->tokenizer->pre_tokenizer;
    struct span mark = text_of(settings, "replacement");
    struct step replace = {.kind = STEP_REPLACE, .pattern = span_of(" "), .text = mark};
    struct step prepend = {
        .kind = STEP_PREPEND,
        .text = mark,
        .only_at_start = span_is(text_of(settings, "prepend_scheme"), "first"),
        .only_if_missing = true,
    };
    return check_one_character(reader, settings, "replacement") &&
           steps_add(steps, replace, reader->err) &&
           (!metaspace_prepends(settings) || steps_add(steps, prepend, reader->err)) &&
           (!is_not_cleared(settings, "split") || split_before(reader, mark));
}

static bool read_punctuation(struct reader *reader, const json_t *settings)
{
    if (!json_field(settings, "behavior"))
        return isolate(reader, PUNCTUATION);
    return add_split(reader, span_of(PUNCTUATION), text_of(settings, "behavior"), false);
}

static bool read_split(struct reader *reader, const json_t *settings)
{
    const json_t *pattern = json_object_get(settings, "pattern");
    struct span behavior = text_of(settings, "behavior");
    bool invert = is_set(settings, "invert");
    if (json_field(pattern, "Regex"))
        return add_split(reader, text_of(pattern, "Regex"), behavior, invert);
    return split_at_text(reader, text_of(pattern, "String"), behavior, invert);
}

/* A piece is a run of one script, and Japanese counts as Han. Spaces and unassigned characters go
 * with the script before them, and are lost if there is none. */
static bool read_scripts(struct reader *reader, const json_t *settings)
{
    (void)settings;
#define HAN "\\p{Han}\\p{Hiragana}\\p{Katakana}\\x{30fc}"
    struct buffer pattern = {0};
    buffer_append_text(&pattern, "(?![ \\p{Cn}\\p{Co}])(?:[" HAN "][" HAN " \\p{Cn}\\p{Co}]*+"
                                 "|(?:(?!\\x{30fc})[\\p{Common}\\p{Cn}\\p{Co}])++");
    for (const char *const *name = unicode_scripts; *name; name++)
        buffer_printf(&pattern, "|[\\p{%s} \\p{Cn}\\p{Co}]++", *name);
    buffer_append_byte(&pattern, ')');
    bool ok = keep_matches(reader, buffer_text(&pattern));
    buffer_free(&pattern);
    return ok;
}

static bool read_whitespace(struct reader *reader, const json_t *settings)
{
    (void)settings;
    return keep_matches(reader, "[\\w" JOINERS "]+|[^\\w" JOINERS "\\s]+");
}

static bool read_whitespace_split(struct reader *reader, const json_t *settings)
{
    (void)settings;
    return remove_matches(reader, "\\s+");
}

const struct component pre_tokenizers[] = {
    {"BertPreTokenizer", read_bert},
    {"ByteLevel", read_byte_level},
    {"CharDelimiterSplit", read_delimiter},
    {"Digits", read_digits},
    {"FixedLength", read_fixed_length},
    {"Metaspace", read_metaspace},
    {"Punctuation", read_punctuation},
    {"Split", read_split},
    {"UnicodeScripts", read_scripts},
    {"Whitespace", read_whitespace},
    {"WhitespaceSplit", read_whitespace_split},
    {0},
};
