#include "tui/top/draw/canvas.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text/utf8.h"

static const struct cell blank = {.text = L" "};

void canvas_reset(struct canvas *canvas, int width, int height)
{
    size_t count = (size_t)width * height;
    canvas->cells = xreallocarray(canvas->cells, count + 1, sizeof *canvas->cells);
    for (size_t i = 0; i < count; i++)
        canvas->cells[i] = blank;
    canvas->width = width;
    canvas->height = height;
    canvas->spot_count = 0;
    canvas->hidden_lines = 0;
}

void canvas_free(struct canvas *canvas)
{
    free(canvas->cells);
    free(canvas->spots);
}

static void set_cell(struct canvas *canvas, int x, int y, struct cell cell)
{
    if (x >= 0 && x < canvas->width && y >= 0 && y < canvas->height)
        canvas->cells[y * canvas->width + x] = cell;
}

void canvas_restyle(struct canvas *canvas, struct area area, unsigned flags)
{
    for (int y = area.y; y < MIN(area.y + area.height, canvas->height); y++)
        for (int x = area.x; x < MIN(area.x + area.width, canvas->width); x++) {
            struct cell *cell = &canvas->cells[y * canvas->width + x];
            cell->style = (cell->style & REVERSE) | flags;
        }
}

void canvas_add_spot(struct canvas *canvas, struct spot spot)
{
    canvas->spots =
        array_reserve(canvas->spots, &canvas->spot_capacity, canvas->spot_count + 1, sizeof spot);
    canvas->spots[canvas->spot_count++] = spot;
}

const struct spot *canvas_spot_at(const struct canvas *canvas, int x, int y)
{
    for (size_t i = canvas->spot_count; i-- > 0;) {
        const struct spot *spot = &canvas->spots[i];
        if (spot->y == y && x >= spot->x && x < spot->x + spot->width)
            return spot;
    }
    return NULL;
}

/* ---- From text to cells */

struct run {
    struct cell *cells;
    size_t capacity;
    int count;
};

static void run_add(struct run *run, wchar_t character)
{
    run->cells = array_reserve(run->cells, &run->capacity, run->count + 1, sizeof *run->cells);
    run->cells[run->count++] = (struct cell){.text = {character}};
}

static bool run_combine(struct run *run, wchar_t mark)
{
    if (run->count == 0)
        return false;
    struct cell *base = &run->cells[run->count - 1];
    base -= !*base->text;
    size_t length = wcslen(base->text);
    if (length == CELL_CHARACTERS - 1)
        return false;
    base->text[length] = mark;
    return true;
}

static wchar_t in_ascii(wchar_t character)
{
    static const wchar_t glyphs[] = L"─│┌┐└┘├┤┬┴→←↑↓▲▼…";
    static const wchar_t stand_ins[] = L"-|++++++++><^v^v~";
    const wchar_t *found = wcschr(glyphs, character);
    return found ? stand_ins[found - glyphs] : character;
}

/* Terminals disagree on the width of what a joiner or a variation selector makes. */
static int width_of(wchar_t character, bool ascii)
{
    if (character < 0x7f)
        return 1;
    bool changes_width =
        character == 0xfe0f || utf8proc_category(character) == UTF8PROC_CATEGORY_CF;
    return ascii || changes_width ? -1 : wcwidth(character);
}

static void run_add_character(struct run *run, wchar_t character, bool ascii)
{
    int width = width_of(character, ascii);
    if (width > 0)
        run_add(run, character);
    if (width > 1)
        run_add(run, 0);
    if (width > 0 || (width == 0 && run_combine(run, character)))
        return;
    char escape[16];
    snprintf(escape, sizeof escape, "\\u{%x}", (unsigned)character);
    for (const char *letter = escape; *letter; letter++)
        run_add(run, *letter);
}

/* The one way in for text. The caller frees the cells. */
static struct run shape(const struct canvas *canvas, const char *text)
{
    struct buffer safe = {0};
    utf8_append_escaped(&safe, text, strlen(text));
    struct run run = {0};
    run.cells = array_reserve(NULL, &run.capacity, safe.length + 1, sizeof *run.cells);
    for (const char *at = buffer_text(&safe); *at;) {
        utf8proc_int32_t character;
        at += utf8proc_iterate((const utf8proc_uint8_t *)at, -1, &character);
        run_add_character(&run, canvas->ascii ? in_ascii(character) : character, canvas->ascii);
    }
    buffer_free(&safe);
    return run;
}

