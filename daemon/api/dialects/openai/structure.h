/* structure.h - the fields that shape a reply: formats, tool choices and tool calls. */
#pragma once

#include "api/generation/choice.h"

/* response_format, structured_outputs and the older guided_* fields. */
bool openai_read_structure(const json_t *body, struct generation_request *request,
                           struct error *err);

/* tool_choice and parallel_tool_calls, once the request has its tools. */
bool openai_read_tool_choice(const json_t *body, struct generation_request *request,
                             struct error *err);

/* The piece's calls, whole or as a stream's deltas. NULL when it has none. */
json_t *openai_tool_calls(const struct piece *piece);
