/* responses.h - OpenAI's Responses API: /v1/responses and /v1/responses/input_tokens. */
#pragma once

#include "api/dialects/question.h"
#include "api/generation/generation.h"

extern const struct dialect openai_responses;

json_answerer responses_count_tokens;
