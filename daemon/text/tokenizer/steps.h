/* steps.h - what happens to text before BPE. Every normalizer and pre-tokenizer comes
 * down to a few steps, each of which rewrites a piece of text or cuts it into smaller ones.
 */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/digest.h"
#include "base/error.h"
#include "text/unicode.h"

#define STEP_LIMIT 16

/* Digests hold these numbers, so a new kind goes at the end. */
enum step_kind {
    STEP_NFC,
    STEP_SQUEEZE_SPACES, /* none at the ends, and no two in a row */
    STEP_PREPEND,        /* `text` */
    STEP_REPLACE,        /* the literal `pattern` by `text` */
    STEP_BYTE_LEVEL,     /* each byte by the character that stands for it */
    STEP_SPLIT,          /* at both ends of each match of the regular expression `pattern` */
    STEP_NFD,
    STEP_NFKC,
    STEP_NFKD,
    STEP_LOWERCASE,
    STEP_REPLACE_MATCHES,  /* of the regular expression `pattern` by `text` */
    STEP_SURROUND_MATCHES, /* with `text` on both sides */
    STEP_CHARACTER_MAP,    /* `pattern` is the map */
};

/* Which neighbours a split leaves together. A gap is what lies between matches. */
enum step_joins {
    JOIN_NOTHING,
    JOIN_MATCHES,
    JOIN_GAP_AND_MATCH,
    JOIN_MATCH_AND_GAP,
};

struct step {
    enum step_kind kind;
    struct span pattern;
    struct span text;
    bool only_at_start;   /* prepend only to the piece that starts the input */
    bool only_if_missing; /* and only when it does not start so already */
    bool drop_matches;    /* split: which pieces are thrown away */
    bool drop_gaps;
    enum step_joins joins;
    pcre2_code *regex;
};

/* A zeroed struct is an empty list. */
struct steps {
    struct step items[STEP_LIMIT];
    size_t count;
};

/* Copies the step's texts and compiles its pattern. */
bool steps_add(struct steps *steps, struct step step, struct error *err);

/* The ByteLevel pre-tokenizer, whose regular expression is GPT-2's. */
bool steps_add_byte_level(struct steps *steps, bool add_prefix_space, bool use_regex,
                          struct error *err);

void steps_hash(const struct steps *steps, struct hasher *hasher);
void steps_free(struct steps *steps);

struct piece {
    struct span text;
    bool at_start; /* of the whole input */
};

/* One thread's use of a list of steps. Fill the first five fields and zero the rest. */
struct steps_run {
    const struct steps *steps;
    bool (*take)(void *context, struct piece piece, struct error *err);
    void *context;
    size_t allowance_bytes; /* what the steps may still write, so that none can blow a text up */
    int64_t allowance_work; /* and what their patterns may still do, so that time is linear */
    struct buffer rewritten[STEP_LIMIT];
    pcre2_match_data *match;
    pcre2_match_context *meter;
    size_t position; /* of the match under way */
};

/* Passes the piece through the steps, and each non-empty piece that results to `take`. */
bool steps_run(struct steps_run *run, struct piece piece, struct error *err);
void steps_run_free(struct steps_run *run);

/* Appends what steps that only rewrite make of one token's spelling. */
bool steps_rewrite_token(const struct steps *steps, struct span spelling, struct buffer *out,
                         struct error *err);
