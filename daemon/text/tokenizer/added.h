/* added.h - added tokens, which are cut out of a text whole before the rest is encoded. */
#pragma once

#include "base/digest.h"
#include "text/tokenizer/vocabulary.h"

struct added_token {
    struct span pattern;
    uint32_t id;
    uint32_t serial;  /* the token's times_added when this entry was made */
    bool single_word; /* only where no word character touches it */
    bool strip_left;  /* swallows the white space on that side */
    bool strip_right;
};

/* A zeroed struct is an empty set. */
struct added_set {
    struct added_token *tokens; /* sorted by pattern, once finished */
    size_t count;
    size_t capacity;
    bool starts[256]; /* whether some pattern starts with this byte */
};

struct added_match {
    size_t start;
    size_t end;
    uint32_t id;
};

/* Copies the pattern. An empty one is left out. */
void added_set_add(struct added_set *set, struct added_token token);
void added_set_finish(struct added_set *set);

/* Of a token that was added more than once, to whichever set, it keeps only the last entry. */
void added_set_drop_outdated(struct added_set *set, const struct vocabulary *vocabulary);

/* The leftmost match at or after `from`, and there the longest. */
bool added_set_find(const struct added_set *set, struct span text, size_t from,
                    struct added_match *match);

void added_set_hash(const struct added_set *set, struct hasher *hasher);
void added_set_free(struct added_set *set);
