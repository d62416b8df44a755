/* openai.h - the OpenAI dialect, with vLLM's additions. */
#pragma once

#include "api/dialects/question.h"
#include "api/generation/generation.h"

extern const struct dialect openai_completions;
extern const struct dialect openai_chat;

json_answerer openai_list_models;

/* The item of that list whose id is the body's `name`. */
json_answerer openai_show_model;
