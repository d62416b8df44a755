/* controls.h - the keys that change only what the console shows. */
#pragma once

#include "tui/top/input/actions.h"

/* In a view. */
key_handler control_view, control_move, control_details, control_back, control_filter, control_sort,
    control_reverse, control_mark, control_device, control_freeze, control_help, control_quit;

/* In a dialog. */
key_handler control_close, control_choose, control_scroll, control_toggle, control_apply_sort,
    control_drop_filter, control_nudge_fraction;

/* Sorts by this column, or reverses if the view already does. */
void control_sort_by(struct console *console, int column);

/* Types the key into the field that has the focus. False if there is none, or it is not for one. */
bool control_type(struct console *console, int key);
