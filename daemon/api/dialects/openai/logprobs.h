/* logprobs.h - a piece's log-probabilities, in the two forms that OpenAI has for them. */
#pragma once

#include "api/generation/generation.h"

/* Both give JSON's null unless the request asked for them. */
json_t *openai_completion_logprobs(const struct generation *generation, const struct piece *piece);
json_t *openai_chat_logprobs(const struct generation *generation, const struct piece *piece);

/* The same for /inference/v1/generate, by token id. */
json_t *openai_token_logprobs(const struct generation *generation, const struct piece *piece);

/* vLLM's prompt_logprobs, for a choice that has prompt scores. */
json_t *openai_prompt_logprobs(const struct generation *generation, const struct choice *choice);
