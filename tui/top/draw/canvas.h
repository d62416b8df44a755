/* canvas.h - a frame as cells, with the places that can be clicked. It knows no terminal.
 *
 * All text reaches the cells through one function, which makes whatever could disturb a terminal
 * visible and measures in cells. What falls outside the canvas is dropped.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <wchar.h>

/* A style is one hue and any of the flags. Each hue has one meaning everywhere. */
enum style {
    PLAIN,
    HUE_WEIGHTS,
    HUE_WORKSPACE,
    HUE_ADAPTERS,
    HUE_KV,
    HUE_CACHED,
    HUE_KEY,
    HUE_WAITING,
    HUE_FAILED,
    HUE_COUNT,
    HUE_MASK = 15,
    BOLD = 16,
    FAINT = 32,
    REVERSE = 64,
};

#define CELL_CHARACTERS 5 /* one, its combining marks, and a NUL */

struct cell {
    wchar_t text[CELL_CHARACTERS]; /* empty in the second half of a wide character */
    unsigned style;
};

struct area {
    int x, y, width, height;
};

enum spot_kind {
    SPOT_KEY,
    SPOT_ROW,
    SPOT_COLUMN,
    SPOT_CHOICE,
};

struct spot {
    int x, y, width;
    enum spot_kind kind;
    long value;
};

struct canvas {
    int width, height;
    bool ascii;
    struct cell *cells;
    struct spot *spots;
    size_t spot_count, spot_capacity;
    int hidden_lines; /* of the open dialog, so how far it can scroll */
};

/* Blank, at this size. */
void canvas_reset(struct canvas *canvas, int width, int height);
void canvas_free(struct canvas *canvas);

/* Adds flags to a run of cells, and takes their hue away. */
void canvas_restyle(struct canvas *canvas, struct area area, unsigned flags);

void canvas_add_spot(struct canvas *canvas, struct spot spot);
const struct spot *canvas_spot_at(const struct canvas *canvas, int x, int y);

int canvas_measure(const struct canvas *canvas, const char *text);

/* Breaks at spaces where it can, and returns the lines needed. Draws those that fall inside the
 * area when the first is `offset` lines below its top. */
int canvas_wrap(struct canvas *canvas, struct area area, int offset, unsigned style,
                const char *text);

/* ---- A pen writes along one line, from `x` to just before `end`. */

struct pen {
    struct canvas *canvas;
    int x, y, end;
};

/* How text sits in its cells, and which part gives way when there are too few. */
enum fit {
    FIT_NAME,   /* at the left; loses its middle */
    FIT_NUMBER, /* at the right; loses its middle */
    FIT_PROSE,  /* at the left; loses its end */
    FIT_TYPED,  /* at the left; loses its start */
};

struct pen pen_at(struct canvas *canvas, struct area area, int line);

/* Takes exactly `width` cells. */
void pen_cell(struct pen *pen, int width, enum fit fit, unsigned style, const char *text);

/* These take what the text needs. pen_write_last writes against the end, and moves that back. */
void pen_write(struct pen *pen, unsigned style, const char *text);
void pen_write_last(struct pen *pen, unsigned style, const char *text);
void pen_print(struct pen *pen, unsigned style, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void pen_repeat(struct pen *pen, int count, unsigned style, const char *glyph);

bool pen_has_room(const struct pen *pen, const char *text);

/* Makes what was written since `from_x` clickable. */
void pen_add_spot(const struct pen *pen, int from_x, enum spot_kind kind, long value);
