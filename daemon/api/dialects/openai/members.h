/* members.h - the members of a reply that completions, chat and the route for tokens share. */
#pragma once

#include "api/generation/generation.h"

/* finish_reason and stop_reason; and with the last piece, weight_versions if they were asked for.
 */
void openai_add_ending(const struct generation *generation, json_t *object,
                       const struct choice *choice);

/* The piece's token_ids. */
void openai_add_token_ids(json_t *object, const struct piece *piece);

/* prompt_logprobs and prompt_token_ids, where they were asked for. */
void openai_add_prompt_details(const struct generation *generation, json_t *object,
                               const struct choice *choice);

json_t *openai_usage(uint64_t prompt_tokens, uint64_t generated_tokens);

/* Adds the whole request's usage to `reply`, and returns that. */
json_t *openai_with_final_usage(const struct generation *generation, json_t *reply);

/* Ends a stream. `envelope` makes the frame for its usage, from an empty array of choices. */
void openai_end_stream(const struct generation *generation, const struct error *err,
                       json_t *(*envelope)(const struct generation *generation, json_t *choices),
                       struct buffer *out);
