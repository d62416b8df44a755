/* oniguruma.h - the regular expressions in tokenizer.json, which are written for Oniguruma, as
 * PCRE2 must have them to match the same text.
 */
#pragma once

#include "base/buffer.h"
#include "text/span.h"

/* Appends the translation. What is malformed stays so, for PCRE2 to refuse. */
void oniguruma_translate(struct buffer *out, struct span pattern);

/* The names of Unicode's scripts, ending with NULL. */
extern const char *const unicode_scripts[];

/* Unicode's letters, marks, digits and connectors, with the circled letters, for a class. */
#define WORD_CHARACTERS                                                                        \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}\\x{1f150}-\\x{" \
    "1f169}\\x{1f170}-\\x{1f189}"
