/* choice.h - one sequence's answer as it grows: its tokens, its text and why it ended.
 *
 * A reply is made of pieces. A stream takes one after each token and a whole reply takes one at the
 * end, so the two cannot differ.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "api/generation/input/constraints.h"
#include "api/generation/request.h"
#include "text/output/detokenizer.h"
#include "text/output/reply_parser.h"

enum finish {
    FINISH_NONE,
    FINISH_LENGTH,
    FINISH_END_TOKEN,  /* one of the model's */
    FINISH_STOP_TOKEN, /* one of the request's */
    FINISH_STOP_STRING,
    FINISH_REPETITION,
};

struct choice_token {
    uint32_t id;
    float logprob;   /* NAN for the first token of a prompt, which has none */
    uint32_t offset; /* where its text starts in the choice's, in characters */
    uint32_t top_count;
    size_t first_byte; /* the text's length before it */
    size_t first_top;  /* in the choice's `tops` */
};

struct choice {
    uint32_t index; /* prompt index * samples + sample index */
    const struct generation_request *request;
    const struct prompt *prompt;
    uint32_t max_tokens;

    struct constraint *constraint; /* for the engine; or NULL */

    struct reply reply;
    struct buffer text; /* the echoed prompt, and the reply's text parts */
    uint32_t reasoning_tokens;
    struct choice_token *prompt_scores; /* one for each token, with prompt_logprobs */
    struct choice_token *tokens; /* the prompt's first, if they are echoed with log-probabilities */
    size_t token_count;
    size_t echoed_tokens;
    struct token_logprob *tops;
    float *values; /* those that the request's pooling asks for */
    enum finish finish;
    const json_t *stop_string; /* with FINISH_STOP_STRING */

    /* The rest is private. */
    size_t token_capacity;
    size_t top_count;
    size_t top_capacity;
    bool has_tokenizer;
    struct detokenizer detokenizer;
    struct reply_parser parser;
    struct thinking counter; /* it sees whole tokens, which the parser does not */
    const struct reply_syntax *syntax;
    struct stop_matcher *stops;
    struct repetition repetition;
    uint32_t characters; /* decoded so far, those held back included */
    bool any_taken;
    size_t taken_bytes;
    size_t taken_tokens;
    struct reply_cursor taken_parts;
};

/* What a choice has gained since the last piece. It lasts until the choice next changes. */
struct piece {
    const struct choice *choice;
    bool first;
    const char *text;
    size_t text_length;
    size_t first_token;        /* up to choice->token_count */
    struct reply_cursor parts; /* for reply_next on choice->reply, which is closed by `finish` */
};

/* Takes a choice with its first four members set. The tokenizer may be NULL. The syntax must
 * outlive it. */
void choice_start(struct choice *choice, const struct tokenizer *tokenizer,
                  const struct constraints *constraints, const struct reply_syntax *syntax);

void choice_score_prompt(struct choice *choice, const struct request_token *token);

/* Sets `finish` when this token ends the choice. */
void choice_add(struct choice *choice, const struct request_token *token);

/* Ends it without a token. */
void choice_finish(struct choice *choice, enum finish finish);

uint32_t choice_generated_tokens(const struct choice *choice);
struct piece choice_take_piece(struct choice *choice);

/* A zeroed choice is allowed. */
void choice_free(struct choice *choice);
