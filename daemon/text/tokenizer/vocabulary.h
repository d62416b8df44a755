/* vocabulary.h - tokens by id and by spelling. A zeroed struct is an empty vocabulary. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/table.h"
#include "text/unicode.h"

#define NO_TOKEN UINT32_MAX
#define VOCABULARY_LIMIT (1 << 22)
#define SPELLING_LIMIT_BYTES 4096

/* "▁", which stands for a space in SentencePiece-style vocabularies. */
#define SPACE_MARK "\xe2\x96\x81"

struct token {
    uint32_t id;
    bool special;
    uint32_t times_added; /* as an added token, which is cut out of a text whole */
    bool mergeable;       /* BPE may produce it from text; otherwise it is only ever added */
    struct span spelling;
    struct span bytes;        /* set by vocabulary_decode */
    struct token *decoded_as; /* NULL, or a stand-in whose spelling gives the bytes */
    char storage[];
};

struct vocabulary {
    struct token **tokens; /* by id; NULL in a gap */
    size_t count;
    size_t capacity;
    struct table by_spelling;
};

/* How spellings turn back into bytes. */
struct decoding {
    bool byte_level;    /* each character stands for one byte */
    bool space_mark;    /* SPACE_MARK is a space */
    bool byte_fallback; /* <0x0A> is that byte */
    enum {
        STRIP_NOTHING,
        STRIP_ONE_SPACE,   /* from the start of a text */
        STRIP_FIRST_TOKEN, /* every space in a text's first token */
    } strip;
    bool strip_last_space; /* from the end of a text */
};

/* Returns the token, new or already there. NULL when the id or spelling is out of range or belongs
 * to another token. */
struct token *vocabulary_add(struct vocabulary *vocabulary, struct span spelling, int64_t id,
                             struct error *err);

/* Each gives NULL when there is none. */
struct token *vocabulary_find(const struct vocabulary *vocabulary, struct span spelling);
const struct token *vocabulary_at(const struct vocabulary *vocabulary, uint32_t id);

/* The id of a token that BPE may produce, or NO_TOKEN. */
uint32_t vocabulary_find_mergeable(const struct vocabulary *vocabulary, struct span spelling);

/* Makes the token decode as if it were spelled so. */
void token_decode_as(struct token *token, struct span spelling);

/* Works out every token's bytes, once all are added. */
void vocabulary_decode(struct vocabulary *vocabulary, const struct decoding *decoding);

void vocabulary_free(struct vocabulary *vocabulary);

/* The printable character by which byte-level vocabularies spell a byte. */
int32_t byte_level_character(uint8_t byte);
