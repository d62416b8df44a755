/* question.h - the routes that answer JSON with JSON and generate nothing, such as /tokenize. */
#pragma once

#include "api/api.h"
#include "api/generation/inference.h"
#include "api/http/errors.h"

/* Returns new JSON, or NULL with `err`. A GET's `body` is what question_start was given. */
typedef json_t *json_answerer(const struct inference *inference, const struct caller *caller,
                              const json_t *body, struct error *err);

/* Parses the body, answers it and writes the reply, all off the loop, and ends the exchange. It
 * takes `body`, which stands in for a GET's and is NULL for a POST. */
void question_start(struct api *api, const struct inference *inference, struct exchange *exchange,
                    json_t *body, json_answerer *answer, error_replier *refuse);
