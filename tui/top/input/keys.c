#include "tui/top/input/keys.h"

#include "base/memory.h"
#include "base/size.h"
#include "tui/top/draw/layout.h"
#include "tui/top/input/canary.h"
#include "tui/top/input/controls.h"

#define ON(view) (1u << VIEW_##view)
#define IN(dialog) (1u << (VIEW_COUNT + DIALOG_##dialog))
#define VIEWS ((1u << VIEW_COUNT) - 1)
#define CATALOG (ON(OVERVIEW) | ON(ADAPTERS))
#define READING (IN(HELP) | IN(DETAILS))
#define CHOOSING (IN(SORT) | IN(VERSIONS))
#define ASKING (IN(CONFIRM) | IN(EVICT))
#define SCROLLING                                                                                  \
    PRESS_DOWN, PRESS_UP, PRESS_PAGE_DOWN, PRESS_PAGE_UP, PRESS_HOME, PRESS_END, PRESS_WHEEL_DOWN, \
        PRESS_WHEEL_UP

/* clang-format off */
const struct binding bindings[] = {
    /* places, flags, keys, handler, label, hint, help */
    {VIEWS, 0, {'1', '2', '3', '4', '5', '6', PRESS_TAB, PRESS_BACK_TAB}, control_view, "1-6 Tab", NULL, "change view"},
    {VIEWS, 0, {SCROLLING, 'j', 'k'}, control_move, "↑ ↓ j k", NULL, "move; also PgUp, PgDn, Home, End and the wheel"},
    {ON(REQUESTS) | ON(SWAPS), CHANGES, {'x'}, act_cancel, "x", "cancel", "cancel a request or an import"},
    {CATALOG | ON(EVENTS), CHANGES, {'x'}, act_cancel, "x", NULL, NULL},
    {CATALOG, CHANGES, {'p'}, act_preload, "p", "preload", "preload onto the devices"},
    {CATALOG, CHANGES, {'e'}, act_evict, "e", "evict", "evict to the host or the disk"},
    {VIEWS & ~ON(EVENTS) & ~ON(TENANTS), CHANGES, {'P'}, act_pin, "P", "pin", "pin or unpin"},
    {CATALOG | ON(SWAPS), CHANGES, {'a'}, act_add, "a", "add", "add from the hub or a folder"},
    {CATALOG, 0, {'v'}, act_versions, "v", "versions", "list versions and promote one"},
    {CATALOG, CHANGES, {'c'}, act_canary, "c", "canary", "start, widen, promote or end a canary"},
    {CATALOG, CHANGES, {'b'}, act_roll_back, "b", "rollback", "roll back, or end the canary"},
    {VIEWS, CHANGES, {'f'}, act_fraction, "f", "fraction", "change the adapter memory fraction"},
    {VIEWS, 0, {'/'}, control_filter, "/", "filter", "filter as you type: legal tier:device state:pinned"},
    {VIEWS, 0, {'s'}, control_sort, "s", "sort", NULL},
    {VIEWS, 0, {'S'}, control_reverse, "s S", NULL, "choose the sort column, or click its heading; reverse the order"},
    {VIEWS, 0, {PRESS_ENTER}, control_details, "Enter", "details", "open details"},
    {VIEWS, 0, {PRESS_ESCAPE}, control_back, "Esc", NULL, "go back; clear the filter, the marks or the selection"},
    {CATALOG, 0, {' '}, control_mark, "Space", "mark", "mark rows for preload, evict or pin"},
    {CATALOG, CHANGES, {'D'}, act_remove, "D", "remove", "remove an adapter with all its versions"},
    {VIEWS, 0, {'z'}, control_freeze, "z", "freeze", "freeze the display"},
    {VIEWS, 0, {'d'}, control_device, "d", NULL, "next device"},
    {VIEWS, AT_RIGHT, {'?'}, control_help, "?", "help", "this help"},
    {VIEWS, AT_RIGHT, {'q'}, control_quit, "q", "quit", "quit"},
    {~0u, 0, {PRESS_CTRL_C}, control_quit, "Ctrl-C", NULL, "quit from anywhere"},

    {IN(FILTER), 0, {PRESS_ENTER}, control_close, "Enter", "keep the filter", NULL},
    {IN(FILTER), 0, {PRESS_ESCAPE}, control_drop_filter, "Esc", "clear it", NULL},
    {IN(FILTER), 0, {SCROLLING}, control_move, "↑↓", "move", NULL},

    {READING, 0, {SCROLLING, 'j', 'k'}, control_scroll, "↑↓", "scroll", NULL},
    {CHOOSING, 0, {SCROLLING, 'j', 'k'}, control_choose, "↑↓", "choose", NULL},
    {IN(SORT), 0, {PRESS_ENTER}, control_apply_sort, "Enter", "sort by it", NULL},
    {IN(VERSIONS), CHANGES, {PRESS_ENTER}, act_promote, "Enter", "promote it", NULL},
    {IN(VERSIONS), CHANGES, {'c'}, act_chosen_canary, "c", "as canary", NULL},
    {READING | CHOOSING, 0, {PRESS_ESCAPE, 'q'}, control_close, "Esc", "close", NULL},
    {READING, 0, {PRESS_ENTER, '?'}, control_close, "Enter", NULL, NULL},

    {ASKING | IN(FRACTION) | IN(CANARY), BUTTON, {'n', PRESS_ESCAPE}, control_close, "n", NULL, NULL},
    {IN(CONFIRM), CHANGES | BUTTON, {'y'}, consent_confirm, "y", "confirm", NULL},
    {IN(EVICT), CHANGES | BUTTON, {'y'}, consent_evict, "y", "confirm", NULL},
    {IN(FRACTION), CHANGES | BUTTON, {'y'}, consent_fraction, "y", "confirm", NULL},
    {ASKING, 0, {PRESS_ENTER}, control_close, "n, Enter or Esc", "keep it", NULL},
    {ASKING, 0, {SCROLLING}, control_scroll, "↑↓", NULL, NULL},
    {IN(EVICT), 0, {PRESS_RIGHT, PRESS_LEFT, PRESS_TAB, ' '}, control_toggle, "←→", "host or disk", NULL},
    {IN(FRACTION), 0, {PRESS_ESCAPE}, control_close, "n or Esc", "keep it", NULL},
    {IN(FRACTION), 0, {PRESS_RIGHT, PRESS_LEFT}, control_nudge_fraction, "←→", "by 0.05", NULL},
    {IN(FRACTION), 0, {PRESS_UP, PRESS_DOWN}, control_nudge_fraction, "↑↓", "by 0.01", NULL},

    {IN(CANARY), CHANGES | BUTTON, {'y'}, consent_canary, "y", NULL, NULL},
    {IN(CANARY), 0, {PRESS_RIGHT, PRESS_LEFT}, control_canary_share, "←→", "share", NULL},
    {IN(CANARY), 0, {'v'}, control_canary_share, "v", "promote", NULL},
    {IN(CANARY), 0, {'b'}, control_canary_share, "b", "end", NULL},
    {IN(CANARY), 0, {' ', PRESS_TAB}, control_canary_guard, "Space", "guard", NULL},
    {IN(CANARY), 0, {PRESS_ESCAPE}, control_close, "Esc", "close", NULL},
    {IN(CANARY), 0, {SCROLLING}, control_scroll, "↑↓", NULL, NULL},

    {IN(ADD) | IN(REMOVE), BUTTON, {PRESS_ESCAPE}, control_close, "Esc", "close", NULL},
    {IN(REMOVE), CHANGES | BUTTON, {PRESS_ENTER}, consent_remove, "Enter", "remove", NULL},
    {IN(ADD), CHANGES | BUTTON, {PRESS_ENTER}, consent_add, "Enter", "add", NULL},
    {IN(ADD), 0, {PRESS_TAB, PRESS_BACK_TAB, PRESS_DOWN, PRESS_UP}, control_choose, "Tab", "next field", NULL},
    {IN(ADD), 0, {' ', PRESS_LEFT, PRESS_RIGHT}, control_toggle, "Space", "live or not", NULL},
};
/* clang-format on */

