/* keys.h - the one table of keys, which drives dispatch, the key bar, buttons and the help. */
#pragma once

#include "tui/top/draw/canvas.h"
#include "tui/top/input/actions.h"
#include "tui/top/input/input.h"

#define MOST_KEYS 10

enum binding_flag {
    CHANGES = 1, /* it leads to a change in the daemon, so it is off while that is lost */
    BUTTON = 2,  /* the dialog shows it as one too */
    AT_RIGHT = 4,
};

struct binding {
    unsigned places; /* the views and dialogs where it works */
    unsigned flags;
    int keys[MOST_KEYS];
    key_handler *run;
    const char *label; /* of its keys */
    const char *hint;  /* in the key bar, or NULL */
    const char *help;  /* or NULL */
};

/* The key bar shows them in this order, as far as they fit. */
extern const struct binding bindings[];
extern const size_t binding_count;

bool binding_applies(const struct binding *binding, const struct console *console);

/* `canvas` is the frame on screen, which says what a click hit. */
void keys_dispatch(struct console *console, const struct canvas *canvas, const struct input *input);
