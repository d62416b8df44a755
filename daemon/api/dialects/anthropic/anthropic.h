/* anthropic.h - Anthropic's Messages API: /v1/messages and /v1/messages/count_tokens. */
#pragma once

#include "api/dialects/question.h"
#include "api/generation/generation.h"

extern const struct dialect anthropic_messages;

json_answerer anthropic_count_tokens;
error_replier anthropic_refuse;
error_writer anthropic_error_json;
