/* request.h - reads the body of /v1/messages.
 *
 * Unknown fields are ignored. A known one that would change the answer and that lorad can't honour
 * is refused by name.
 */
#pragma once

#include "api/dialects/translation.h"

/* Fills the translation, which was started from this body. */
bool anthropic_translate(const json_t *body, struct translation *translation, struct error *err);

bool anthropic_parse(const json_t *body, struct generation_request *request, struct error *err);
