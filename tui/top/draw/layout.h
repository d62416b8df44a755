/* layout.h - where each part goes: a function of the size, the view and the number of devices. */
#pragma once

#include "tui/top/console.h"
#include "tui/top/draw/canvas.h"

#define SMALLEST_WIDTH 60
#define SMALLEST_HEIGHT 16
#define NARROW_WIDTH 80
#define ROOMY_WIDTH 100

/* An area lies inside the frame, and the line above it is its title. One that is left out has no
 * height. */
struct layout {
    struct area memory;
    int bars, ruler_lines, legend_lines; /* what `memory` holds */
    struct area graphs;                  /* the Overview's */
    struct area summary; /* the Overview's swaps and waits, or the Swaps' histograms */
    struct area list;    /* its headings, then its rows */
    struct area why;
    int bottom; /* the frame's last line */
    struct area import, message, keys;
};

bool layout_fits(int width, int height);
struct layout layout_of(const struct console *console);
