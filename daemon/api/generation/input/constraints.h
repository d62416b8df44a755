/* constraints.h - what limits a request's tokens as its output grows: a grammar, a budget for
 * reasoning, and bad words. A grammar governs only what lies outside the reasoning. */
#pragma once

#include <stdbool.h>

#include "api/generation/input/marker_tokens.h"
#include "api/generation/request.h"
#include "text/grammar/grammar.h"
#include "text/output/reply_parser.h"

#define MAX_BAD_WORDS 1024
#define MAX_BAD_WORD_BYTES 256

/* What a request's choices share. A zeroed struct limits nothing. */
struct constraints {
    const struct tokenizer *tokenizer;
    const struct token_list *stop_tokens;
    struct grammar *grammar; /* or NULL */

    const struct reply_syntax *syntax;

    /* A grammar's masks have no special token. Those of the syntax may come where it takes their
     * text. In the free text of a GRAMMAR_MARKED the others may come too. */
    bool has_free_text;
    struct token_list syntax_specials;
    struct token_list specials;
    bool skips_specials;

    struct marker_tokens *markers; /* or NULL, if reasoning makes no difference to the tokens */
    uint32_t reasoning_budget;

    struct token_list *bad_words;
    size_t bad_word_count;

    /* The engine applies these two. They are here to tell why no token was left. */
    uint32_t min_tokens;
    bool has_allowed_tokens;
};

/* It may compile, so call it off the event loop. It borrows `syntax`, `stop_tokens` and the model's
 * tokenizer. Free `out` after a failure as well. */
bool constraints_prepare(struct constraints *out, const struct generation_request *request,
                         const struct served_model *model, const struct reply_syntax *syntax,
                         const struct token_list *stop_tokens, struct grammar_cache *cache,
                         struct error *err);
void constraints_free(struct constraints *constraints);

/* The engine's constraint for one choice, or NULL if there is nothing to limit. */
struct constraint *constraint_new(const struct constraints *constraints, struct thinking start);

/* Returns the error with which the engine ended the choice or, if the request's own fields left no
 * token, one that says so. The constraint may be NULL. */
struct error constraint_explain(const struct constraint *constraint,
                                const struct generation_request *request, struct error failure);

/* NULL is allowed. */
void constraint_free(struct constraint *constraint);
