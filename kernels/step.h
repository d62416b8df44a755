/* step.h - one step's work as flat arrays: the daemon plans it and a back end runs it.
 *
 * A row is one token going through the model. Each sequence brings a run of consecutive rows, and
 * sequences with the same adapters lie next to each other, so that their rows form one segment.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/cache.h"
#include "kernels/layout.h"

#define MAX_TOP_LOGPROBS 20
#define NO_TOKEN UINT32_MAX
#define NO_MASK UINT32_MAX
#define NO_STATE UINT32_MAX

/* The capacity of each array. The scheduler never plans past one, and workspace follows from them.
 */
struct step_limits {
    uint32_t rows;
    uint32_t sequences; /* also bounds segments */
    uint32_t terms;
    uint32_t outputs; /* also bounds masks */
    uint32_t page_ids;
    uint32_t adjustments;
    uint32_t bands;   /* the sum over terms of band_count(segment's rows) * band_count(rank) */
    uint32_t context; /* tokens in one sequence */
    uint32_t vocab;   /* the base's, with the room for added tokens; a multiple of 64 */
    uint32_t short_context; /* longrope: longer sequences take the second RoPE table; or 0 */
};

struct step_counts {
    uint32_t rows;
    uint32_t sequences;
    uint32_t segments;
    uint32_t terms;
    uint32_t outputs;
    uint32_t page_ids;
    uint32_t adjustments;
    uint32_t masks;
    uint32_t readings;
};

/* In row order, without gaps. Its pages are the cache_step_pages() of each KV group in turn, block
 * by block. */
struct step_sequence {
    uint32_t first_row;
    uint32_t rows;
    uint32_t position;      /* of the first row; the cache holds all tokens before it */
    uint32_t first_page_id; /* its pages start here in page_ids */
};

/* Some rows of a sequence as recurrent layers see them: they start from one state and leave
 * another, which may be the same block. A state is where its pages start in page_ids. */
struct step_span {
    uint32_t first_row;
    uint32_t rows; /* at least one */
    uint32_t from; /* NO_STATE at position 0, where the state is all zeros */
    uint32_t to;
};

#define MAX_SPANS 5

/* A sequence's rows in order, cut where a state is to be kept. Each span starts from what the one
 * before it left. No other sequence of the step reads or writes a state that it writes. */
struct step_spans {
    uint32_t count;
    struct step_span items[MAX_SPANS];
};

/* In row order. Rows of the bare base are in none. */
struct step_segment {
    uint32_t first_row;
    uint32_t rows;
    uint32_t first_term;
    uint32_t terms;
};

/* One version's part in a segment. */
struct step_term {
    uint32_t first_page_id; /* the version's page list starts here in page_ids */
    uint32_t rank;          /* the largest of its modules' */
    uint32_t features;      /* enum adapter_feature */
    uint32_t vocab;         /* its own, or the base's */
    float weight;
};

/* What a result's `logprob`s are. */
enum logprobs_mode {
    RAW_LOGPROBS,
    PROCESSED_LOGPROBS,
    RAW_LOGITS,
    PROCESSED_LOGITS,
};

#define LOGPROBS_MODE_NAMES "raw_logprobs|processed_logprobs|raw_logits|processed_logits"

SHARED_INLINE bool mode_is_processed(enum logprobs_mode mode)
{
    return mode == PROCESSED_LOGPROBS || mode == PROCESSED_LOGITS;
}

SHARED_INLINE bool mode_gives_logits(enum logprobs_mode mode)
{
    return mode == RAW_LOGITS || mode == PROCESSED_LOGITS;
}

/* A row whose logits are wanted, in row order. To choose a token, the steps are:
 *
 *   1. drop what the mask forbids, and apply the adjustments;
 *   2. at temperature 0 take the largest logit, the lowest token on a tie;
 *   3. else divide by the temperature and filter by min_p, top_k, top_p and typical_p in turn,
 *      each on what the one before left, keeping all ties;
 *   4. take the largest logit + random_gumbel(seed, position, token).
 *
 * A raw mode reports on the logits as they come. With no target, a processed mode reports on what
 * step 3 leaves, or step 1 at temperature 0.
 */
struct step_output {
    uint32_t row;
    uint32_t vocab;        /* tokens from here on don't exist for this request */
    uint32_t target;       /* score this token and choose none, or NO_TOKEN */
    uint32_t top_logprobs; /* how many of the likeliest tokens to report */
    uint64_t seed;
    uint32_t position;
    float temperature;
    float min_p;     /* off at 0 */
    uint32_t top_k;  /* off at 0 */
    float top_p;     /* off at 1 */
    float typical_p; /* off at 1 */
    uint32_t first_adjustment;
    uint32_t adjustments;
    uint32_t mask;          /* an index into the step's masks, or NO_MASK */
    uint32_t logprobs_mode; /* enum logprobs_mode */
};

/* z = logit + bias; z = z > 0 ? z / repetition : z * repetition; z -= penalty.
 * An output names each token at most once. A bias of -INFINITY bans it. */
struct step_adjustment {
    uint32_t token;
    float bias;
    float repetition;
    float penalty;
};

struct token_logprob {
    uint32_t token;
    float logprob;
};

struct step_result {
    /* The token is NO_TOKEN when a logit was NaN or infinite, or when nothing was left to choose.
     */
    struct token_logprob chosen;
    /* min(top_logprobs, vocab) of them, likeliest first, the lowest token on a tie. Where
     * a processed mode leaves too few, the rest are NO_TOKEN. */
    struct token_logprob top[MAX_TOP_LOGPROBS];
};

/* What a sequence gives. */
enum output_kind {
    OUTPUT_TOKENS,
    OUTPUT_SCORES, /* the first logits: a classifier's head is packed as those rows of the head */
    OUTPUT_VECTOR, /* the last hidden state, after the final norm */
};

#define MAX_OUTPUT_VALUES 16384

/* Asks for the sum of the scores or vectors of consecutive outputs, whose results then don't count.
 * A sequence has at most one, and they are in row order. */
struct step_reading {
    uint32_t kind; /* enum output_kind */
    uint32_t first_output;
    uint32_t outputs;
    uint32_t first_value;
    uint32_t values; /* at most MAX_OUTPUT_VALUES */
};

/* A mask has limits.vocab bits, and token t is allowed when bit t % 32 of word t / 32 is set. */
SHARED_INLINE uint32_t mask_words(const struct step_limits *limits)
{
    return limits->vocab / 32;
}

struct step {
    struct step_counts *counts;
    uint32_t *tokens; /* one for each row */
    struct step_sequence *sequences;
    struct step_spans *spans; /* one for each sequence, if the model has recurrent layers */
    uint8_t *is_long; /* for each sequence, if there is a short_context: its length is past that */
    struct step_segment *segments;
    struct step_term *terms;
    uint32_t *page_ids;
    struct step_output *outputs;
    struct step_adjustment *adjustments;
    uint32_t *masks;
    struct step_result *results; /* one for each output, written by the back end */
    struct step_reading *readings;
    float *values; /* those of the readings, written by the back end */
};
