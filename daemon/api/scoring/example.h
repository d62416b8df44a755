/* example.h - a row of training data as tokens, with those of its answers marked.
 *
 * An answer starts where the tokens of its prompt and those of prompt and answer together part,
 * which is also where TRL's trainer starts it.
 */
#pragma once

#include "api/generation/inference.h"
#include "text/output/reply_parser.h"

/* What one run of the model scores. A conversation takes several if its template rewrites earlier
 * turns, as those do that drop old reasoning. */
struct passage {
    struct token_list tokens;
    bool *is_answer; /* for each token; never the first, which nothing predicts */
};

struct example {
    struct passage *passages;
    size_t passage_count, passage_capacity;
    size_t answer_tokens;

    /* Of the last answer, for generating it. A plain `text` has no prompt. */
    struct token_list prompt;
    size_t last_answer_tokens;
    struct buffer expected;
    struct reply_syntax syntax;
    json_t *tools; /* which the syntax borrows */
};

/* The row has `messages`, `prompt` and `completion`, or `text`. It fills a zeroed example, which is
 * to be freed after a failure too. */
bool example_encode(const struct inference *inference, const struct served_model *model,
                    const json_t *row, struct example *out, struct error *err);
void example_free(struct example *example);

/* Appends a generated answer as `expected` is written: without reasoning, special tokens, or white
 * space at its ends. */
void example_read_output(const struct example *example, const struct served_model *model,
                         const uint32_t *tokens, size_t count, struct buffer *out);
