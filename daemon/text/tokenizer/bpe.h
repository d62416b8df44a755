/* bpe.h - byte-pair encoding of one piece of text.
 *
 * A piece starts as one token for each character. The neighbours whose merge has the lowest rank
 * are joined, the leftmost on a tie, until no merge applies.
 */
#pragma once

#include "base/digest.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

#define AFFIX_LIMIT_BYTES 15

struct merge {
    uint32_t left;
    uint32_t right;
    uint32_t rank;
    uint32_t result;
};

struct bpe {
    bool ignore_merges; /* a piece that is in the vocabulary is one token */
    bool byte_fallback; /* an unknown character becomes <0xNN> tokens */
    bool fuse_unknown;  /* a run of unknown characters is one token */
    uint32_t unknown;   /* with NO_TOKEN here, an unknown character vanishes */
    char inner_prefix[AFFIX_LIMIT_BYTES + 1]; /* is spelled before each character but the first */
    char last_suffix[AFFIX_LIMIT_BYTES + 1];  /* and this after the last */

    struct merge *merges;
    size_t merge_count;
    size_t merge_capacity;

    /* Set by bpe_finish. */
    uint32_t *first_merge; /* by left id, and one more: where its merges start */
    uint32_t byte_ids[256];
    uint32_t character_ids[0x180]; /* saves a look-up for ASCII and the byte-level alphabet */
};

/* Working memory that one thread reuses from piece to piece. A zeroed struct is ready. */
struct bpe_scratch {
    struct symbol *symbols;
    size_t symbol_count;
    size_t symbol_capacity;
    uint64_t *heap;
    size_t heap_count;
    size_t heap_capacity;
};

void bpe_add_merge(struct bpe *bpe, struct merge merge);

/* Adds the merge of two spellings, ranked after all the earlier ones. */
bool bpe_add_spelled_merge(struct bpe *bpe, const struct vocabulary *vocabulary, struct span left,
                           struct span right, struct error *err);

/* The same for one written as "left right". */
bool bpe_add_merge_line(struct bpe *bpe, const struct vocabulary *vocabulary, struct span line,
                        struct error *err);

/* Builds the indexes, once the vocabulary and the merges are complete. */
void bpe_finish(struct bpe *bpe, const struct vocabulary *vocabulary);

/* Appends the piece's ids, in O(n log n). */
void bpe_encode(const struct bpe *bpe, const struct vocabulary *vocabulary, struct span piece,
                struct bpe_scratch *scratch, struct token_list *out);

void bpe_hash(const struct bpe *bpe, struct hasher *hasher);
void bpe_free(struct bpe *bpe);
void bpe_scratch_free(struct bpe_scratch *scratch);