const size_t binding_count = COUNT_OF(bindings);

bool binding_applies(const struct binding *binding, const struct console *console)
{
    enum dialog_kind dialog = console->dialog.kind;
    return binding->places & 1u << (dialog ? VIEW_COUNT + dialog : console->view);
}

static const struct binding *find_binding(const struct console *console, int key)
{
    for (const struct binding *binding = bindings; binding < bindings + binding_count; binding++)
        for (int i = 0; i < MOST_KEYS; i++)
            if (binding->keys[i] == key && binding_applies(binding, console))
                return binding;
    return NULL;
}

static void press(struct console *console, int key)
{
    const struct binding *binding = find_binding(console, key);
    enum view view = console->view;
    enum dialog_kind dialog = console->dialog.kind;
    if (binding && binding->flags & CHANGES && console->stale)
        console_notify(console, HUE_WAITING, "Actions are off until the daemon answers again.");
    else if (binding)
        binding->run(console, key);
    if (console->view != view || (console->dialog.kind && console->dialog.kind != dialog))
        /* The notice was about the view or dialog that the user has just left. */
        console->notice_until_us = 0;
}

static void click(struct console *console, const struct spot *spot)
{
    if (!spot)
        return;
    switch (spot->kind) {
    case SPOT_KEY:
        press(console, (int)spot->value);
        break;
    case SPOT_ROW:
        list_select(&console->lists[console->view], spot->value, console->now_us);
        break;
    case SPOT_COLUMN:
        control_sort_by(console, (int)spot->value);
        break;
    case SPOT_CHOICE:
        console->dialog.choice = (int)spot->value;
        break;
    }
}

void keys_dispatch(struct console *console, const struct canvas *canvas, const struct input *input)
{
    int key = input->key;
    if (!layout_fits(console->width, console->height)) {
        console->quitting = !input->pasted && (key == 'q' || key == PRESS_CTRL_C);
        return;
    }
    if (input->pasted) {
        if (key >= ' ' && key != PRESS_BACKSPACE)
            control_type(console, key);
        return;
    }
    if (console->refusal && !console->dialog.kind) {
        bool reopens =
            console->refused_form && !console->stale && (key == PRESS_ENTER || key == 'a');
        if (reopens)
            act_add(console, key);
        console_dismiss_refusal(console);
        if (reopens || key == PRESS_ESCAPE || key == PRESS_ENTER || key == PRESS_CLICK)
            return;
    }
    console->dialog.scroll = MIN(console->dialog.scroll, canvas->hidden_lines);
    if (key == PRESS_CLICK)
        click(console, canvas_spot_at(canvas, input->x, input->y));
    else if (!control_type(console, key))
        press(console, key);
}