static bool splits_character(const struct run *run, int at)
{
    return at < run->count && !*run->cells[at].text;
}

int canvas_measure(const struct canvas *canvas, const char *text)
{
    struct run run = shape(canvas, text);
    free(run.cells);
    return run.count;
}

/* ---- Pens */

struct pen pen_at(struct canvas *canvas, struct area area, int line)
{
    return (struct pen){canvas, area.x, area.y + line, area.x + area.width};
}

static void pen_copy(struct pen *pen, const struct run *run, int from, int to, unsigned style)
{
    for (int i = from; i < to && pen->x < pen->end; i++) {
        struct cell cell = run->cells[i];
        cell.style = style;
        set_cell(pen->canvas, pen->x++, pen->y, cell);
    }
}

void pen_repeat(struct pen *pen, int count, unsigned style, const char *glyph)
{
    struct run run = shape(pen->canvas, glyph);
    for (int i = 0; i < count; i++)
        pen_copy(pen, &run, 0, run.count, style);
    free(run.cells);
}

static void pen_shorten(struct pen *pen, const struct run *run, int width, enum fit fit,
                        unsigned style)
{
    int head = fit == FIT_PROSE ? width - 1 : fit == FIT_TYPED ? 0 : width / 2;
    head -= splits_character(run, head);
    int tail = fit == FIT_PROSE ? run->count : run->count - (width - 1 - head);
    tail += splits_character(run, tail);
    pen_copy(pen, run, 0, head, style);
    pen_repeat(pen, 1, style, "…");
    pen_copy(pen, run, tail, run->count, style);
}

void pen_cell(struct pen *pen, int width, enum fit fit, unsigned style, const char *text)
{
    width = MIN(width, pen->end - pen->x);
    if (width <= 0)
        return;
    int end = pen->x + width;
    struct run run = shape(pen->canvas, text);
    if (run.count > width) {
        pen_shorten(pen, &run, width, fit, style);
    } else {
        pen->x += fit == FIT_NUMBER ? width - run.count : 0;
        pen_copy(pen, &run, 0, run.count, style);
    }
    free(run.cells);
    pen->x = end;
}

void pen_write(struct pen *pen, unsigned style, const char *text)
{
    pen_cell(pen, canvas_measure(pen->canvas, text), FIT_PROSE, style, text);
}

void pen_write_last(struct pen *pen, unsigned style, const char *text)
{
    struct pen last = *pen;
    last.x = MAX(pen->x, pen->end - canvas_measure(pen->canvas, text));
    pen->end = last.x;
    pen_write(&last, style, text);
}

void pen_print(struct pen *pen, unsigned style, const char *format, ...)
{
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    pen_write(pen, style, text);
}

bool pen_has_room(const struct pen *pen, const char *text)
{
    return canvas_measure(pen->canvas, text) <= pen->end - pen->x;
}

void pen_add_spot(const struct pen *pen, int from_x, enum spot_kind kind, long value)
{
    canvas_add_spot(pen->canvas, (struct spot){from_x, pen->y, pen->x - from_x, kind, value});
}

/* ---- Paragraphs */

static int line_end(const struct run *run, int start, int width)
{
    int end = start + width;
    if (end >= run->count)
        return run->count;
    for (int at = end; at > start; at--)
        if (*run->cells[at].text == ' ')
            return at;
    return end - splits_character(run, end);
}

int canvas_wrap(struct canvas *canvas, struct area area, int offset, unsigned style,
                const char *text)
{
    struct run run = shape(canvas, text);
    int line = offset;
    for (int start = 0; start < run.count; line++) {
        int end = line_end(&run, start, MAX(area.width, 2));
        struct pen pen = pen_at(canvas, area, line);
        if (line >= 0 && line < area.height)
            pen_copy(&pen, &run, start, end, style);
        start = end + (end < run.count && *run.cells[end].text == ' ');
    }
    free(run.cells);
    return MAX(line - offset, 1);
}
