/* decoders.c - the decoders of tokenizer.json.
 *
 * Replies are streamed, so each token must stand for the same bytes wherever it is, but for a space
 * at either end of the text. Decoders that would change text across tokens are refused.
 */
#include <stdio.h>

#include "base/memory.h"
#include "text/tokenizer/read/components.h"

/* Steps run before the flags of the decoding apply, so an earlier flag must become a step. */
static bool prepare_for_step(struct reader *reader)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    if (tokenizer->decoding.byte_level || tokenizer->decoding.byte_fallback)
        return refuse(reader, "a decoder that rewrites tokens after ByteLevel or ByteFallback");
    if (!tokenizer->decoding.space_mark)
        return true;
    tokenizer->decoding.space_mark = false;
    struct step step = {.kind = STEP_REPLACE, .pattern = span_of(SPACE_MARK), .text = span_of(" ")};
    return steps_add(&tokenizer->decoder, step, reader->err);
}

static bool rewrite_tokens(struct reader *reader, struct step step)
{
    if (reader->fused)
        return refuse(reader, "a decoder that rewrites tokens after they are fused");
    return prepare_for_step(reader) && steps_add(&reader->tokenizer->decoder, step, reader->err);
}

static bool replace(struct reader *reader, struct span old, const char *new)
{
    return old.length == 0 ||
           rewrite_tokens(
               reader, (struct step){.kind = STEP_REPLACE, .pattern = old, .text = span_of(new)});
}

/* Removes the matches of `before`, the quoted text and `after`. */
static bool remove_matches(struct reader *reader, const char *before, struct span text,
                           const char *after)
{
    struct buffer pattern = {0};
    buffer_append_text(&pattern, before);
    append_quoted(&pattern, text);
    buffer_append_text(&pattern, after);
    bool ok = rewrite_tokens(
        reader, (struct step){.kind = STEP_REPLACE_MATCHES, .pattern = span_of_buffer(&pattern)});
    buffer_free(&pattern);
    return ok;
}

bool decode_with_spaces(struct reader *reader)
{
    reader->tokenizer->decoding.strip = STRIP_ONE_SPACE;
    return rewrite_tokens(reader, (struct step){.kind = STEP_PREPEND, .text = span_of(" ")});
}

static bool decode_word_ends(struct reader *reader, const json_t *settings)
{
    reader->tokenizer->decoding.strip_last_space = true;
    return replace(reader, text_of(settings, "suffix"), " ");
}

static bool decode_word_pieces(struct reader *reader, const json_t *settings)
{
    static const char *const cleanups[][2] = {
        {" .", "."},   {" ?", "?"},     {" !", "!"},     {" ,", ","},
        {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},   {" do not", " don't"},
        {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
    };
    bool ok = decode_with_spaces(reader) &&
              remove_matches(reader, "\\A ", text_of(settings, "prefix"), "");
    for (size_t i = 0; ok && is_set(settings, "cleanup") && i < COUNT_OF(cleanups); i++)
        ok = replace(reader, span_of(cleanups[i][0]), cleanups[i][1]);
    return ok;
}

static bool decode_byte_level(struct reader *reader, const json_t *settings)
{
    (void)settings;
    reader->tokenizer->decoding.byte_level = true;
    reader->fused = true;
    return true;
}

static bool decode_byte_fallback(struct reader *reader, const json_t *settings)
{
    (void)settings;
    reader->tokenizer->decoding.byte_fallback = true;
    return true;
}

static bool decode_fuse(struct reader *reader, const json_t *settings)
{
    (void)settings;
    reader->fused = true;
    return true;
}

static bool decode_replace(struct reader *reader, const json_t *settings)
{
    struct tokenizer *tokenizer = reader->tokenizer;
    struct span old = text_of(json_object_get(settings, "pattern"), "String");
    if (span_is(old, SPACE_MARK) && span_is(text_of(settings, "content"), " ")) {
        tokenizer->decoding.space_mark = true;
        return true;
    }
    if (reader->fused && unicode_count(old) != 1)
        return refuse(reader, "decoder Replace of text that may span tokens");
    return prepare_for_step(reader) && add_replace(reader, &tokenizer->decoder, settings);
}

static bool decode_metaspace(struct reader *reader, const json_t *settings)
{
    struct decoding *decoding = &reader->tokenizer->decoding;
    struct span mark = text_of(settings, "replacement");
    if (metaspace_prepends(settings))
        decoding->strip = STRIP_FIRST_TOKEN;
    decoding->space_mark |= span_is(mark, SPACE_MARK);
    return span_is(mark, SPACE_MARK) ||
           (check_one_character(reader, settings, "replacement") && replace(reader, mark, " "));
}

static bool strip_each_token(struct reader *reader, struct span character, uint32_t start,
                             uint32_t stop)
{
    char leading[24], trailing[24];
    snprintf(leading, sizeof leading, "{1,%u}", start);
    snprintf(trailing, sizeof trailing, "{1,%u}\\z", stop);
    return (start == 0 || remove_matches(reader, "\\A", character, leading)) &&
           (stop == 0 || remove_matches(reader, "", character, trailing));
}

static bool decode_strip(struct reader *reader, const json_t *settings)
{
    struct decoding *decoding = &reader->tokenizer->decoding;
    struct span character = text_of(settings, "content");
    uint32_t start = 0, stop = 0;
    if (!check_one_character(reader, settings, "content") ||
        !json_read_count(settings, "start", 0, SPELLING_LIMIT_BYTES, &start, reader->err) ||
        !json_read_count(settings, "stop", 0, SPELLING_LIMIT_BYTES, &stop, reader->err))
        return false;
    if (!reader->fused)
        return strip_each_token(reader, character, start, stop);
    if (!span_is(character, " ") || start > 1 || stop > 1)
        return refuse(reader, "decoder Strip of more than a space at each end of the whole text");
    if (start == 1)
        decoding->strip = STRIP_ONE_SPACE;
    decoding->strip_last_space |= stop == 1;
    return true;
}

const struct component decoders[] = {
    {"BPEDecoder", decode_word_ends},
    {"ByteFallback", decode_byte_fallback},
    {"ByteLevel", decode_byte_level},
    {"Fuse", decode_fuse},
    {"Metaspace", decode_metaspace},
    {"Replace", decode_replace},
    {"Strip", decode_strip},
    {"WordPiece", decode_word_pieces},
    {0},
};
