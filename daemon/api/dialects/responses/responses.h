/* responses.h - OpenAI's Responses API: /v1/responses. */
#pragma once

#include "api/generation/generation.h"

extern const struct dialect openai_responses;
