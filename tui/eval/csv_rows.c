#include "tui/eval/csv_rows.h"

#include <csv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"

#define SEPARATORS ",;\t|"

/* Of titles and notes above the header. */
#define MOST_LINES_ABOVE 20

#define MOST_FIELDS 16384

enum column {
    MESSAGES,
    PROMPT,
    COMPLETION,
    TEXT,
    LABEL,
    TOOLS,
    TEMPLATE_VARIABLES,
    COLUMN_COUNT,
};

static const char *const column_names[COLUMN_COUNT] = {
    "messages", "prompt", "completion", "text", "label", "tools", "chat_template_kwargs"};

struct csv_rows {
    struct lines *lines;
    struct csv_parser parser;
    json_t *fields; /* of the record being read */
    bool ended;     /* that record has */
    bool spaced;    /* one space after a separator is part of the separator */
    bool in_quotes;
    bool has_spaced, has_tight; /* such separators, in the rows so far */

    json_t *header;
    size_t needed_fields;        /* up to the last one that has a name */
    size_t places[COLUMN_COUNT]; /* from 1; 0 for a column that the file lacks */
    const char *repeated;        /* a column that it has twice, or NULL */
};

/* ---- Records */

static void on_field(void *text, size_t length, void *context)
{
    struct csv_rows *rows = context;
    if (json_array_size(rows->fields) <= MOST_FIELDS)
        json_array_append_new(rows->fields, json_bytes(length ? text : "", length));
}

static void on_record(int ending, void *context)
{
    (void)ending;
    ((struct csv_rows *)context)->ended = true;
}

static int is_space(unsigned char byte)
{
    return byte == ' ';
}

static int is_never(unsigned char byte)
{
    (void)byte;
    return false;
}

/* The spaces around a field belong to it, as a completion's first one does, unless the
 * columns are `padded` to line up. */
static void start_parser(struct csv_rows *rows, char separator, bool padded)
{
    csv_free(&rows->parser);
    csv_init(&rows->parser, CSV_STRICT);
    csv_set_delim(&rows->parser, separator);
    csv_set_space_func(&rows->parser, padded ? is_space : is_never);
    csv_set_blk_size(&rows->parser, 64 * KIB);
    json_array_clear(rows->fields);
    rows->ended = false;
}

/* Notes how the line spaces its separators, and drops one space after each. */
static void drop_separators_spaces(struct csv_rows *rows, struct buffer *line)
{
    char separator = (char)csv_get_delim(&rows->parser);
    size_t kept = 0;
    for (size_t i = 0; i < line->length; i++) {
        char byte = line->data[kept++] = line->data[i], next = line->data[i + 1];
        rows->in_quotes ^= byte == '"';
        if (byte != separator || rows->in_quotes)
            continue;
        rows->has_spaced |= next == ' ';
        rows->has_tight |= next && next != ' ' && next != '"' && next != separator;
        i += next == ' ';
    }
    buffer_truncate(line, kept);
}

static bool parse_line(struct csv_rows *rows)
{
    struct buffer *line = &rows->lines->line;
    if (rows->spaced)
        drop_separators_spaces(rows, line);
    return csv_parse(&rows->parser, buffer_text(line), line->length, on_field, on_record, rows) ==
               line->length &&
           csv_parse(&rows->parser, "\n", 1, on_field, on_record, rows) == 1;
}

/* ---- The header */

static bool read_header(struct csv_rows *rows, char separator, bool padded)
{
    start_parser(rows, separator, padded);
    if (!parse_line(rows) || !rows->ended)
        return false;
    size_t *places = rows->places, i;
    json_t *field;
    memset(places, 0, sizeof rows->places);
    rows->repeated = NULL;
    json_array_foreach (rows->fields, i, field) {
        if (json_string_length(field))
            rows->needed_fields = i + 1;
        for (enum column column = 0; column < COLUMN_COUNT; column++) {
            if (strcasecmp(json_string_value(field), column_names[column]) != 0)
                continue;
            if (places[column])
                rows->repeated = column_names[column];
            places[column] = i + 1;
        }
    }
    return places[MESSAGES] || (places[PROMPT] && places[COMPLETION]) || places[TEXT];
}

