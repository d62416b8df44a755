#include "tui/cli/grid.h"

#include <stdint.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/os/clock.h"
#include "base/size.h"
#include "base/text/duration.h"
#include "base/text/utf8.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"

#define COLUMN_GAP 2
/* If the last column would be narrower than this, its text goes below the row instead. */
#define NARROWEST_WRAP 24
#define BELOW_INDENT 5

struct grid grid_start(const char *headings)
{
    struct grid grid = {.columns = 1};
    for (const char *at = headings; *at; at++) {
        grid.columns += *at == '|';
        grid.optional[grid.columns - 1] |= *at == '?';
        grid.right_aligned[grid.columns - 1] |= *at == '>';
    }
    if (!headings[strspn(headings, "|>")])
        return grid;
    for (size_t column = 0; column < grid.columns; column++) {
        headings += strspn(headings, "?>");
        size_t length = strcspn(headings, "|");
        grid_add(&grid, "%.*s", (int)length, headings);
        headings += length + (headings[length] == '|');
    }
    return grid;
}

/* The cell is what was appended since `start`. */
static void end_cell(struct grid *grid, size_t start)
{
    buffer_append_byte(&grid->cells, '\0');
    size_t *width = &grid->widths[grid->count++ % grid->columns];
    size_t cells = text_cells(grid->cells.data + start);
    *width = MAX(*width, cells);
}

void grid_add(struct grid *grid, const char *format, ...)
{
    size_t start = grid->cells.length;
    va_list values;
    va_start(values, format);
    append_escaped(&grid->cells, format, values);
    va_end(values);
    end_cell(grid, start);
}

static void add_unless_null(struct grid *grid, const json_t *object, const char *key,
                            const char *text)
{
    size_t start = grid->cells.length;
    const char *shown = json_field(object, key) ? text : "-";
    utf8_append_escaped(&grid->cells, shown, strlen(shown));
    end_cell(grid, start);
}

void grid_text(struct grid *grid, const json_t *object, const char *key)
{
    add_unless_null(grid, object, key, text_at(object, key));
}

void grid_count(struct grid *grid, const json_t *object, const char *key)
{
    char text[24];
    snprintf(text, sizeof text, "%lld", integer_at(object, key));
    add_unless_null(grid, object, key, text);
}

void grid_size(struct grid *grid, const json_t *object, const char *key)
{
    add_unless_null(grid, object, key, size_text(integer_at(object, key)).text);
}

void grid_duration(struct grid *grid, const json_t *object, const char *key)
{
    add_unless_null(grid, object, key,
                    duration_text((int64_t)(number_at(object, key) * 1000)).text);
}

void grid_age(struct grid *grid, const json_t *object, const char *key)
{
    if (json_field(object, key))
        grid_add(grid, "%s ago",
                 duration_text((clock_wall_ms() - integer_at(object, key)) * 1000).text);
    else
        grid_add(grid, "-");
}

/* ---- Printing */

static size_t terminal_width(void)
{
    struct winsize size;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : SIZE_MAX;
}

/* Spaces are written only when text follows, so no line ends in them. */
struct pen {
    size_t width;   /* of the terminal */
    size_t written; /* cells of this line */
};

static void write_at(struct pen *pen, size_t position, const char *text)
{
    if (!*text)
        return;
    printf("%*s%s", (int)(position - pen->written), "", text);
    pen->written = position + text_cells(text);
}

static void end_line(struct pen *pen)
{
    putchar('\n');
    pen->written = 0;
}

/* Breaks only at spaces, so that a path or a digest can be copied whole. */
static void write_wrapped(struct pen *pen, size_t margin, char *text)
{
    if (margin + text_cells(text) <= pen->width) {
        write_at(pen, margin, text);
        return;
    }
    if (margin + NARROWEST_WRAP > pen->width) {
        end_line(pen);
        margin = BELOW_INDENT;
    }
    size_t position = margin;
    for (char *word; (word = strsep(&text, " ")); position += text_cells(word) + 1) {
        size_t cells = text_cells(word);
        if (position + cells > pen->width && pen->written) {
            end_line(pen);
            position = margin;
        }
        if (position + cells > pen->width)
            position = BELOW_INDENT + cells <= pen->width ? BELOW_INDENT : 0;
        write_at(pen, position, word);
    }
}

static bool wraps(const struct grid *grid, size_t column)
{
    return column == grid->columns - 1 && !grid->right_aligned[column];
}

/* Marks the columns that have to go, and appends their headings to `names`. */
static void choose_hidden(const struct grid *grid, size_t width, bool *hidden, struct buffer *names)
{
    size_t needed = 0;
    for (size_t column = 0; column < grid->columns; column++)
        if (!wraps(grid, column))
            needed += grid->widths[column] + COLUMN_GAP;
    const char *heading = grid->cells.data;
    for (size_t column = 0; column < MIN(grid->columns, grid->count); column++) {
        hidden[column] = grid->optional[column] && needed - COLUMN_GAP > width;
        if (hidden[column]) {
            needed -= grid->widths[column] + COLUMN_GAP;
            buffer_printf(names, "%s%s", names->length ? ", " : "", heading);
        }
        heading += strlen(heading) + 1;
    }
}

void grid_finish(struct grid *grid)
{
    struct pen pen = {.width = terminal_width()};
    bool hidden[MAX_COLUMNS] = {0};
    struct buffer left_out = {0};
    choose_hidden(grid, pen.width, hidden, &left_out);

    char *cell = grid->cells.data;
    for (size_t i = 0, start = 0; i < grid->count; i++) {
        size_t column = i % grid->columns;
        char *next = cell + strlen(cell) + 1;
        size_t padding = grid->right_aligned[column] ? grid->widths[column] - text_cells(cell) : 0;
        if (!hidden[column]) {
            if (wraps(grid, column) && *cell)
                write_wrapped(&pen, start, cell);
            else
                write_at(&pen, start + padding, cell);
            start += grid->widths[column] + COLUMN_GAP;
        }
        if (column == grid->columns - 1) {
            end_line(&pen);
            start = 0;
        }
        cell = next;
    }
    if (left_out.length)
        printf("(no room for %s; `| cat` shows all)\n", buffer_text(&left_out));
    buffer_free(&left_out);
    buffer_free(&grid->cells);
}
