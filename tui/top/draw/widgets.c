/* widgets.c - borders, titles, hints and graphs. */
#include <math.h>

#include "tui/top/draw/parts.h"

/* ---- Panels */

static void put_border(struct canvas *canvas, int x, int y, const char *glyph)
{
    pen_write(&(struct pen){canvas, x, y, x + 1}, FAINT, glyph);
}

struct pen draw_panel(struct canvas *canvas, struct area area)
{
    struct area whole = {0, area.y, canvas->width, area.height};
    for (int line = -1; line < area.height; line++) {
        struct pen pen = pen_at(canvas, whole, line);
        pen_write(&pen, FAINT, line < 0 ? "├" : "│");
        pen_repeat(&pen, whole.width - 2, line < 0 ? FAINT : PLAIN, line < 0 ? "─" : " ");
        pen_write(&pen, FAINT, line < 0 ? "┤" : "│");
    }
    return pen_at(canvas, area, -1);
}

struct area split_panel(struct canvas *canvas, struct area *left, int left_width)
{
    struct area right = *left;
    left->width = left_width;
    right.x += left_width + 3;
    right.width -= left_width + 3;
    for (int line = -1; line < right.height; line++)
        put_border(canvas, right.x - 2, right.y + line, line < 0 ? "┬" : "│");
    return right;
}

static bool is_border(const struct canvas *canvas, int x, int y, wchar_t glyph)
{
    const struct cell *cell = &canvas->cells[y * canvas->width + x];
    return cell->style == FAINT && *cell->text == glyph;
}

void join_dividers(struct canvas *canvas)
{
    for (int y = 1; y < canvas->height; y++)
        for (int x = 1; x < canvas->width - 1; x++)
            if (is_border(canvas, x, y - 1, canvas->ascii ? L'|' : L'│') &&
                is_border(canvas, x, y, canvas->ascii ? L'-' : L'─'))
                put_border(canvas, x, y, "┴");
}

void pen_title(struct pen *pen, unsigned style, const char *text)
{
    pen_write(pen, PLAIN, " ");
    pen_cell(pen, MIN(canvas_measure(pen->canvas, text), pen->end - pen->x - 1), FIT_NAME, style,
             text);
    pen_write(pen, PLAIN, " ");
}

void pen_title_last(struct pen *pen, unsigned style, const char *text)
{
    if (canvas_measure(pen->canvas, text) + 3 > pen->end - pen->x)
        return;
    pen_write_last(pen, PLAIN, " ");
    pen_write_last(pen, style, text);
    pen_write_last(pen, PLAIN, " ");
}

void pen_hint(struct pen *pen, int key, const char *label, const char *hint, bool enabled)
{
    int start = pen->x;
    if (!pen_has_room(pen, short_print("%s %s", label, hint).text))
        return;
    pen_write(pen, enabled ? HUE_KEY | BOLD : FAINT, label);
    pen_print(pen, enabled ? PLAIN : FAINT, " %s", hint);
    pen_add_spot(pen, start, SPOT_KEY, key);
}

void pen_field(struct pen *pen, const char *text, bool focused)
{
    pen_cell(pen, MIN(canvas_measure(pen->canvas, text), pen->end - pen->x - 1), FIT_TYPED, BOLD,
             text);
    if (focused)
        pen_write(pen, REVERSE, " ");
}

/* ---- Graphs */

void pen_progress(struct pen *pen, int width, double share)
{
    int done = (int)lround(fmin(fmax(share, 0), 1) * width);
    pen_repeat(pen, done, HUE_WAITING, pen->canvas->ascii ? "#" : "█");
    pen_repeat(pen, width - done, FAINT, pen->canvas->ascii ? "." : "·");
}

static double mean_between(const json_t *values, size_t from, size_t to)
{
    double sum = 0, count = 0;
    for (size_t i = from; i < to; i++) {
        sum += json_number_value(json_array_get(values, i));
        count += json_is_number(json_array_get(values, i));
    }
    return count ? sum / count : NAN;
}

double recent_mean(const json_t *values, size_t count)
{
    size_t size = json_array_size(values);
    return mean_between(values, size - MIN(size, count), size);
}

double largest_of(const json_t *values)
{
    double largest = 0;
    for (size_t i = 0; i < json_array_size(values); i++)
        largest = fmax(largest, json_number_value(json_array_get(values, i)));
    return largest;
}

static void draw_bar(struct canvas *canvas, struct area column, unsigned style, double share)
{
    static const char *const blocks[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
    static const char *const letters[] = {"_", ".", "-", "-", "=", "#", "#", "#"};
    /* The tallest bar stops short of the line above. A zero gets the lowest bar, so that it differs
     * from a missing sample. */
    int eighths = MAX((int)lround(share * (column.height * 8 - 2)), 1);
    for (int line = column.height - 1; line >= 0 && eighths > 0; line--, eighths -= 8) {
        struct pen pen = pen_at(canvas, column, line);
        int level = MIN(eighths, 8) - 1;
        pen_write(&pen, share > 0 ? style : FAINT, canvas->ascii ? letters[level] : blocks[level]);
    }
}

void draw_bars(struct canvas *canvas, struct area area, unsigned style, const json_t *values)
{
    size_t count = json_array_size(values);
    double largest = largest_of(values);
    for (int x = 0; count && x < area.width; x++) {
        size_t from = x * count / area.width, to = MAX((x + 1) * count / area.width, from + 1);
        double value = mean_between(values, from, to);
        if (!isnan(value))
            draw_bar(canvas, (struct area){area.x + x, area.y, 1, area.height}, style,
                     largest > 0 ? fmax(value, 0) / largest : 0);
    }
}
