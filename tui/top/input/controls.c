#include "tui/top/input/controls.h"

#include <limits.h>
#include <math.h>

#include "base/size.h"
#include "tui/client/reply.h"
#include "tui/top/input/input.h"
#include "tui/top/views/rows.h"
#include "tui/top/views/views.h"

#define WHEEL_ROWS 3
#define ALL_THE_WAY (INT_MAX / 2)
#define LONGEST_FIELD_BYTES 1024

static struct list *current_list(struct console *console)
{
    return &console->lists[console->view];
}

static int step_of(int key, int page)
{
    /* clang-format off */
    switch (key) {
    case PRESS_UP: case 'k': case PRESS_BACK_TAB: return -1;
    case PRESS_WHEEL_UP:   return -WHEEL_ROWS;
    case PRESS_WHEEL_DOWN: return WHEEL_ROWS;
    case PRESS_PAGE_UP:    return -page;
    case PRESS_PAGE_DOWN:  return page;
    case PRESS_HOME:       return -ALL_THE_WAY;
    case PRESS_END:        return ALL_THE_WAY;
    default:               return 1;
    }
    /* clang-format on */
}

/* ---- In a view */

void control_view(struct console *console, int key)
{
    if (key == PRESS_TAB || key == PRESS_BACK_TAB)
        console->view = (console->view + VIEW_COUNT + step_of(key, 1)) % VIEW_COUNT;
    else
        console->view = key - '1';
    console_advance(console, console->now_us, console->width, console->height);
    rows_rebuild(console);
}

void control_move(struct console *console, int key)
{
    struct list *list = current_list(console);
    int step = step_of(key, list->height);
    if (list->tails && step > 0 && (list->cursor == NO_ROW || list->cursor + step >= list->count)) {
        list_deselect(list);
        rows_rebuild(console);
    } else {
        list_move(list, step, console->now_us);
    }
}

/* Without a selection, the details are of the daemon. */
void control_details(struct console *console, int key)
{
    (void)key;
    dialog_open(&console->dialog, DIALOG_DETAILS,
                json_incref(list_selection(current_list(console))));
}

static void restart_list(struct console *console)
{
    list_restart(current_list(console));
    rows_rebuild(console);
}

void control_drop_filter(struct console *console, int key)
{
    control_close(console, key);
    buffer_truncate(&current_list(console)->filter, 0);
    restart_list(console);
    if (console->view != VIEW_ADAPTERS)
        list_deselect(current_list(console));
}

void control_back(struct console *console, int key)
{
    if (current_list(console)->filter.length)
        control_drop_filter(console, key);
    else if (json_object_size(console->marks))
        json_object_clear(console->marks);
    else
        list_deselect(current_list(console));
}

void control_filter(struct console *console, int key)
{
    (void)key;
    dialog_open(&console->dialog, DIALOG_FILTER, NULL);
}

void control_sort(struct console *console, int key)
{
    (void)key;
    dialog_open(&console->dialog, DIALOG_SORT, NULL);
    console->dialog.choice = current_list(console)->sort;
}

void control_reverse(struct console *console, int key)
{
    (void)key;
    current_list(console)->reverse ^= true;
    restart_list(console);
}

void control_sort_by(struct console *console, int column)
{
    struct list *list = current_list(console);
    if (column == list->sort)
        list->reverse ^= true;
    else
        view_sort_by(console->view, list, column);
    restart_list(console);
}

void control_mark(struct console *console, int key)
{
    (void)key;
    json_t *row = list_selection(current_list(console));
    if (row && json_object_del(console->marks, text_at(row, "name")) != 0)
        json_object_set(console->marks, text_at(row, "name"), row);
    list_move(current_list(console), 1, console->now_us);
}

void control_device(struct console *console, int key)
{
    (void)key;
    size_t count = json_array_size(console_reply(console, SOURCE_STATUS, "devices"));
    console->device = (console->device + 1) % MAX(count, 1);
}

