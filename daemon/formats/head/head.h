/* head.h - what an adapter gives in place of text, and how it reads its input.
 *
 * A head is described by a JSON object, which the catalog stores and the digest covers. A member
 * that has its default is left out, so that a new one changes no digest.
 *
 *   {"task": "classify", "labels": ["bug", "billing"], "activation": "softmax", "pad_token": 2}
 *   {"task": "embed", "activation": "normalize", "mean": true, "dimensions": 256, "prompt": "..."}
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/json/json.h"

enum task {
    TASK_GENERATE,
    TASK_CLASSIFY,
    TASK_EMBED,
    TASK_COUNT,
};

extern const char *const task_names[TASK_COUNT];

/* To follow an adapter's name: "is a classifier". */
const char *task_description(enum task task);

enum head_activation {
    HEAD_NONE,
    HEAD_SOFTMAX,
    HEAD_SIGMOID,
    HEAD_NORMALIZE,
    HEAD_ACTIVATION_COUNT,
};

extern const char *const head_activation_names[HEAD_ACTIVATION_COUNT];

/* A zeroed one stands for an adapter that generates. Any thread may read it. */
struct head {
    enum task task;
    enum head_activation activation;
    const json_t *labels; /* a classifier's: an array with a string for each output */
    bool has_pad_token;
    uint32_t pad_token;  /* a classifier reads the last token that is not this one */
    bool mean;           /* of all tokens' vectors, in place of the last one's */
    uint32_t dimensions; /* the first ones are all of the vector; 0 for no cut */

    const char *prompt; /* comes before each text; or NULL */
    bool as_chat;       /* each text is a message in the chat template */
    bool add_generation_prompt;

    json_t *description; /* owns the rest */
};

/* From a description's text, which may be NULL. */
struct head head_parse(const char *description);
void head_free(struct head *head);

/* In place. */
void head_activate(enum head_activation activation, float *values, uint32_t count);

/* The first of the largest. */
uint32_t head_likeliest(const float *values, uint32_t count);

/* The cosine of two vectors, or 0 if one is zero. */
double head_similarity(const float *a, const float *b, uint32_t count);
