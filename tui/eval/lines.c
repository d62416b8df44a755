#include "tui/eval/lines.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "base/memory.h"
#include "base/text/cstring.h"
#include "base/text/utf8.h"

#define CHUNK_BYTES 16384
#define UTF8_MARK "\xef\xbb\xbf"

/* No UTF-8 has it, so the line that it is put in is refused. */
#define BAD_BYTE '\xff'

#define BYTES(text) text, sizeof(text) - 1

static const struct {
    const char *start;
    size_t length;
    const char *encoding;
    const char *kind; /* of a file that is not text */
} signatures[] = {
    {BYTES("\xff\xfe\0\0"), "UTF-32LE", NULL}, {BYTES("\0\0\xfe\xff"), "UTF-32BE", NULL},
    {BYTES("\xff\xfe"), "UTF-16LE", NULL},     {BYTES("\xfe\xff"), "UTF-16BE", NULL},
    {BYTES("\x1f\x8b"), NULL, "compressed"},   {BYTES("PK\3\4"), NULL, "a workbook or an archive"},
    {BYTES("PAR1"), NULL, "a Parquet file"},
};

bool lines_open(FILE *file, struct lines *out, struct error *err)
{
    *out = (struct lines){.file = file};
    char start[4];
    rewind(file);
    size_t length = fread(start, 1, sizeof start, file);
    if (ferror(file) || fseek(file, 0, SEEK_SET) != 0)
        return fail_errno(err, "read it");
    for (size_t i = 0; i < COUNT_OF(signatures); i++) {
        if (length < signatures[i].length ||
            memcmp(start, signatures[i].start, signatures[i].length) != 0)
            continue;
        if (signatures[i].kind)
            return fail(err, ERR_INVALID, "it is %s; give the data as plain JSONL or CSV",
                        signatures[i].kind);
        iconv_t decoder = iconv_open("UTF-8", signatures[i].encoding);
        if ((intptr_t)decoder == -1)
            return fail_errno(err, "decode %s", signatures[i].encoding);
        out->decoder = decoder;
        break;
    }
    return true;
}

void lines_close(struct lines *lines)
{
    if (lines->decoder)
        iconv_close(lines->decoder);
    buffer_free(&lines->line);
    buffer_free(&lines->raw);
    buffer_free(&lines->text);
}

/* What is left of `raw` is part of a character. */
static void decode(struct lines *lines, bool at_end)
{
    char decoded[2 * CHUNK_BYTES], *from = lines->raw.data, *to = decoded;
    size_t left = lines->raw.length, room = sizeof decoded;
    bool bad = left && iconv(lines->decoder, &from, &left, &to, &room) == (size_t)-1 &&
               (errno == EILSEQ || at_end);
    buffer_append(&lines->text, decoded, to - decoded);
    if (bad)
        buffer_append_byte(&lines->text, BAD_BYTE);
    buffer_drop_front(&lines->raw, lines->raw.length - (bad ? 0 : left));
}

/* Replaces the text by the next piece. False when there is none. */
static bool refill(struct lines *lines)
{
    char chunk[CHUNK_BYTES];
    size_t length = fread(chunk, 1, sizeof chunk, lines->file);
    buffer_truncate(&lines->text, 0);
    lines->taken = 0;
    buffer_append(lines->decoder ? &lines->raw : &lines->text, chunk, length);
    if (lines->decoder)
        decode(lines, length == 0);
    return length || lines->text.length;
}

/* Adds to the line from the text, and says whether the line has ended. */
static bool take_text(struct lines *lines)
{
    const char *text = buffer_text(&lines->text);
    size_t start = lines->taken + (lines->after_cr && text[lines->taken] == '\n'), end = start;
    while (end < lines->text.length && text[end] != '\n' && text[end] != '\r')
        end++;
    buffer_append(&lines->line, text + start, end - start);
    lines->after_cr = text[end] == '\r';
    lines->taken = MIN(end + 1, lines->text.length);
    return end < lines->text.length;
}

bool lines_next(struct lines *lines, struct error *err)
{
    struct buffer *line = &lines->line;
    bool ended = false;
    err->code = ERR_NONE;
    buffer_truncate(line, 0);
    while (!ended && line->length <= MAX_ROW_BYTES &&
           (lines->taken < lines->text.length || refill(lines)))
        ended = lines->text.length && take_text(lines);
    if (ferror(lines->file))
        return fail_errno(err, "read it");
    if (!ended && !line->length)
        return false;

    lines->number++;
    lines->read_bytes += line->length + 1;
    if (line->length > MAX_ROW_BYTES)
        return fail(err, ERR_TOO_LARGE, "line %" PRIu64 ": a row may have at most %s",
                    lines->number, size_text(MAX_ROW_BYTES).text);
    if (strlen(buffer_text(line)) < line->length)
        return fail(err, ERR_INVALID,
                    "line %" PRIu64 ": it has a NUL byte; save the file as UTF-8 text",
                    lines->number);
    if (!utf8_is_valid(buffer_text(line), line->length))
        return fail(err, ERR_INVALID, "line %" PRIu64 ": this is not %s; save the file as UTF-8",
                    lines->number, lines->decoder ? "Unicode text" : "UTF-8 text");
    /* Files that were joined have a mark each. */
    while (text_starts_with(buffer_text(line), UTF8_MARK))
        buffer_drop_front(line, strlen(UTF8_MARK));
    return true;
}

bool line_is_blank(const struct buffer *line)
{
    return strspn(buffer_text(line), " \t") == line->length;
}