void control_freeze(struct console *console, int key)
{
    (void)key;
    console->frozen ^= true;
}

void control_help(struct console *console, int key)
{
    (void)key;
    dialog_open(&console->dialog, DIALOG_HELP, NULL);
}

void control_quit(struct console *console, int key)
{
    (void)key;
    console->quitting = true;
}

/* ---- In a dialog */

void control_close(struct console *console, int key)
{
    (void)key;
    dialog_close(&console->dialog);
}

static int choice_count(const struct console *console)
{
    if (console->dialog.kind == DIALOG_ADD)
        return ADD_ITEM_COUNT;
    if (console->dialog.kind == DIALOG_SORT)
        return views[console->view].column_count;
    return (int)json_array_size(console_reply(console, SOURCE_ADAPTER, "versions"));
}

void control_choose(struct console *console, int key)
{
    int count = MAX(choice_count(console), 1);
    int choice = console->dialog.choice + step_of(key, console->height / 2);
    console->dialog.choice = key == PRESS_TAB ? choice % count : MAX(MIN(choice, count - 1), 0);
}

void control_scroll(struct console *console, int key)
{
    console->dialog.scroll = MAX(console->dialog.scroll + step_of(key, console->height / 2), 0);
}

void control_toggle(struct console *console, int key)
{
    (void)key;
    struct dialog *dialog = &console->dialog;
    if (dialog->kind != DIALOG_ADD || dialog->choice == ADD_LIVE)
        dialog->toggled ^= true;
}

void control_apply_sort(struct console *console, int key)
{
    view_sort_by(console->view, current_list(console), console->dialog.choice);
    restart_list(console);
    control_close(console, key);
}

void control_nudge_fraction(struct console *console, int key)
{
    struct dialog *dialog = &console->dialog;
    double value;
    if (!dialog_fraction(dialog, &value))
        value = number_at(console->replies[SOURCE_STATUS], "adapter_memory_fraction");
    double step = key == PRESS_LEFT || key == PRESS_RIGHT ? 0.05 : 0.01;
    value += key == PRESS_LEFT || key == PRESS_DOWN ? -step : step;
    buffer_truncate(dialog->fields, 0);
    buffer_printf(dialog->fields, "%.2f", fmin(fmax(value, 0), 1));
    dialog->suggested = true;
}

/* ---- Typing */

static bool takes_number(const struct dialog *dialog)
{
    return dialog->kind == DIALOG_FRACTION || dialog->kind == DIALOG_CANARY;
}

static struct buffer *focused_field(struct console *console)
{
    struct dialog *dialog = &console->dialog;
    if (dialog->kind == DIALOG_FILTER)
        return &current_list(console)->filter;
    if (dialog->kind == DIALOG_ADD)
        return dialog->choice < ADD_LIVE ? &dialog->fields[dialog->choice] : NULL;
    return dialog->kind == DIALOG_REMOVE || takes_number(dialog) ? dialog->fields : NULL;
}

static size_t without_last_character(const struct buffer *field)
{
    size_t length = field->length;
    while (length > 0 && (field->data[--length] & 0xc0) == 0x80)
        continue;
    return length;
}

bool control_type(struct console *console, int key)
{
    struct dialog *dialog = &console->dialog;
    struct buffer *field = focused_field(console);
    bool is_text =
        takes_number(dialog) ? key == '.' || (key >= '0' && key <= '9') : key >= ' ' && key < 256;
    if (!field || !(is_text || key == PRESS_BACKSPACE || key == PRESS_CTRL_U))
        return false;
    if (key == PRESS_CTRL_U || (dialog->suggested && is_text))
        buffer_truncate(field, 0);
    if (key == PRESS_BACKSPACE)
        buffer_truncate(field, without_last_character(field));
    else if (is_text && field->length < LONGEST_FIELD_BYTES)
        buffer_append_byte(field, (char)key);
    dialog->suggested = false;
    if (dialog->kind == DIALOG_FILTER)
        restart_list(console);
    return true;
}
