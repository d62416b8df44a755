#include "tui/cli/output.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/size.h"
#include "base/text/utf8.h"

size_t text_cells(const char *text)
{
    size_t cells = 0;
    while (*text) {
        if (!(*text & 0x80)) {
            cells++;
            text++;
            continue;
        }
        utf8proc_int32_t character = 0;
        utf8proc_ssize_t taken = utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &character);
        cells += taken > 1 ? utf8proc_charwidth(character) : 1;
        text += MAX(taken, 1);
    }
    return cells;
}

void append_escaped(struct buffer *out, const char *format, va_list values)
{
    char *text;
    int length = vasprintf(&text, format, values);
    if (length < 0)
        return;
    utf8_append_escaped(out, text, length);
    free(text);
}

__attribute__((format(printf, 3, 0))) static void write_line(FILE *stream, const char *prefix,
                                                             const char *format, va_list values)
{
    struct buffer line = {0};
    append_escaped(&line, format, values);
    fprintf(stream, "%s%s\n", prefix, buffer_text(&line));
    buffer_free(&line);
}

void print_line(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    write_line(stdout, "", format, values);
    va_end(values);
}

void print_notice(const char *format, ...)
{
    fflush(stdout); /* so that the two keep their order in one file */
    va_list values;
    va_start(values, format);
    write_line(stderr, "loractl: ", format, values);
    va_end(values);
}

/* jansson escapes C0 controls, and leaves DEL and C1, which a terminal may obey too. */
static int append_json_piece(const char *piece, size_t length, void *out)
{
    size_t start = 0;
    for (size_t i = 0; i < length; i++) {
        bool is_c1 = piece[i] == '\xc2' && i + 1 < length && (unsigned char)piece[i + 1] < 0xa0;
        if (piece[i] != '\x7f' && !is_c1)
            continue;
        buffer_append(out, piece + start, i - start);
        i += is_c1;
        buffer_printf(out, "\\u%04x", (unsigned char)piece[i]);
        start = i + 1;
    }
    buffer_append(out, piece + start, length - start);
    return 0;
}

void print_json(const json_t *value, bool indented)
{
    struct buffer text = {0};
    json_dump_callback(value, append_json_piece, &text,
                       JSON_ENCODE_ANY | JSON_REAL_PRECISION(15) |
                           (indented ? JSON_INDENT(2) : JSON_COMPACT));
    puts(buffer_text(&text));
    buffer_free(&text);
}

void print_json_text(const struct buffer *json)
{
    struct buffer text = {0};
    append_json_piece(buffer_text(json), json->length, &text);
    puts(buffer_text(&text));
    buffer_free(&text);
}
