/* stop.h - finds stop strings in text that arrives in pieces.
 *
 * Text that could still become a stop string is held back, so a client never sees part of one. The
 * string that ends first wins, and of those the longest, so the result does not depend on how the
 * text was cut. Given whole characters, it passes on whole characters. Time is linear in the text
 * for each string.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/buffer.h"

struct stop_matcher;

/* `include_stop` keeps the string that matched in the output. */
struct stop_matcher *stop_matcher_new(bool include_stop);

/* Copies one stop string; call it before feeding. Strings are numbered from 0 as they are added.
 * An empty one never matches. */
void stop_matcher_add(struct stop_matcher *matcher, const char *stop, size_t length);

/* Takes more text and appends to `out` what can be shown. True once a string has matched; what
 * follows it is dropped. */
bool stop_matcher_feed(struct stop_matcher *matcher, const char *text, size_t length,
                       struct buffer *out);

/* When the text ends for another reason: appends what was held back. */
void stop_matcher_flush(struct stop_matcher *matcher, struct buffer *out);

/* The number of the string that matched, or -1. */
int stop_matcher_matched(const struct stop_matcher *matcher);

/* NULL is allowed. */
void stop_matcher_free(struct stop_matcher *matcher);
