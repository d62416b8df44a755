/* terminal.h - the only part that knows ncurses: shows a canvas, reads input, handles signals. */
#pragma once

#include "base/error.h"
#include "tui/top/draw/canvas.h"
#include "tui/top/input/input.h"

#define TERMINAL_DESCRIPTORS 2

struct terminal;

/* Whether there is a terminal that can show the console. Changes nothing. */
bool terminal_check(struct error *err);

/* Call it before starting threads, which must inherit its signal mask. */
struct terminal *terminal_open(bool mouse);

/* Restores the terminal. Returns the signal that asked the console to end, or 0. */
int terminal_close(struct terminal *terminal);

bool terminal_has_utf8(void);
void terminal_size(int *width, int *height);

/* When one of these is readable, terminal_read has something. */
const int *terminal_descriptors(const struct terminal *terminal);

/* False when nothing is waiting. */
bool terminal_read(struct terminal *terminal, struct input *out);

void terminal_show(struct terminal *terminal, const struct canvas *canvas);
