/* detokenizer.h - ids to text, a token at a time.
 *
 * Streamed and whole replies both come from here, so they cannot differ. The output is always
 * UTF-8: an unfinished character is held back, and bytes that can't be one become U+FFFD.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "text/tokenizer/tokenizer.h"

struct detokenizer_options {
    bool skip_special_tokens;
    /* The text will be joined to a prompt. Otherwise it starts a text, and loses the leading space
     * that SentencePiece-style tokenizers add when encoding. */
    bool continues_text;
};

/* Owns no memory, so it can be copied, and needs no freeing. Only `skip_special_tokens` may be
 * changed from outside, between tokens. */
struct detokenizer {
    const struct tokenizer *tokenizer;
    bool skip_special_tokens;
    bool started;
    bool holds_space; /* which is dropped if the text ends here */
    uint8_t held_length;
    char held[4];
};

struct detokenizer detokenizer_start(const struct tokenizer *tokenizer,
                                     struct detokenizer_options options);

/* Appends the text that this token completes, which may be none. */
void detokenizer_add(struct detokenizer *detokenizer, uint32_t id, struct buffer *out);

/* At the end: appends U+FFFD for a character that was never finished. */
void detokenizer_flush(struct detokenizer *detokenizer, struct buffer *out);

/* Starts, adds every id and flushes. */
void detokenize(const struct tokenizer *tokenizer, const uint32_t *ids, size_t count,
                struct detokenizer_options options, struct buffer *out);
