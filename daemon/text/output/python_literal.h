/* python_literal.h - lists and dicts as Python prints them, which some templates teach models. */
#pragma once

#include "base/buffer.h"
#include "text/span.h"

/* Appends the text with its strings, True, False and None as JSON spells them. The rest is copied,
 * so the result is JSON only if the text was such a literal. */
void python_literal_to_json(struct span text, struct buffer *out);
