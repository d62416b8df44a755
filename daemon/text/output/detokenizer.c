#include "text/output/detokenizer.h"

#include <string.h>

#include "base/text/utf8.h"
#include "text/tokenizer/parts.h"

struct detokenizer detokenizer_start(const struct tokenizer *tokenizer,
                                     struct detokenizer_options options)
{
    return (struct detokenizer){
        .tokenizer = tokenizer,
        .skip_special_tokens = options.skip_special_tokens,
        .started = options.continues_text,
        .holds_space = options.continues_text && tokenizer && tokenizer->bpe.last_suffix[0] &&
                       tokenizer->decoding.strip_last_space,
    };
}

/* Byte-fallback decoders replace each stray byte, and byte-level ones each broken sequence. */
static void append_replacement(const struct detokenizer *detokenizer, size_t stray_bytes,
                               struct buffer *out)
{
    size_t count = detokenizer->tokenizer->decoding.byte_fallback ? stray_bytes : 1;
    for (size_t i = 0; i < count; i++)
        buffer_append_text(out, UTF8_REPLACEMENT);
}

static void add_byte(struct detokenizer *detokenizer, char byte, struct buffer *out)
{
    detokenizer->held[detokenizer->held_length++] = byte;
    while (detokenizer->held_length > 0) {
        size_t taken = 0;
        enum utf8_kind kind = utf8_scan(detokenizer->held, detokenizer->held_length, &taken);
        if (kind == UTF8_UNFINISHED)
            return;
        if (kind == UTF8_CHARACTER)
            buffer_append(out, detokenizer->held, taken);
        else
            append_replacement(detokenizer, taken, out);
        detokenizer->held_length -= taken;
        memmove(detokenizer->held, detokenizer->held + taken, detokenizer->held_length);
    }
}

/* Whether a space at this offset of a text's first token was put there by the encoder. */
static bool is_stripped(const struct decoding *decoding, const struct token *token, size_t offset)
{
    bool has_marks = span_compare(token->bytes, token->spelling) != 0;
    return (decoding->strip == STRIP_FIRST_TOKEN && has_marks) ||
           (decoding->strip == STRIP_ONE_SPACE && offset == 0);
}

static void add_token(struct detokenizer *detokenizer, const struct token *token,
                      struct buffer *out)
{
    struct span bytes = token->bytes;
    if (detokenizer->started && detokenizer->held_length == 0 &&
        utf8_is_valid(bytes.data, bytes.length)) {
        buffer_append(out, bytes.data, bytes.length);
        return;
    }
    for (size_t at = 0; at < bytes.length; at++)
        if (detokenizer->started || bytes.data[at] != ' ' ||
            !is_stripped(&detokenizer->tokenizer->decoding, token, at))
            add_byte(detokenizer, bytes.data[at], out);
    detokenizer->started = true;
}

void detokenizer_add(struct detokenizer *detokenizer, uint32_t id, struct buffer *out)
{
    const struct tokenizer *tokenizer = detokenizer->tokenizer;
    const struct token *token = vocabulary_at(&tokenizer->vocabulary, id);
    if (!token || (token->special && detokenizer->skip_special_tokens))
        return;
    size_t before = out->length;
    if (detokenizer->holds_space)
        buffer_append_byte(out, ' ');
    add_token(detokenizer, token, out);
    detokenizer->holds_space = tokenizer->decoding.strip_last_space && out->length > before &&
                               out->data[out->length - 1] == ' ';
    if (detokenizer->holds_space)
        buffer_truncate(out, out->length - 1);
}

void detokenizer_flush(struct detokenizer *detokenizer, struct buffer *out)
{
    if (detokenizer->held_length > 0)
        append_replacement(detokenizer, detokenizer->held_length, out);
    detokenizer->held_length = 0;
}

void detokenize(const struct tokenizer *tokenizer, const uint32_t *ids, size_t count,
                struct detokenizer_options options, struct buffer *out)
{
    struct detokenizer detokenizer = detokenizer_start(tokenizer, options);
    for (size_t i = 0; i < count; i++)
        detokenizer_add(&detokenizer, ids[i], out);
    detokenizer_flush(&detokenizer, out);
}
