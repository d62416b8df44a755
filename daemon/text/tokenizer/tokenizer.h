/* tokenizer.h - text to token ids, and what each id stands for.
 *
 * A tokenizer never changes once loaded, so any number of threads may use it at once.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/digest.h"
#include "base/error.h"
#include "text/span.h"

struct tokenizer;

/* A growing list of ids. A zeroed struct is an empty list. */
struct token_list {
    uint32_t *ids;
    size_t count;
    size_t capacity;
};

void token_list_add(struct token_list *list, uint32_t id);
void token_list_free(struct token_list *list);

/* Every file of a folder that tokenizer_load may read, ending with NULL. */
extern const char *const tokenizer_file_names[];

/* Whether the folder holds a vocabulary: tokenizer.json, tokenizer.model, or vocab.json with
 * merges.txt. They are preferred in that order. */
bool tokenizer_exists(const char *folder);

/* ERR_NOT_FOUND without a vocabulary; ERR_UNSUPPORTED names a component that lorad lacks. */
bool tokenizer_load(const char *folder, struct tokenizer **out, struct error *err);

/* NULL is allowed. */
void tokenizer_free(struct tokenizer *tokenizer);

/* Appends the ids of the text, which may hold NUL and must be UTF-8. `add_special_tokens` adds what
 * the tokenizer puts around a text, such as BOS: true for a plain prompt, false for a rendered
 * chat. Special tokens spelled in the text are recognised either way. */
bool tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t length,
                      bool add_special_tokens, struct token_list *out, struct error *err);

/* The same for two texts that a classifier reads together. After a failure `out` may hold a part.
 */
bool tokenizer_encode_pair(const struct tokenizer *tokenizer, struct span first, struct span second,
                           bool add_special_tokens, struct token_list *out, struct error *err);

/* How many tokens `add_special_tokens` puts before a text, and after it. */
void tokenizer_count_added(const struct tokenizer *tokenizer, size_t *before, size_t *after);

/* One more than the highest id. A model's vocabulary may be padded beyond it. */
uint32_t tokenizer_count(const struct tokenizer *tokenizer);

/* The bytes that the token adds in the middle of a text (" the"), which can be part of a character.
 * Never NULL: an id without a token has none. A NUL follows them. */
const char *tokenizer_bytes(const struct tokenizer *tokenizer, uint32_t id, size_t *length);

/* The token as the vocabulary spells it ("Ġthe", "<0x0A>"), under the same terms. */
const char *tokenizer_spelling(const struct tokenizer *tokenizer, uint32_t id, size_t *length);

bool tokenizer_is_special(const struct tokenizer *tokenizer, uint32_t id);

/* The id of a spelling, such as "<|im_end|>". False when there is none. */
bool tokenizer_find(const struct tokenizer *tokenizer, const char *spelling, size_t length,
                    uint32_t *id);

/* Covers what affects encoding and decoding, and not how the files spell it. Two tokenizers with
 * equal digests can stand in for each other. */
const struct digest *tokenizer_digest(const struct tokenizer *tokenizer);

/* The same without the tokens that other files add to a tokenizer.json. */
const struct digest *tokenizer_file_digest(const struct tokenizer *tokenizer);

/* What versions are named by, so for given files it must never change. It is the file's digest,
 * since a version's digest covers the tokenizer's configs with the chat templates. Where
 * added_tokens.json adds a token, which nothing else would cover, it is the whole digest. */
const struct digest *tokenizer_identity(const struct tokenizer *tokenizer);
