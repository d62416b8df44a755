/* input.h - what the user did. */
#pragma once

#include <stdbool.h>

/* Below 256, a key is a byte of text. */
enum key {
    PRESS_CTRL_C = 3,
    PRESS_TAB = '\t',
    PRESS_ENTER = '\n',
    PRESS_CTRL_U = 21,
    PRESS_ESCAPE = 27,
    PRESS_BACKSPACE = 127,
    PRESS_UP = 256,
    PRESS_DOWN,
    PRESS_LEFT,
    PRESS_RIGHT,
    PRESS_PAGE_UP,
    PRESS_PAGE_DOWN,
    PRESS_HOME,
    PRESS_END,
    PRESS_BACK_TAB,
    PRESS_WHEEL_UP,
    PRESS_WHEEL_DOWN,
    PRESS_CLICK,
    PRESS_OTHER,

    /* Not keys, but they arrive among them. */
    TERMINAL_RESIZED,
    TERMINAL_RESUMED,
    TERMINAL_ENDED,
};

struct input {
    int key;
    bool pasted;
    int x, y; /* of a click */
};
