/* request.h - reads the bodies of /v1/completions and /v1/chat/completions.
 *
 * Unknown fields are ignored, as clients expect. A known one that would change the answer and that
 * lorad can't honour is refused by name.
 */
#pragma once

#include <stdbool.h>

#include "api/generation/request.h"

/* The model, the request's id, salt and priority, and truncation: what vLLM reads on any route. */
bool openai_read_basics(const json_t *body, struct generation_request *request, struct error *err);

bool openai_parse_completion(const json_t *body, struct generation_request *request,
                             struct error *err);
bool openai_parse_chat(const json_t *body, struct generation_request *request, struct error *err);
