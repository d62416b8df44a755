/* draw.h - from the console's state to a frame. */
#pragma once

#include "tui/top/console.h"
#include "tui/top/draw/canvas.h"

void draw_frame(struct canvas *canvas, const struct console *console);
