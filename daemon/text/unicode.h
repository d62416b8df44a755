/* unicode.h - characters of text that is already known to be UTF-8. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "text/span.h"

/* The character that starts at *at, or that ends there. Each moves *at across it. */
int32_t unicode_next(struct span text, size_t *at);
int32_t unicode_previous(struct span text, size_t *at);

size_t unicode_count(struct span text);
void unicode_append(struct buffer *out, int32_t character);

/* Unicode's White_Space. */
bool unicode_is_space(int32_t character);

/* A letter, mark, digit or connector: what \w matches. */
bool unicode_is_word(int32_t character);

/* NFD, or with one of these NFC or NFKD, or with both NFKC. */
struct normal_form {
    bool composed;
    bool compatible;
};

/* In O(n log n), however many marks follow one another. */
void unicode_append_normalized(struct buffer *out, struct span text, struct normal_form form);
