/* pattern.h - regular expressions as rules.
 *
 * PCRE2 can say whether a text matches, but not which bytes may come next, so patterns are read
 * here. The syntax is ECMAScript's, without back references or lookbehind.
 */
#pragma once

#include "base/error.h"
#include "text/grammar/characters.h"

/* A pattern spelled in JSON is a schema's, and matches anywhere in the text unless it is anchored.
 * A plain one matches the whole text. The pattern must be UTF-8. If the result `has_assertions`, it
 * has to become a machine before an automaton follows it. */
bool pattern_compile(struct rules *rules, struct span pattern, enum spelling spelling,
                     const struct rule **out, struct error *err);

/* Keeps the texts of `shortest` to `longest` characters. False when more than one part of the
 * pattern varies in length and the limits cut into it, or when it has assertions. */
bool pattern_limit_length(struct rules *rules, const struct rule **pattern, uint32_t shortest,
                          uint32_t longest);
