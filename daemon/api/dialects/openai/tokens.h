/* tokens.h - vLLM's /inference/v1/generate: tokens in and tokens out, for training loops. */
#pragma once

#include "api/generation/generation.h"

extern const struct dialect openai_tokens;
