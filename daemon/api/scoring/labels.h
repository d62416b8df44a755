/* labels.h - a classifier's row: its text as tokens, its label, and how the scores did on it. */
#pragma once

#include "api/generation/inference.h"
#include "formats/head/head.h"
#include "text/tokenizer/tokenizer.h"

struct labelled_row {
    struct token_list tokens; /* those that the engine is to run */
    bool *wanted;             /* for each of the head's outputs */
};

/* Refuses the heads whose outputs are no labels. */
bool head_check_scorable(const struct head *head, const char *name, struct error *err);

/* The row has `text` and `label`. It fills a zeroed struct, which is to be freed
 * after a failure too. */
bool labelled_row_encode(const struct inference *inference, const struct served_model *model,
                         const json_t *row, struct labelled_row *out, struct error *err);
void labelled_row_free(struct labelled_row *row);

/* Puts "correct", "output" and "expected" in the result, and returns the loss that the head was
 * trained with. The scores are those before the activation. */
double labelled_row_judge(const struct labelled_row *row, const struct head *head,
                          const float *scores, json_t *result);
