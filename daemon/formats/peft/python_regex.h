/* python_regex.h - Python's re.fullmatch, on PCRE2, with a bound on backtracking. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

struct python_regex;

struct python_regex *python_regex_compile(const char *pattern, struct error *err);

/* Fails when the match takes too many steps, alone or for what is left of a budget that it shares.
 */
bool python_regex_match(struct python_regex *regex, const char *text, int64_t *steps_left,
                        bool *matched, struct error *err);

/* NULL is allowed. */
void python_regex_free(struct python_regex *regex);