static bool find_separator(struct csv_rows *rows)
{
    const char *line = buffer_text(&rows->lines->line);
    for (const char *separator = SEPARATORS; *separator; separator++) {
        if (!read_header(rows, *separator, true))
            continue;
        rows->header = json_copy(rows->fields);
        bool padded = strstr(line, (char[]){*separator, ' ', ' ', '\0'}) ||
                      strstr(line, (char[]){' ', *separator, '\0'});
        rows->spaced = padded || strstr(line, (char[]){*separator, ' ', '\0'});
        start_parser(rows, *separator, padded);
        return true;
    }
    return false;
}

struct csv_rows *csv_rows_open(struct lines *lines, struct error *err)
{
    struct csv_rows *rows = xcalloc(1, sizeof *rows);
    rows->lines = lines;
    rows->fields = json_array();
    char *first =
        xasprintf("line %" PRIu64 " has '%.100s'", lines->number, buffer_text(&lines->line));
    uint64_t last = lines->number + MOST_LINES_ABOVE;
    err->code = ERR_NONE;
    while (!find_separator(rows) && lines->number < last && lines_next(lines, err))
        continue;
    if (!err->code && !rows->header)
        error_set(err, ERR_INVALID, "",
                  "it is neither JSONL nor CSV with a header that names messages, prompt and "
                  "completion, or text; %s",
                  first);
    else if (!err->code && rows->repeated)
        error_set(err, ERR_INVALID, "", "line %" PRIu64 ": the header has the column %s twice",
                  lines->number, rows->repeated);
    free(first);
    if (!err->code)
        return rows;
    csv_rows_close(rows);
    return NULL;
}

void csv_rows_close(struct csv_rows *rows)
{
    if (!rows)
        return;
    csv_free(&rows->parser);
    json_decref(rows->fields);
    json_decref(rows->header);
    free(rows);
}

/* ---- Rows */

static bool read_record(struct csv_rows *rows, uint64_t *start, struct error *err)
{
    struct lines *lines = rows->lines;
    json_array_clear(rows->fields);
    rows->ended = false;
    do
        if (!lines_next(lines, err))
            return false;
    while (line_is_blank(&lines->line));
    *start = lines->number;
    for (uint64_t limit_bytes = lines->read_bytes - lines->line.length + MAX_ROW_BYTES;;) {
        if (!parse_line(rows))
            return fail(err, ERR_INVALID,
                        "line %" PRIu64 ": a quote is out of place; a field with quotes in it "
                        "has to be quoted whole, with its own quotes doubled",
                        *start);
        if (rows->has_spaced && rows->has_tight)
            return fail(
                err, ERR_INVALID,
                "line %" PRIu64 ": the header has spaces around its separators and only "
                "some rows do, so they may be part of the data; take them out of the header",
                *start);
        if (rows->ended)
            return true;
        if (lines->read_bytes <= limit_bytes && lines_next(lines, err))
            continue;
        if (!err->code)
            error_set(err, ERR_INVALID, "", "line %" PRIu64 ": a quoted field is not closed%s",
                      *start, lines->read_bytes > limit_bytes ? " within the limit of a row" : "");
        return false;
    }
}

/* Up to the last one that is not blank. */
static size_t filled_fields(const json_t *fields)
{
    size_t count = json_array_size(fields);
    for (; count; count--) {
        const char *text = json_string_value(json_array_get(fields, count - 1));
        if (text[strspn(text, " \t")])
            break;
    }
    return count;
}

json_t *csv_rows_next(struct csv_rows *rows, uint64_t *line, struct error *err)
{
    /* Files that were joined repeat the header. */
    do
        if (!read_record(rows, line, err))
            return NULL;
    while (!filled_fields(rows->fields) || json_equal(rows->fields, rows->header));

    size_t count = json_array_size(rows->fields);
    bool too_many = filled_fields(rows->fields) > rows->needed_fields;
    if (too_many || count < rows->needed_fields) {
        error_set(err, ERR_INVALID, "",
                  "line %" PRIu64 ": the header has %zu fields and this row %zu%s", *line,
                  rows->needed_fields, count,
                  too_many ? "; quote a field that has the separator in it" : "");
        return NULL;
    }
    json_t *row = json_object();
    for (enum column column = 0; column < COLUMN_COUNT; column++)
        if (rows->places[column])
            json_object_set(row, column_names[column],
                            json_array_get(rows->fields, rows->places[column] - 1));
    return row;
}
