/* cstring.h - small questions about C strings. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What follows the prefix, or NULL when the text does not start with it. */
const char *text_after(const char *text, const char *prefix);
bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);

/* The ending of a noun that is counted: "s", or "" for one. */
const char *plural(uint64_t count);
