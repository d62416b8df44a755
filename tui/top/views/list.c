#include "tui/top/views/list.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/size.h"
#include "tui/client/reply.h"

#define HOLD_US 2000000

void list_free(struct list *list)
{
    json_decref(list->rows);
    free(list->selected);
    buffer_free(&list->filter);
}

json_t *list_row(const struct list *list, long position)
{
    return position < list->first ? NULL : json_array_get(list->rows, position - list->first);
}

json_t *list_selection(const struct list *list)
{
    return list->selected ? list_row(list, list->cursor) : NULL;
}

bool list_is_complete(const struct list *list)
{
    long last = MIN(list->top + list->height, list->count) - 1;
    return list->rows && !list->outdated &&
           (list->count == 0 || (list_row(list, list->top) && list_row(list, last)));
}

/* ---- Moving */

static void scroll_to_cursor(struct list *list)
{
    if (list->cursor == NO_ROW)
        list->top = list->tails ? list->count : list->top;
    else
        list->top = MAX(MIN(list->top, list->cursor), list->cursor - list->height + 1);
    list->top = MAX(MIN(list->top, list->count - list->height), 0);
}

static void place_cursor(struct list *list, long position)
{
    const json_t *row = list->outdated ? NULL : list_row(list, position);
    free(list->selected);
    list->selected = row ? xstrdup(text_at(row, "key")) : NULL;
    list->cursor = position;
    scroll_to_cursor(list);
}

void list_resize(struct list *list, int height)
{
    list->height = MAX(height, 1);
    scroll_to_cursor(list);
}

void list_select(struct list *list, long position, int64_t now_us)
{
    if (list->count == 0)
        return;
    place_cursor(list, MAX(MIN(position, list->count - 1), 0));
    list->held_until_us = now_us + HOLD_US;
}

void list_move(struct list *list, long rows, int64_t now_us)
{
    long from = list->cursor;
    if (from == NO_ROW)
        from = list->tails ? list->count : list->top - (rows > 0);
    list_select(list, from + rows, now_us);
}

void list_deselect(struct list *list)
{
    list->top = 0;
    list->held_until_us = 0;
    place_cursor(list, NO_ROW);
}

void list_restart(struct list *list)
{
    list->outdated = true;
    list->top = 0;
    list->held_until_us = 0;
    place_cursor(list, list->tails ? NO_ROW : 0);
}

/* ---- Fresh rows */

static long index_of(const json_t *rows, const char *key)
{
    for (size_t i = 0; i < json_array_size(rows); i++)
        if (text_is(json_array_get(rows, i), "key", key))
            return (long)i;
    return NO_ROW;
}

static bool keeps_order(const struct list *list, const json_t *rows, long first)
{
    for (long at = list->top; at < MIN(list->top + list->height, list->count); at++) {
        const json_t *row = at < first ? NULL : json_array_get(rows, at - first);
        if (!text_is(row, "key", text_at(list_row(list, at), "key")))
            return false;
    }
    return true;
}

/* The rows on screen get their new figures and stay where they are. */
static void refresh_in_place(struct list *list, const json_t *rows)
{
    for (long at = list->top; at < MIN(list->top + list->height, list->count); at++) {
        long index = index_of(rows, text_at(list_row(list, at), "key"));
        if (index != NO_ROW)
            json_array_set(list->rows, at - list->first, json_array_get(rows, index));
    }
}

json_t *list_update(struct list *list, json_t *rows, long first, long count, int64_t now_us)
{
    long index = list->selected ? index_of(rows, list->selected) : NO_ROW;
    bool held = index != NO_ROW && now_us < list->held_until_us && list_is_complete(list);
    if (held && !keeps_order(list, rows, first)) {
        refresh_in_place(list, rows);
        json_decref(rows);
        return NULL;
    }

    json_t *lost = index == NO_ROW ? json_incref(list_selection(list)) : NULL;
    json_decref(list->rows);
    list->rows = rows;
    list->first = first;
    list->count = count;
    list->outdated = false;
    if (list->selected)
        place_cursor(list, index == NO_ROW ? NO_ROW : first + index);
    else
        place_cursor(list, MIN(list->cursor, count - 1));
    return lost;
}
