/* parameters.h - reads LoRAX's {inputs, parameters}. Its defaults are its own, not the model's. */
#pragma once

#include "api/generation/request.h"

/* The caller has set request->stream. */
bool lorax_read_request(const json_t *body, struct generation_request *request, struct error *err);

/* Fills a zeroed input, which is to be freed after a failure too. */
bool lorax_read_inputs(const json_t *body, struct prompt_input *input, struct error *err);
