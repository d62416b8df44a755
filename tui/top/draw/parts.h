/* parts.h - what the files in this folder share: the parts of a frame, and what they are drawn
 * with. */
#pragma once

#include "tui/top/draw/layout.h"
#include "tui/top/views/format.h"

typedef void part_drawer(struct canvas *canvas, const struct console *console,
                         const struct layout *layout);
part_drawer draw_memory, draw_graphs, draw_summary, draw_histograms, draw_list, draw_why,
    draw_dialog, draw_footer;

/* ---- widgets.c */

/* Clears the area, and draws its sides and the line above it. The pen is for that line's text. */
struct pen draw_panel(struct canvas *canvas, struct area area);

/* Cuts a panel in two, and returns the right part. `left` shrinks to `left_width`. */
struct area split_panel(struct canvas *canvas, struct area *left, int left_width);

/* Ends each divider on the line below it, once the panels are drawn. */
void join_dividers(struct canvas *canvas);

void pen_title(struct pen *pen, unsigned style, const char *text);
void pen_title_last(struct pen *pen, unsigned style, const char *text);

/* A clickable "p preload", or nothing if it does not fit. */
void pen_hint(struct pen *pen, int key, const char *label, const char *hint, bool enabled);

/* What was typed, with a cursor while it has the focus. */
void pen_field(struct pen *pen, const char *text, bool focused);

void pen_progress(struct pen *pen, int width, double share);

/* A bar graph of an array of numbers, stretched over the area and scaled to its largest. A null
 * leaves a gap. */
void draw_bars(struct canvas *canvas, struct area area, unsigned style, const json_t *values);

/* Of the last `count` values that are numbers; NAN without any. */
double recent_mean(const json_t *values, size_t count);
double largest_of(const json_t *values);
