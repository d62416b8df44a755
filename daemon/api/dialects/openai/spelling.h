/* spelling.h - the other ways to write a number or a switch that vLLM takes.
 *
 * vLLM reads bodies with Pydantic, which converts "16", "0.5", "yes" and 1 to the field's type.
 * Clients that fill a body from environment variables or forms depend on that.
 */
#pragma once

#include "base/json/json.h"

/* A copy of the body with such values in their plain form. A value that Pydantic would not convert
 * stays as it is, for the field's reader to refuse. */
json_t *openai_respell(const json_t *body, bool is_chat);
