/* output.h - lines and JSON for the terminal. Whatever the data holds, it stays text. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/json/json.h"

/* The cells that valid UTF-8 takes: two for a CJK character, none for a combining one. */
size_t text_cells(const char *text);

/* Formats, and appends the result with its control characters as escapes. */
void append_escaped(struct buffer *out, const char *format, va_list values)
    __attribute__((format(printf, 2, 0)));

/* One line, escaped after it is formatted. */
void print_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The same on standard error, after "loractl: ". */
void print_notice(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Indented, or on one line. Control characters are JSON escapes. */
void print_json(const json_t *value, bool indented);

/* The same for the text of a value. */
void print_json_text(const struct buffer *json);
