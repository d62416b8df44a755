#include "text/output/python_literal.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* The eight digits after \U, as a surrogate pair. Python prints lower code points in other ways. */
static void append_wide_escape(struct span digits, struct buffer *out)
{
    char text[9] = {0};
    unsigned long above = strtoul(memcpy(text, digits.data, 8), NULL, 16) - 0x10000;
    buffer_printf(out, "\\u%04lx\\u%04lx", 0xd800 + (above >> 10), 0xdc00 + (above & 0x3ff));
}

/* `text` starts with a backslash, and has more. Returns how many bytes it took. */
static size_t append_escape(struct span text, struct buffer *out)
{
    if (span_starts_with(text, span_of("\\U00")) && text.length >= 10) {
        append_wide_escape(span_part(text, 2, 10), out);
        return 10;
    }
    if (text.data[1] == '\'' || text.data[1] == 'x')
        buffer_append_text(out, text.data[1] == 'x' ? "\\u00" : "'");
    else
        buffer_append(out, text.data, 2);
    return 2;
}

/* `text` starts with a quote. Returns how many bytes it took. */
static size_t append_string(struct span text, struct buffer *out)
{
    size_t at = 1;
    buffer_append_byte(out, '"');
    while (at < text.length && text.data[at] != text.data[0]) {
        if (text.data[at] == '\\' && at + 1 < text.length) {
            at += append_escape(span_part(text, at, text.length), out);
            continue;
        }
        buffer_append_text(out, text.data[at] == '"' ? "\\" : "");
        buffer_append_byte(out, text.data[at++]);
    }
    buffer_append_text(out, at < text.length ? "\"" : "");
    return at + 1;
}

/* Returns how many bytes it took. */
static size_t append_word_or_byte(struct span text, struct buffer *out)
{
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (span_starts_with(text, span_of(words[i][0]))) {
            buffer_append_text(out, words[i][1]);
            return strlen(words[i][0]);
        }
    buffer_append_byte(out, text.data[0]);
    return 1;
}

void python_literal_to_json(struct span text, struct buffer *out)
{
    for (size_t at = 0; at < text.length;) {
        struct span rest = span_part(text, at, text.length);
        bool is_string = rest.data[0] == '\'' || rest.data[0] == '"';
        at += is_string ? append_string(rest, out) : append_word_or_byte(rest, out);
    }
}
