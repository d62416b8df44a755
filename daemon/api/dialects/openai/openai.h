/* openai.h - the OpenAI dialect, with vLLM's additions. */
#pragma once

#include "api/generation/generation.h"

extern const struct dialect openai_completions;
extern const struct dialect openai_chat;

json_answerer openai_list_models;

error_replier openai_refuse;
json_t *openai_error(const struct error *err, int status);

/* The item of that list whose id is the body's `name`. */
json_t *openai_show_model(const struct service *service, const struct caller *caller,
                          const json_t *body, struct error *err);
