/* request.h - what a client asks to have generated, whichever dialect it spoke.
 *
 * A dialect checks each value's type and range. What depends on the model, such as the vocabulary
 * and the context, is checked once for all of them in preparation.c.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "api/generation/input/prompt.h"
#include "engine/request.h"
#include "text/grammar/grammar.h"
#include "text/output/repetition.h"

#define MAX_SAMPLES 128
#define MAX_CHOICES 2048 /* prompts times samples */
#define MAX_STOP_STRINGS 64
#define MAX_STOP_BYTES 1024
#define MAX_STOP_TOKENS 1024
#define REST_OF_CONTEXT UINT32_MAX

enum tool_choice {
    TOOL_CHOICE_NONE,
    TOOL_CHOICE_AUTO,
    TOOL_CHOICE_FORCED,
};

/* Texts and const JSON point into the request's body, which outlives this. */
struct generation_request {
    json_t *respelled;   /* owned: a copy that the dialect read in place of the body; or NULL */
    void *dialect_state; /* see struct dialect */
    struct model_query model;
    const char *id; /* replaces the exchange's; or NULL */
    struct prompt_input input;
    uint32_t samples; /* for each prompt */

    bool lorax_defaults; /* for the dialect: unset fields mean what they do in LoRAX */
    bool seeded;
    bool seeds_count_up; /* sample i is what the seed plus i would give alone */
    struct sampling sampling;
    const json_t *allowed_token_ids; /* or NULL */
    struct token_bias *biases;       /* owned */
    size_t bias_count;
    const json_t *bad_words; /* or NULL */

    struct grammar_source grammar; /* owned; see generation_request_set_grammar */
    const char *grammar_field;
    const char *tool_name; /* the one that is forced, or NULL for any */
    enum tool_choice tool_choice;
    bool parallel_tool_calls;
    bool calls_beside_schema; /* with TOOL_CHOICE_AUTO, calls may come in place of a schema's answer
                               */

    /* Whether the model thinks is up to its template: see `enable_thinking` and `reasoning_effort`
     * among the input's variables. */
    bool hides_reasoning; /* the reply has no part of that kind */
    bool limits_reasoning;
    uint32_t reasoning_budget; /* if so, the tokens after which the thinking is made to end */

    uint32_t max_tokens;
    const char *max_tokens_field; /* NULL when it is a default, which shrinks to fit the context */
    bool max_tokens_shrinks;      /* even when it is not a default */
    uint32_t min_tokens;
    bool ignore_eos;
    const json_t *stop_token_ids; /* or NULL */
    json_t *stop_strings;         /* an owned array, or NULL */
    struct repetition_limit repetition;
    bool include_stop;
    bool stop_at_token_ends; /* a stop string counts only where a token ends, and is kept */

    bool skip_special_tokens;
    bool echo;      /* the prompt starts each choice's text and, with logprobs, its tokens */
    bool full_text; /* the dialect itself puts the prompt before the finished text */
    bool logprobs;
    uint32_t top_logprobs;
    uint32_t prompt_top_logprobs;
    bool prompt_logprobs; /* the prompt's scores are reported apart from the output's */
    bool return_token_ids;
    bool tokens_as_ids;
    bool return_versions;
    bool stream;
    bool usage_at_end;
    bool usage_in_every_frame;

    struct pooling pooling;
    int32_t priority;
    const char *cache_salt; /* or NULL */
};

/* Makes the output follow `value`, which the dialect read from `field`. A schema may also be JSON
 * in a string, or NULL for any object. */
bool generation_request_set_grammar(struct generation_request *request, const char *field,
                                    enum grammar_kind kind, json_t *value, struct error *err);

/* Whether the output is joined to the prompt's text, rather than starting one of its own. */
bool generation_request_continues_text(const struct generation_request *request);

/* The alternatives to keep for each token of the prompt, or -1 if it is not scored. */
int generation_request_prompt_tops(const struct generation_request *request);

/* Reads `seed`, of 64 bits with or without a sign. Unset or -1, it leaves the request as it is. */
bool generation_request_read_seed(const json_t *body, struct generation_request *request,
                                  struct error *err);

/* Members that every dialect spells alike: temperature, the shares and the penalties; and `stop`.
 */
bool sampling_read_numbers(const json_t *body, struct sampling *sampling, struct error *err);
bool generation_request_read_stop(const json_t *body, struct generation_request *request,
                                  struct error *err);
