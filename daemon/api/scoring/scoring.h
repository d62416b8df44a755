/* scoring.h - runs rows of training data through a version, in the background.
 *
 * The runs go straight to the engines. So they are not the version's traffic: they count in no
 * usage, and their long waits can't make a canary look slow.
 */
#pragma once

#include "api/generation/inference.h"
#include "engine/replicas/replicas.h"

#define MAX_SCORED_ROWS 256

struct scoring_order {
    struct replicas *replicas;
    const json_t *rows; /* at most MAX_SCORED_ROWS; each has one run in the engines at a time */
    bool generates;
    uint32_t max_tokens; /* of a generated answer; 0 goes by the expected one's length */
    bool dry_run;        /* only check the rows */
    int64_t timeout_us;
};

/* It blocks, and returns a new array that has for each row {"tokens", "loss"}, the count of its
 * answers' tokens and the sum of their negative log-probabilities; if it generates, also
 * {"output", "expected", "cut_off"}. A classifier's row counts as one token, and has {"correct",
 * "output", "expected"}. A row is blamed by its "line", or else by its index. */
json_t *score_rows(const struct inference *inference, const struct served_model *model,
                   const struct scoring_order *order, struct error *err);
