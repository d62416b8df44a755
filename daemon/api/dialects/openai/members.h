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

/* What differs between the routes. */
struct reply_form {
    json_t *(*envelope)(const struct generation *generation, json_t *choices);
    json_t *(*choice)(const struct generation *generation, const struct piece *piece);
};

/* All choices, and the whole request's usage. */
json_t *openai_whole_reply(const struct reply_form *form, const struct generation *generation,
                           const struct piece *pieces);

/* A stream's frame around `content`, with the choice's usage if that was asked for. */
json_t *openai_frame(const struct reply_form *form, const struct generation *generation,
                     const struct choice *choice, json_t *content, uint32_t generated_tokens);

void openai_end_stream(const struct reply_form *form, const struct generation *generation,
                       const struct error *err, struct buffer *out);
