/* lorax.h - LoRAX's dialect and routes. docs/api/lorax.md describes them. */
#pragma once

#include "api/dialects/question.h"
#include "api/generation/generation.h"

extern const struct dialect lorax_generate;        /* /generate */
extern const struct dialect lorax_generate_stream; /* /generate_stream */
extern const struct dialect lorax_invoke;          /* / and /invocations, which do either */

error_replier lorax_refuse;
error_replier lorax_refuse_unhealthy;

/* info.c */
json_answerer lorax_info;

/* offsets.c: /tokenize for a body with `inputs`. */
json_answerer lorax_tokenize;
