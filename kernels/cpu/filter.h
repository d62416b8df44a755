/* filter.h - narrows the tokens that may be drawn: min_p, top_k, top_p and typical_p. */
#pragma once

#include "kernels/cpu/loops/loops.h"
#include "kernels/step.h"

/* Parallel arrays, in token order. */
struct candidates {
    uint32_t count;
    uint32_t *tokens;
    float *scores;  /* finite: (logit - the largest logit) / temperature */
    float *weights; /* exp(score), filled by filter_candidates */
    float *keys;    /* scratch */
};

/* Leaves at least one candidate. */
void filter_candidates(const struct loops *loops, const struct step_output *output,
                       struct candidates *candidates);
