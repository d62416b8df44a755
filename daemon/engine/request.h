/* request.h - one sequence to generate, and what the engine reports about it.
 *
 * The engine deals in tokens. Text and stop strings belong to the caller, who ends such a request
 * by cancelling it; a request for n choices is n of these.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/digest.h"
#include "base/error.h"
#include "kernels/step.h"

#define MAX_REQUEST_TERMS 16
#define REQUEST_ID_BYTES 128
#define TENANT_BYTES 64

struct content;

struct request_term {
    struct content *content;
    float weight;
};

/* As struct step_output and struct step_adjustment define them. */
struct sampling {
    uint64_t seed;
    float temperature;
    float min_p;
    uint32_t top_k;
    float top_p;
    float typical_p;
    float repetition_penalty; /* on the tokens of prompt and output */
    float presence_penalty;   /* these two on the output's alone */
    float frequency_penalty;
    bool penalties_count_prompt; /* as in LoRAX, where frequency is also divided by the length */
    enum logprobs_mode logprobs_mode;
};

/* Greedy, with every filter and penalty off. */
#define SAMPLING_GREEDY ((struct sampling){.top_p = 1, .typical_p = 1, .repetition_penalty = 1})

struct token_bias {
    uint32_t token;
    float bias;
};

/* Narrows each token's choice by the output so far, as a grammar does. It serves one sequence, and
 * the engine's thread borrows it until REQUEST_END. */
struct constraint {
    /* Told each output token in order, so that it can start on the next mask. */
    void (*accept)(struct constraint *constraint, uint32_t token);

    /* Clears the bits of the tokens that can't come next. It is called while the forward pass
     * runs, and may wait briefly. False when the answer is late: the sequence sits the step out. */
    bool (*narrow)(struct constraint *constraint, uint32_t *mask, uint32_t words);
    bool may_be_late;
};

/* For a request that gives numbers in place of tokens. Its max_tokens is 0. */
struct pooling {
    enum output_kind kind;
    uint32_t values; /* how many, up to MAX_OUTPUT_VALUES; 0 with OUTPUT_TOKENS */
    bool mean;       /* over the prompt, which then takes nothing from the prefix cache */
};

/* Submitting copies all of this and takes its own references to the versions. */
struct request {
    const char *id;      /* for listing and cancelling; several requests may share one */
    const char *label;   /* its adapters as it named them, for lists and errors; may be NULL */
    const char *tenant;  /* shares the queue fairly with others, and no prefix; NULL is "" */
    struct digest salt;  /* only requests with equal salts share cached prefixes */
    int32_t priority;    /* lower goes first, as in vLLM */
    bool background;     /* its tenant is owed no share of the seats, and gives way to others */
    uint32_t seat_limit; /* the most sequences of its tenant that run at once; 0 for no limit */

    struct request_term terms[MAX_REQUEST_TERMS]; /* none for the bare base */
    uint32_t term_count;
    uint32_t vocab; /* tokens from here on don't exist for this request; 0 is the base's */

    const uint32_t *prompt;
    uint32_t prompt_count;
    const uint32_t *stop_tokens; /* end tokens and the caller's own; banned before min_tokens */
    uint32_t stop_count;
    const uint32_t *allowed_tokens; /* none allows all */
    uint32_t allowed_count;
    uint32_t bias_count;
    const struct token_bias *biases; /* repeats of a token add up */
    struct constraint *constraint;   /* or NULL */

    uint32_t min_tokens;
    uint32_t max_tokens;        /* with the prompt, within the context; 0 only runs the prompt */
    bool max_tokens_adjustable; /* a mere default: lower it to what fits beside the adapters */
    struct sampling sampling;

    uint32_t top_logprobs; /* for each output token, at most MAX_TOP_LOGPROBS */
    bool prompt_logprobs;  /* such a request takes nothing from the prefix cache */
    uint32_t prompt_top_logprobs;
    struct pooling pooling;
};

static inline bool request_is_masked(const struct request *request)
{
    return request->allowed_count > 0 || request->constraint;
}

enum request_event_kind {
    REQUEST_PROMPT_LOGPROB, /* for prompt tokens 1, 2, ... in order, before any output */
    REQUEST_TOKEN,          /* a stop token is reported too, with `stops` set */
    REQUEST_END,            /* exactly one, and the last */
};

enum end_reason {
    END_STOP,      /* the last token was one of stop_tokens */
    END_LENGTH,    /* max_tokens */
    END_CANCELLED, /* the error says by whom */
    END_FAILED,
};

struct request_token {
    uint32_t index; /* in the prompt or in the output */
    bool stops;
    struct token_logprob chosen;
    uint32_t top_count;
    const struct token_logprob *top;
};

/* The four times add up to the request's life. */
struct request_end {
    enum end_reason reason;
    struct error error; /* ERR_NONE for END_STOP and END_LENGTH */
    bool load_failed;   /* the error is that of one of its versions, and may name files */
    uint32_t generated_tokens;
    uint32_t cached_tokens; /* of the prompt, from the prefix cache */
    uint32_t preemptions;
    int64_t queue_us;   /* before it first ran, apart from load_us */
    int64_t load_us;    /* before it first ran, waiting for an adapter on its way */
    int64_t prefill_us; /* from then to the first token */
    int64_t decode_us;
    const float *values; /* those that its pooling asks for, all finite, with END_LENGTH */
    uint32_t value_count;
    const char *replica; /* where it ended; set by the engine, and outlives it */
};

/* It and what it points to last only for the call. */
struct request_event {
    enum request_event_kind kind;
    struct request_token token;    /* all but REQUEST_END */
    const struct request_end *end; /* REQUEST_END */
};

typedef void request_listener(void *context, const struct request_event *event);
