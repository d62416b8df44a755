/* utf8.h - bytes that should be text, and text that should be safe to show. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

#define UTF8_REPLACEMENT "\xef\xbf\xbd"

enum utf8_kind {
    UTF8_CHARACTER,
    UTF8_UNFINISHED, /* more bytes could still complete it */
    UTF8_INVALID,
};

/* Classifies the start of `length` > 0 bytes. *taken is the character's length or, failing that,
 * the length of the maximal invalid subsequence, which Unicode replaces by one U+FFFD. */
enum utf8_kind utf8_scan(const char *bytes, size_t length, size_t *taken);

bool utf8_is_valid(const char *bytes, size_t length);

/* Appends the bytes with U+FFFD for what is not UTF-8. */
void utf8_append_repaired(struct buffer *out, const char *bytes, size_t length);

/* Appends the bytes for a terminal or a log: control characters, direction overrides and invalid
 * UTF-8 become visible escapes such as \x1b and \u{202e}. */
void utf8_append_escaped(struct buffer *out, const char *bytes, size_t length);
