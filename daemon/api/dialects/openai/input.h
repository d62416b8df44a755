/* input.h - the `prompt` or the `messages` of an OpenAI request, with what shapes them. */
#pragma once

#include <stdbool.h>

#include "api/generation/input/prompt.h"

/* Both fill a zeroed input, which is to be freed after a failure too. */
bool openai_read_prompts(const json_t *body, struct prompt_input *input, struct error *err);
bool openai_read_messages(const json_t *body, struct prompt_input *input, struct error *err);
